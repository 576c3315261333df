"""Runs a framework's tasks on Tenon, and with `--compare` in a fresh process on stock JAX too."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np


class Outcome(TypedDict):
    values: list[float]  # losses or tokens
    seconds: float  # for a step or a token, once compiled
    is_tenon: bool
    flops: NotRequired[float]  # that the model needs for a step


Outcomes = dict[str, Outcome]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    result.add_argument("--compare", action="store_true", help="also run stock JAX, and fail if it disagrees")
    result.add_argument("--json", type=Path, help="write the outcomes to this file")
    result.add_argument("--stock", action="store_true", help=argparse.SUPPRESS)
    return result


def is_tenon() -> bool:
    import jax

    return "tenon" in jax.devices()[0].client.platform_version


def _on_stock() -> Outcomes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stock.json")
        command = [sys.executable, *sys.argv, "--stock", "--json", str(path)]
        subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True)
        outcomes: Outcomes = json.loads(path.read_text())["stock"]
        return outcomes


def report(options: argparse.Namespace, run: Callable[[], Outcomes], unit: str, tolerance: float) -> None:
    """`tolerance` is relative to the largest of a task's values."""
    sides = {"stock": _on_stock()} if options.compare and not options.stock else {}
    name = "stock" if options.stock else "tenon"
    sides[name] = run()
    if any(x["is_tenon"] == options.stock for x in sides[name].values()):
        sys.exit(f"This should have run on {name}, and did not. Unset JAX_PLATFORMS, or run `tenon doctor`.")
    if options.json:
        options.json.write_text(json.dumps(sides))
    for task, ours in sides.get("tenon", {}).items():
        line = f"{task}: {1 / ours['seconds']:.3g} {unit} a second on Tenon"
        if stock := sides.get("stock", {}).get(task):
            found, expected = np.array(ours["values"]), np.array(stock["values"])
            if found.shape != expected.shape or not np.allclose(
                found, expected, 0, tolerance * abs(expected).max()
            ):
                sys.exit(f"{task} gave {found} on Tenon, but {expected} on stock JAX.")
            line += f", {stock['seconds'] / ours['seconds']:.2f}x stock JAX, with the same results"
        print(line, flush=True)
