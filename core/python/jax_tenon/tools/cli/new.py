"""`tenon new NAME`: a working backend to start from."""

from __future__ import annotations

import argparse
import os
import re
import tempfile
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from jax_tenon.api.backend import BACKEND_GROUP
from jax_tenon.api.errors import TenonError

_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_LONGEST_NAME = 40
# What builds and tools leave behind, besides hidden files.
_LITTER = frozenset(["__pycache__", "build", "dist"])

_NEXT_STEPS = """\
Wrote {name}/, a backend for a simulated device. Next:

    pip install ./{name}
    JAX_PLATFORMS=tenon_{name} python -c 'import jax; x = jax.numpy.arange(4.0); print(x @ x, x.device)'
    tenon conformance tenon_{name}

{name}/README.md says what to change for your chip."""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("new", help="write a new backend, which works on a simulated device")
    parser.add_argument("name", help="acme gives the folder acme, jax-tenon-acme and the platform tenon_acme")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    name = arguments.name
    _check_name(name)
    if os.path.lexists(name):
        raise TenonError(f"{name} already exists here. Move it away, or choose another name.")
    try:
        # Written aside and then renamed, so that a failure leaves nothing.
        with tempfile.TemporaryDirectory(prefix=".tenon-new-", dir=".") as aside:
            _copy(_template(), Path(aside, name), name)
            Path(aside, name).rename(name)
    except OSError as error:
        raise TenonError(f"Cannot write the folder {name}: {error.strerror}.") from None
    print(_NEXT_STEPS.format(name=name))
    return 0


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        likely = "_".join(re.findall("[a-z0-9]+", name.lower()))
        raise TenonError(
            f"{name!r} cannot name a backend. Use lower-case ASCII letters and digits, with a letter first "
            f"and one underscore between words, as in {likely if _NAME.fullmatch(likely) else 'acme'}."
        )
    if len(name) > _LONGEST_NAME:
        raise TenonError(f"A backend's name has at most {_LONGEST_NAME} characters, not {len(name)}.")
    if name.startswith("tenon_"):
        raise TenonError(f"Leave out tenon_: the name {name.removeprefix('tenon_')} gives that platform.")
    for entry in entry_points(group=BACKEND_GROUP, name=name):
        owner = entry.dist.name if entry.dist else entry.module
        raise TenonError(f"tenon_{name} is taken by {owner}. Choose another name, or pip uninstall {owner}.")


def _template() -> Path:
    package = Path(__file__).resolve().parents[2]
    # A wheel has it inside the package, and an editable install in the checkout.
    for folder in (package / "template", package / "../../../plugins/template"):
        if (folder / "pyproject.toml").is_file():
            return folder
    raise TenonError("This install of jax-tenon has no template. Reinstall jax-tenon.")


def _copy(source: Path, target: Path, name: str) -> None:
    if source.is_dir():
        target.mkdir()
        for inner in source.iterdir():
            if inner.name not in _LITTER and not inner.name.startswith("."):
                _copy(inner, target / _renamed(inner.name, name), name)
        return
    text = source.read_text(encoding="utf-8")
    target.touch(mode=0o777 if text.startswith("#!") else 0o666)
    target.write_text(text if source.name == "LICENSE" else _renamed(text, name), encoding="utf-8")


def _renamed(text: str, name: str) -> str:
    spellings = {"template": name, "Template": "".join(word.capitalize() for word in name.split("_"))}
    return re.sub("[Tt]emplate", lambda match: spellings[match[0]], text)
