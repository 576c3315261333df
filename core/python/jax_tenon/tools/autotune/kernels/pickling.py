"""Pickles functions for a child process, which cannot import a script, a notebook or a closure."""

from __future__ import annotations

import importlib
import io
import linecache
import os
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from jax_tenon.api.errors import TenonError
from jax_tenon.tools.autotune.kernels.functions import is_installed, is_jitted, is_triton


def pickle_functions(functions: Any, name: str) -> bytes:
    """For `pickle.loads`. The user's functions go by value if they can: their files may have changed."""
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
    """Triton reads a kernel's source through `linecache`, which never reloads an entry with no mtime."""
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Adds what cloudpickle lacks: source text, `triton.jit` and `jax.jit`, and no copy of `os.environ`."""

    def __init__(self, file: io.BytesIO, is_importable: Callable[[str | None], bool]) -> None:
        super().__init__(file)
        self._is_importable = is_importable

    def reducer_override(self, value: Any) -> Any:
        if value is os.environ:
            return _imported, ("os", "environ")
        if isinstance(value, ModuleType) and (value.__name__ == "__main__" or value.__spec__ is None):
            raise TenonError(f"it uses the module {value.__name__}, which cannot be imported")
        if type(value).__name__ == "Autotuner" and type(value).__module__.startswith("triton."):
            raise TenonError("it uses triton.autotune, whose configurations belong in the space")
        if isinstance(value, CodeType):
            lines = linecache.getlines(value.co_filename)
            return _with_source, (value.co_filename, lines, *self.dispatch_table[CodeType](value))
        if is_triton(value) or is_jitted(value):
            return self._reduce_jitted(value)
        if isinstance(value, FunctionType) and not self._is_importable(value.__module__):
            return self._reduce_by_value(value)
        return super().reducer_override(value)

    def _reduce_jitted(self, jitted: Any) -> Any:
        plain = jitted.fn if is_triton(jitted) else jitted.__wrapped__
        module, name = getattr(plain, "__module__", None), getattr(plain, "__qualname__", "")
        if self._is_importable(module) and getattr(sys.modules.get(module or ""), name, None) is jitted:
            return _imported, (module, name)
        if is_triton(jitted):
            return _with_triton, (plain, type(jitted).__name__ == "ConstexprFunction")
        return _itself, (plain,)  # the whole kernel is jitted anyway

    def _reduce_by_value(self, function: FunctionType) -> Any:
        """Its module is registered only for this step, so the module and its classes go by reference."""
        module = sys.modules.get(function.__module__)
        if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return super().reducer_override(function)
        cloudpickle.register_pickle_by_value(module)
        try:
            return super().reducer_override(function)
        finally:
            cloudpickle.unregister_pickle_by_value(module)


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _itself(value: Any) -> Any:
    return value


def _with_source(file: str, lines: list[str], make: Callable[..., CodeType], arguments: Any) -> CodeType:
    """cloudpickle drops the file name, which tracebacks and Triton need."""
    if lines:
        remember_source(file, lines)
    return make(*arguments).replace(co_filename=file)


def _with_triton(function: FunctionType, is_constant: bool) -> Any:
    import triton

    return triton.constexpr_function(function) if is_constant else triton.jit(function)
