"""Python callbacks on a platform whose name JAX does not know.

JAX hands an execution its callbacks only on its own platforms. Here they go in a table, whose number
reaches the core as a compile option. The program stays free of it, so the caches still work.
"""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax.interpreters.mlir
from jax._src import callback, compilation_cache, compiler

from jax_tenon.api.errors import TenonError
from jax_tenon.jax_bridge.platforms import OWN_NAMES, Disguised

_Callback = Callable[..., Sequence[Any]]

_table_numbers = itertools.count(1)
_tables: weakref.WeakValueDictionary[int, _Table] = weakref.WeakValueDictionary()


class _Table:
    """Poses as one more callback of the executable, which then keeps it alive."""

    def __init__(self, callbacks: Sequence[_Callback]) -> None:
        self.callbacks = tuple(callbacks)
        self.number = next(_table_numbers)
        _tables[self.number] = self

    def __call__(self) -> None:
        raise TenonError("A table of callbacks was called as if it were one.")


def find_callback(table: int, index: int) -> _Callback:
    found = _tables.get(table)
    if found is None or index >= len(found.callbacks):
        raise TenonError(f"JAX did not supply Python callback {index}.")
    return found.callbacks[index]


@functools.cache
def install() -> None:
    emit = _emitting_as_for_cpu(callback.emit_python_callback)
    vars(callback)["emit_python_callback"] = vars(jax.interpreters.mlir)["emit_python_callback"] = emit
    vars(compiler)["backend_compile_and_load"] = _with_table(compiler.backend_compile_and_load, "options")
    vars(compilation_cache)["get_executable_and_time"] = _with_table(
        compilation_cache.get_executable_and_time, "compile_options"
    )


def _emitting_as_for_cpu(emit: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(emit)
    def emit_callback(ctx: Any, *arguments: Any, **options: Any) -> Any:
        module = ctx.module_context
        if len(module.platforms) == 1 and module.platforms[0] in OWN_NAMES:
            ctx = ctx.replace(module_context=Disguised(module, platforms=("cpu",)))
        return emit(ctx, *arguments, **options)

    return emit_callback


def _with_table(load: Callable[..., Any], options_name: str) -> Callable[..., Any]:
    """`load` makes an executable from a `backend`, compile options, and perhaps `host_callbacks`."""
    signature = inspect.signature(load)

    @functools.wraps(load)
    def load_with_table(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        given = call.arguments
        if given.get("host_callbacks") and given["backend"].platform in OWN_NAMES:
            table = _Table(given["host_callbacks"])
            options = copy.deepcopy(given[options_name])
            number = ("tenon_callback_table", table.number)
            options.env_option_overrides = [*options.env_option_overrides, number]
            given[options_name], given["host_callbacks"] = options, [*table.callbacks, table]
        return load(*call.args, **call.kwargs)

    return load_with_table
