"""Turns a program's bytes into an MLIR module."""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

from jax_tenon.errors import InvalidProgramError

_BYTECODE_MAGIC = b"ML\xefR"
# A context is slow to make, but never frees a constant, so it is replaced after this much input.
_BYTES_PER_CONTEXT = 4 << 20


class _Contexts(threading.local):
    context: Any = None
    bytes_left = 0

    def for_input(self, size: int) -> Any:
        if self.bytes_left <= 0:
            self.context, self.bytes_left = _new_context(), _BYTES_PER_CONTEXT
        self.bytes_left -= size
        return self.context


_contexts = _Contexts()


def _new_context() -> Any:
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.append_dialect_registry(registry)
    context.enable_multithreading(False)
    context.load_all_available_dialects()
    mhlo.register_mhlo_dialect(context)
    for dialect in (stablehlo, chlo, sdy):
        dialect.register_dialect(context)
    return context


def parse(code: bytes) -> Any:
    context = _contexts.for_input(len(code))
    diagnostics: list[str] = []

    def record(diagnostic: Any) -> bool:
        diagnostics.append(diagnostic.message)
        return True

    handler = context.attach_diagnostic_handler(record)
    try:
        if code.startswith(_BYTECODE_MAGIC):
            return stablehlo.deserialize_portable_artifact(context, code)
        module = ir.Module.parse(code, context)
        # In a portable artifact these ops come with their decompositions.
        if b"chlo." in code:
            run_passes(
                module, "func.func(chlo-legalize-to-stablehlo, shape-legalize-to-stablehlo), canonicalize"
            )
        return module
    except (ValueError, ir.MLIRError) as error:
        raise InvalidProgramError(
            f"the program is not valid StableHLO: {'; '.join(diagnostics) or error}"
        ) from None
    finally:
        handler.detach()


@cache
def _register_passes() -> None:
    stablehlo.register_stablehlo_passes()


def run_passes(module: Any, pipeline: str) -> None:
    _register_passes()
    passmanager.PassManager.parse(f"builtin.module({pipeline})", module.context).run(module.operation)
