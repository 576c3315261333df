"""The JAX platform `tenon_template`. JAX imports this at every start, so heavy imports come late."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from jax_tenon import Backend

if TYPE_CHECKING:
    from jax_tenon.codegen import CodeGenerator


class TemplateBackend(Backend):
    name = "template"
    simulated = True  # Without this line, the device is JAX's default.

    def driver_library(self) -> Path:
        from jax_tenon_template import _driver

        return Path(_driver.__file__)

    def cache_key(self) -> str:
        from jax_tenon_template.compiler import CC

        return CC.version()

    def code_generator(self, target: str) -> CodeGenerator:
        from jax_tenon_template.compiler import generator

        return generator()
