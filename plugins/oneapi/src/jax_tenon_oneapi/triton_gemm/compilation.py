"""The second stage: compiles a candidate. The bench then drops it if it spills, or is wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from jax_tenon import TenonError, tuning
from jax_tenon.codegen import LibraryKernel, MatrixProduct
from jax_tenon_oneapi import OneapiBackend
from jax_tenon_oneapi.triton_gemm.candidates import Candidate
from jax_tenon_oneapi.triton_gemm.chip import parse_chip
from jax_tenon_oneapi.triton_gemm.offline import compile_with_triton

_SIMPLEST = (
    MatrixProduct(1, 16, 16, 16, "float16", "float16", "float32"),
    Candidate(16, 16, 16, warps=1, stages=1, block_loads=False, large_registers=False),
)


class TritonBench(tuning.Bench):
    def __init__(self, product: MatrixProduct, target: str) -> None:
        super().__init__(OneapiBackend().driver_library(), target, product)
        self._product, self._chip = product, parse_chip(target)

    def expected(self) -> Sequence[NDArray[Any]]:
        # Failures are remembered, so no candidate may be blamed for a Triton that can compile nothing.
        compile_with_triton(*_SIMPLEST)
        return super().expected()

    def kernel(self, candidate: Mapping[str, Any]) -> LibraryKernel:
        kernel = compile_with_triton(self._product, Candidate(**candidate))
        if kernel.shared_bytes > self._chip.shared_bytes:
            raise TenonError(f"it needs {kernel.shared_bytes} bytes of local memory")
        return kernel
