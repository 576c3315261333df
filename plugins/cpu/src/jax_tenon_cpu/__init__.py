"""Tenon's backend for the host CPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jax_tenon import Backend

if TYPE_CHECKING:
    from jax_tenon.codegen import CodeGenerator

__all__ = ["CpuBackend"]


class CpuBackend(Backend):
    name = "cpu"
    replaces_stock_cpu = True

    def code_generator(self, target: str) -> CodeGenerator:
        # Imported late, so that a run from the cache never loads LLVM.
        from jax_tenon_cpu.generator import CpuGenerator

        return CpuGenerator(target)
