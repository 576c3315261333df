"""Drives Triton's compiler with no GPU, SYCL or PyTorch. This runs in a child process."""

from __future__ import annotations

import hashlib
from types import SimpleNamespace
from typing import Any

from jax_tenon.codegen import LibraryKernel, MatrixProduct
from jax_tenon.tuning import TritonCompiler
from jax_tenon_oneapi.triton_gemm import spirv
from jax_tenon_oneapi.triton_gemm.candidates import SUBGROUP, Candidate, tile_count

_ALIGNMENT = 64  # of every buffer


def compile_with_triton(product: MatrixProduct, candidate: Candidate) -> LibraryKernel:
    with TritonCompiler() as compiler:
        compiled = _compile(compiler, product, candidate)
        module = spirv.with_variables_first(spirv.without_hints(spirv.read(compiled.asm["spv"])))
    if candidate.large_registers:
        module = spirv.with_large_registers(module)
    code, symbol = _named_by_content(spirv.write(module), compiled.metadata.name)
    return LibraryKernel(
        code,
        symbol,
        grid=(tile_count(product, candidate.tile_rows, candidate.tile_columns), product.batch, 1),
        block=(candidate.warps * compiled.metadata.threads_per_warp, 1, 1),
        shared_bytes=compiled.metadata.shared,
    )


def _compile(compiler: TritonCompiler, product: MatrixProduct, candidate: Candidate) -> Any:
    import triton

    from jax_tenon_oneapi.triton_gemm.kernel import tenon_triton_matrix_product

    # The backend builds a SYCL program, only to name the chip to a tool that is not used here.
    nameless_chip = SimpleNamespace(parse_device_arch=lambda _: "")
    backend_globals = triton.backends.backends["intel"].compiler.__init__.__globals__
    backend_globals["compile_module_from_src"] = lambda *_: nameless_chip

    chip = {
        "sub_group_sizes": [SUBGROUP, 2 * SUBGROUP],
        "has_subgroup_matrix_multiply_accumulate": True,
        "has_subgroup_2d_block_io": candidate.block_loads,
        "has_bfloat16_conversions": True,
    }
    options = {
        "num_warps": candidate.warps,
        "num_stages": candidate.stages,
        "threads_per_warp": SUBGROUP,
        # Otherwise a transposed right factor gets a wider block load, with which the kernel spills.
        "one_matrix_per_load_for_bt": True,
    }
    return compiler.compile(
        tenon_triton_matrix_product,
        pointers=(product.left_type, product.right_type, product.result_type),
        constants=vars(product) | vars(candidate),
        alignment=_ALIGNMENT,
        target=("xpu", chip, SUBGROUP),
        options=options,
    )


def _named_by_content(code: bytes, name: str) -> tuple[bytes, str]:
    """One program may hold many products. A name of the same length leaves every word in its place."""
    symbol = f"triton_{hashlib.sha256(code).hexdigest()}"[: len(name)]
    return code.replace(name.encode(), symbol.encode()), symbol
