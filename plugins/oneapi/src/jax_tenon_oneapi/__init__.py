"""Tenon's backend for Intel GPUs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jax_tenon import Backend

if TYPE_CHECKING:
    from jax_tenon.codegen import CodeGenerator

__all__ = ["OneapiBackend"]


class OneapiBackend(Backend):
    name = "oneapi"
    visible_devices_option = "jax_oneapi_visible_devices"

    def cache_key(self) -> str:
        from jax_tenon_oneapi import libraries

        return libraries.cache_key()

    def code_generator(self, target: str) -> CodeGenerator:
        # Imported late, so that a run from the cache never loads LLVM.
        from jax_tenon_oneapi.generator import OneapiGenerator

        return OneapiGenerator(target)
