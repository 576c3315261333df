"""Looks inside the user's functions."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import jax


def is_triton(value: object) -> bool:
    """Whether it is what `triton.jit` gives. Triton need not be installed."""
    kind = type(value)
    return kind.__module__.startswith("triton.") and kind.__name__.endswith("Function")


def is_jitted(value: object) -> bool:
    return type(value) is type(jax.jit(len)) if hasattr(type(value), "lower") else False


def is_installed(module: str | None) -> bool:
    """Whether a module came with Python or from a package, and so is not being edited."""
    if (module or "").partition(".")[0] in {*sys.stdlib_module_names, "jax", "jax_tenon", "triton"}:
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return module != "__main__" and bool({"site-packages", "dist-packages"} & {*Path(file or "").parts})


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def globals_of(function: FunctionType) -> dict[str, Any]:
    """The globals that it reads. A notebook has many more, which may be large."""
    names = {
        instruction.argval
        for code in nested_code(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    return {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    return values


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
