"""Hands each kind of product to the part of AITER that computes it."""

from __future__ import annotations

from jax_tenon.codegen import (
    Declined,
    GroupedProduct,
    KernelLibrary,
    LibraryKernel,
    MatrixProduct,
    Pattern,
    ScaledProduct,
)
from jax_tenon_rocm.aiter.grouped import claim_grouped
from jax_tenon_rocm.aiter.installation import Installation
from jax_tenon_rocm.aiter.products import claim_bf16, claim_fp4
from jax_tenon_rocm.chips import Chip


class Aiter(KernelLibrary):
    name = "AITER"

    def __init__(self, installation: Installation, chip: Chip) -> None:
        self._installation, self._chip = installation, chip

    def claim(self, pattern: Pattern) -> LibraryKernel | Declined | None:
        match pattern:
            case MatrixProduct():
                return claim_bf16(pattern, self._installation, self._chip)
            case ScaledProduct():
                return claim_fp4(pattern, self._installation, self._chip)
            case GroupedProduct():
                return claim_grouped(pattern, self._installation, self._chip)
        return None
