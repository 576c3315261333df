"""Claims products for Triton: recalls a product's winner, or runs the three stages to find one."""

from __future__ import annotations

import hashlib
import inspect
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from jax_tenon import TenonError
from jax_tenon.codegen import Declined, KernelLibrary, LibraryKernel, MatrixProduct, Pattern
from jax_tenon.tuning import Record, TritonCompiler, Worker, search_seconds
from jax_tenon_oneapi.triton_gemm.candidates import (
    ELEMENT_BYTES,
    SMALLEST_TILE,
    SUBGROUP,
    Candidate,
    generate_candidates,
)
from jax_tenon_oneapi.triton_gemm.chip import parse_chip
from jax_tenon_oneapi.triton_gemm.compilation import TritonBench
from jax_tenon_oneapi.triton_gemm.offline import compile_with_triton
from jax_tenon_oneapi.triton_gemm.selection import select_fastest

_MAX_ELEMENTS = 1 << 31  # of one matrix: Triton's offsets have 32 bits
# A winner was checked as these files made it, and is not trusted once they change.
_SOURCES = ("kernel.py", "offline.py", "spirv.py")


class TritonGemm(KernelLibrary):
    name = "Triton"

    def __init__(self, target: str, triton_version: str) -> None:
        self._target, self._chip = target, parse_chip(target)
        files = [*(Path(__file__).parent / name for name in _SOURCES), Path(inspect.getfile(TritonCompiler))]
        sources = b"".join(file.read_bytes() for file in files)
        self._tuner = f"triton-xpu {triton_version} gemm {hashlib.sha256(sources).hexdigest()[:12]}"

    def claim(self, pattern: Pattern) -> LibraryKernel | Declined | None:
        if not isinstance(pattern, MatrixProduct):
            return None
        if obstacle := self._obstacle(pattern):
            return Declined(obstacle)
        budget_seconds = search_seconds()
        if budget_seconds is None:
            return Declined("TENON_TUNING is off")
        try:
            return self._winner(pattern, budget_seconds)
        except TenonError as error:
            warnings.warn(f"Triton has no kernel for {pattern}, so Tenon's is used: {error}", stacklevel=1)
            return Declined(str(error), temporary=True)

    def _obstacle(self, product: MatrixProduct) -> str | None:
        if not self._chip.dpas or self._chip.subgroup != SUBGROUP:
            return f"the device has no DPAS for sub-groups of {SUBGROUP}"
        if product.left_type != product.right_type or ELEMENT_BYTES.get(product.left_type) != 2:
            return "the factors are not both float16 or both bfloat16"
        if product.result_type not in ELEMENT_BYTES:
            return f"the result is {product.result_type}"
        shortest, middle, longest = sorted((product.rows, product.columns, product.depth))
        if shortest < SMALLEST_TILE:
            return f"a side is shorter than the smallest tile, {SMALLEST_TILE}"
        if middle * longest >= _MAX_ELEMENTS:
            return "a matrix is too large for 32-bit offsets"
        return None

    def _winner(self, product: MatrixProduct, budget_seconds: float) -> LibraryKernel:
        bench, candidates = TritonBench(product, self._target), generate_candidates(product, self._chip)
        record = Record(self._tuner, asdict(product), bench.device_name(), self._target)
        choice: Mapping[str, Any] | None = record.read()
        how = f"remembered for {record.device}"
        # A record may come from anywhere, so only a candidate of the first stage is taken unchecked.
        if choice is None or choice not in [asdict(candidate) for candidate in candidates]:
            choice, how = select_fastest(candidates, bench, record, budget_seconds)
        winner = Candidate(**choice)
        with Worker() as triton:
            return replace(triton.call(compile_with_triton, product, winner), reason=f"{winner}: {how}")
