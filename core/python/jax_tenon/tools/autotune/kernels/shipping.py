"""Pickles functions for a child process, which cannot import a script, a notebook or a closure."""

from __future__ import annotations

import importlib
import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from jax_tenon.api.errors import TenonError
from jax_tenon.tools.autotune.kernels.functions import (
    closure_of,
    globals_of,
    is_installed,
    is_jitted,
    is_triton,
    nested_code,
)

_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__dict__")


def shipped(functions: Any, name: str) -> bytes:
    """For `pickle.loads`. The user's modules go by value if they can: one may have been edited since."""
    for is_importable in (is_installed, lambda module: module != "__main__"):
        try:
            _Pickler(buffer := io.BytesIO(), is_importable).dump(functions)
            return buffer.getvalue()
        except Exception as error:
            obstacle = str(error)
    raise TenonError(
        f"{name} or its reference cannot be sent to the child process that runs candidates: {obstacle}. "
        "Keep that out of the function, or move both to a module that can be imported."
    )


def remember_source(file: str, lines: list[str]) -> None:
    """Triton reads a kernel's source. With no date, Python does not look for the file."""
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, is_importable: Callable[[str | None], bool]) -> None:
        super().__init__(file)
        self._is_importable = is_importable
        self._scopes: dict[int, dict[str, Any]] = {}  # functions that share their globals go on doing so

    def reducer_override(self, value: Any) -> Any:
        if value is os.environ:
            return _imported, ("os", "environ")
        if isinstance(value, ModuleType):
            if value.__name__ == "__main__" or getattr(value, "__spec__", None) is None:
                raise TenonError(f"it uses the module {value.__name__}, which cannot be imported")
            return importlib.import_module, (value.__name__,)
        if isinstance(value, type):
            if value.__module__ == "__main__" or "<locals>" in value.__qualname__:
                raise TenonError(f"it uses the class {value.__name__}, defined in a script or a function")
        elif type(value).__name__ == "Autotuner" and type(value).__module__.startswith("triton."):
            raise TenonError("it uses triton.autotune, whose configurations belong in the space")
        elif is_triton(value) or is_jitted(value) or isinstance(value, FunctionType):
            plain = value.fn if is_triton(value) else value
            module, name = getattr(plain, "__module__", None), getattr(plain, "__qualname__", "")
            if not (
                self._is_importable(module) and getattr(sys.modules.get(module or ""), name, None) is value
            ):
                return _by_value(value, self._scopes)
            if not isinstance(value, FunctionType):
                return _imported, (module, name)
        return NotImplemented


def _by_value(function: Any, scopes: dict[int, dict[str, Any]]) -> Any:
    if is_triton(function):
        return _with_triton, (function.fn, type(function).__name__ == "ConstexprFunction")
    if is_jitted(function):  # the whole kernel is jitted anyway
        return _itself, (function.__wrapped__,)
    code = function.__code__
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    # Triton looks only for this word, and other annotations may name what cannot be sent.
    attributes["__annotations__"] = {
        name: "constexpr" for name, kind in function.__annotations__.items() if "constexpr" in str(kind)
    }
    source = linecache.getlines(code.co_filename, function.__globals__)
    home = {name: function.__globals__.get(name) for name in ("__name__", "__package__")}
    scope, used = scopes.setdefault(id(function.__globals__), home), globals_of(function)
    # The state comes after the function is made, so that functions may refer to each other.
    state = used, closure_of(function), attributes, _submodules(code, used)
    return _bare, (marshal.dumps(code), source, scope), state, None, None, _fill


def _submodules(code: CodeType, used: dict[str, Any]) -> list[ModuleType]:
    """After `import a.b`, the function's globals hold only `a`."""
    words = {word for inner in nested_code(code) for word in inner.co_names}
    found = [x for x in used.values() if isinstance(x, ModuleType)]
    for module in found:
        found += [sys.modules[name] for word in words if (name := f"{module.__name__}.{word}") in sys.modules]
    return [x for x in found if getattr(x, "__spec__", None) is not None]


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _itself(value: Any) -> Any:
    return value


def _with_triton(function: FunctionType, is_constant: bool) -> Any:
    import triton

    return triton.constexpr_function(function) if is_constant else triton.jit(function)


def _bare(marshalled: bytes, source: list[str], scope: dict[str, Any]) -> FunctionType:
    code = marshal.loads(marshalled)
    if source:
        remember_source(code.co_filename, source)
    cells = tuple(CellType() for _ in code.co_freevars)
    scope["__builtins__"] = __builtins__
    return FunctionType(code, scope, closure=cells)


def _fill(function: FunctionType, state: tuple[Any, ...]) -> None:
    used, closure, attributes, _ = state
    function.__globals__.update(used)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in closure:
            cell.cell_contents = closure[name]
    for name, value in attributes.items():
        setattr(function, name, value)
