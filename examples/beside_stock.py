"""What the examples share: their options, a timer, and a way to run the same work on stock JAX."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import jax

Result = TypeVar("Result")


class Timing(NamedTuple):
    compiling: float  # seconds, with tracing
    running: float


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    result.add_argument("--full", action="store_true", help="the full size, and not the quick form")
    result.add_argument("--compare", action="store_true", help="also run stock JAX, and print the ratio")
    return result


def is_tenon() -> bool:
    return "tenon" in jax.devices()[0].client.platform_version


def require_tenon() -> None:
    if not is_tenon():
        sys.exit("JAX is not running on Tenon. Unset JAX_PLATFORMS, or run `tenon doctor` to learn why.")


def timed(function: Callable[..., Result], *arguments: Any, repeats: int = 3) -> tuple[Result, Timing]:
    """Compiles `function` with `jax.jit`. Gives its result in NumPy arrays, and the fastest run's time."""
    started = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    compiling, runs = time.perf_counter() - started, []
    for _ in range(repeats):
        started = time.perf_counter()
        result = jax.block_until_ready(compiled(*arguments))
        runs.append(time.perf_counter() - started)
    return jax.device_get(result), Timing(compiling, min(runs))


def on_stock(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls a module-level function in a fresh process on stock JAX. Arguments and result are pickled."""
    with (
        mock.patch.dict(os.environ, JAX_PLATFORMS="cpu"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
    ):
        return child.submit(_call_on_stock, function, *arguments).result()


def _call_on_stock(function: Callable[..., Result], *arguments: Any) -> Result:
    if is_tenon():
        raise RuntimeError("The process for stock JAX is running on Tenon.")
    return function(*arguments)


def print_ratio(what: str, ours: Timing, stock: Timing) -> None:
    print(
        f"{what}: {ours.running:.3g} s on Tenon, {stock.running:.3g} s on stock JAX, "
        f"{stock.running / ours.running:.2f}x as fast "
        f"(compiling took {ours.compiling:.1f} s and {stock.compiling:.1f} s)",
        flush=True,
    )
