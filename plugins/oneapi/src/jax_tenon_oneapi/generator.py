"""Joins the core's GPU schedules, this device's target and the optional libraries."""

from __future__ import annotations

from jax_tenon.codegen import GpuCodeGenerator
from jax_tenon_oneapi.libraries import libraries
from jax_tenon_oneapi.target import parse_target


class OneapiGenerator(GpuCodeGenerator):
    def __init__(self, target: str) -> None:
        super().__init__(parse_target(target), libraries(target))
