"""Apart from the tests, so that a search's child process imports it without JAX."""

from dataclasses import replace

from jax_tenon_oneapi.triton_gemm.candidates import Candidate
from jax_tenon_oneapi.triton_gemm.compilation import TritonBench
from jax_tenon_oneapi.triton_gemm.offline import compile_with_triton


class MistakenBench(TritonBench):
    """A candidate changes the product that the kernel is compiled for."""

    def kernel(self, candidate):
        tiles = Candidate(16, 32, 16, warps=2, stages=1, block_loads=False, large_registers=False)
        return compile_with_triton(replace(self._product, **candidate), tiles)
