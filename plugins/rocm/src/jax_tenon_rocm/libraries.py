"""Chooses who multiplies matrices. JAX imports this at every start, so it must stay light."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jax_tenon_rocm import aiter
from jax_tenon_rocm.chips import Chip
from jax_tenon_rocm.flydsl_installation import flydsl_version

if TYPE_CHECKING:
    from jax_tenon.codegen import KernelLibrary


def libraries(chip: Chip) -> tuple[KernelLibrary, ...]:
    """What these decline goes to the core's schedules."""
    from jax_tenon_rocm.flydsl_kernels import FlyDslKernels

    return (*aiter.libraries(chip), FlyDslKernels(chip))


def cache_key() -> str:
    return repr((aiter.cache_key(), flydsl_version()))
