"""Tenon's backend for AMD GPUs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jax_tenon import Backend

if TYPE_CHECKING:
    from jax_tenon.codegen import CodeGenerator

__all__ = ["RocmBackend"]


class RocmBackend(Backend):
    name = "rocm"
    visible_devices_option = "jax_rocm_visible_devices"

    def cache_key(self) -> str:
        from jax_tenon_rocm import libraries

        return libraries.cache_key()

    def code_generator(self, target: str) -> CodeGenerator:
        # Imported late, so that a run from the cache never loads LLVM.
        from jax_tenon.codegen import GpuCodeGenerator
        from jax_tenon_rocm.chips import parse_chip
        from jax_tenon_rocm.libraries import libraries
        from jax_tenon_rocm.target import target_of

        chip = parse_chip(target)
        return GpuCodeGenerator(target_of(chip), libraries(chip))
