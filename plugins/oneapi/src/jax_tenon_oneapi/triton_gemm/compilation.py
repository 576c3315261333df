"""The second stage: compiles candidates for the device, and drops those that fail or spill."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jax_tenon import TenonError
from jax_tenon.codegen import LibraryKernel, MatrixProduct
from jax_tenon.tuning import Bench, Worker
from jax_tenon_oneapi.triton_gemm.candidates import Candidate
from jax_tenon_oneapi.triton_gemm.chip import Chip
from jax_tenon_oneapi.triton_gemm.offline import compile_with_triton


class Compiled(NamedTuple):
    candidate: Candidate
    kernel: LibraryKernel


class Dropped(NamedTuple):
    candidate: Candidate
    reason: str


def compile_candidates(
    candidates: Iterable[Candidate],
    product: MatrixProduct,
    chip: Chip,
    triton: Worker,
    bench: Bench,
) -> Iterator[Compiled | Dropped]:
    """One at a time and on demand, so that a search which stops early has wasted nothing."""
    for candidate in candidates:
        try:
            kernel = triton.call(compile_with_triton, product, candidate)
            if kernel.shared_bytes > chip.shared_bytes:
                yield Dropped(candidate, f"it needs {kernel.shared_bytes} bytes of local memory")
            elif spilled := bench.spill_bytes(kernel):
                yield Dropped(candidate, f"it spills {spilled} bytes")
            else:
                yield Compiled(candidate, kernel)
        except TenonError as error:
            yield Dropped(candidate, f"it does not compile: {error}")
