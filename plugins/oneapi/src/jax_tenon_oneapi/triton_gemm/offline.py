"""Drives Triton's compiler with no GPU, SYCL or PyTorch. This runs in a child process."""

from __future__ import annotations

import hashlib
import os
import tempfile
from types import SimpleNamespace
from typing import Any

from jax_tenon.codegen import LibraryKernel, MatrixProduct
from jax_tenon_oneapi.triton_gemm import spirv
from jax_tenon_oneapi.triton_gemm.candidates import SUBGROUP, Candidate, tile_count

_POINTER_TYPES = {"float16": "*fp16", "bfloat16": "*bf16", "float32": "*fp32"}
_ALIGNMENT = 64  # of every buffer


def compile_with_triton(product: MatrixProduct, candidate: Candidate) -> LibraryKernel:
    # Triton's own settings would change the code behind the back of the caches and the records.
    for name in [name for name in os.environ if name.startswith("TRITON_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TRITON_CACHE_DIR=cache, TRITON_DISABLE_LINE_INFO="1")
        compiled = _compile(product, candidate)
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


def _compile(product: MatrixProduct, candidate: Candidate) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    from jax_tenon_oneapi.triton_gemm.kernel import tenon_triton_matrix_product

    # The backend builds a SYCL program, only to name the chip to a tool that is not used here.
    nameless_chip = SimpleNamespace(parse_device_arch=lambda _: "")
    backend_globals = triton.backends.backends["intel"].compiler.__init__.__globals__
    backend_globals["compile_module_from_src"] = lambda *_: nameless_chip

    pointers = {
        "left": _POINTER_TYPES[product.left_type],
        "right": _POINTER_TYPES[product.right_type],
        "result": _POINTER_TYPES[product.result_type],
    }
    settings = vars(product) | vars(candidate)
    constants = {name: settings[name] for name in tenon_triton_matrix_product.arg_names[len(pointers) :]}
    source = triton.compiler.ASTSource(
        tenon_triton_matrix_product,
        pointers | dict.fromkeys(constants, "constexpr"),
        constants,
        {(position,): [["tt.divisibility", _ALIGNMENT]] for position in range(len(pointers))},
    )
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
    return triton.compile(source, GPUTarget("xpu", chip, SUBGROUP), options)


def _named_by_content(code: bytes, name: str) -> tuple[bytes, str]:
    """One program may hold many products. A name of the same length leaves every word in its place."""
    symbol = f"triton_{hashlib.sha256(code).hexdigest()}"[: len(name)]
    return code.replace(name.encode(), symbol.encode()), symbol
