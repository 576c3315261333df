"""Kernels from the user's own AITER. JAX imports this at every start, so it must stay light."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jax_tenon import TenonError
from jax_tenon_rocm.aiter.installation import find_installation, find_triton, stamp

if TYPE_CHECKING:
    from jax_tenon.codegen import KernelLibrary
    from jax_tenon_rocm.chips import Chip


def libraries(chip: Chip) -> tuple[KernelLibrary, ...]:
    installation = find_installation()
    if installation is None:
        return ()
    from jax_tenon_rocm.aiter.library import Aiter

    return (Aiter(installation, chip),)


def cache_key() -> str:
    try:
        installation = find_installation()
    except TenonError as error:
        return str(error)  # nothing is cached under this, since `libraries` raises it
    if installation is None:
        return ""
    triton = find_triton()
    compiler = [triton / "__init__.py", triton / "_C/libtriton.so"] if triton else []
    return stamp([*installation.files(), *compiler])
