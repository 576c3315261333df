"""Drives Triton's compiler over AITER's source, with no GPU or PyTorch. This runs in a child process."""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from jax_tenon import TenonError
from jax_tenon.codegen import GroupedProduct
from jax_tenon_rocm.chips import WAVE, Chip

POINTERS = ("left", "right", "bounds", "result", "scratch")
POINTER_TYPES = {"float16": "*fp16", "bfloat16": "*bf16", "float32": "*fp32"}

_ALIGNMENT = 16
_KNOWN_PARAMETERS = (
    "lhs_ptr rhs_ptr group_sizes_ptr out_ptr M K N G TRANS_RHS BLOCK_SIZE_M BLOCK_SIZE_K BLOCK_SIZE_N "
    "K_DIVISIBLE_BY_BLOCK_SIZE_K GROUP_SIZE GRID_DIM"
)


@dataclass(frozen=True)
class Plan:
    tile_rows: int
    tile_columns: int
    tile_depth: int
    waves: int
    programs: int  # each takes tiles until none is left


def compile_grouped(package: Path, product: GroupedProduct, plan: Plan, chip: Chip) -> tuple[bytes, int]:
    """The code object, and the LDS that its launch must bring."""
    # Triton's own settings would change the code behind the back of the cache.
    for name in [name for name in os.environ if name.startswith(("TRITON_", "AMDGCN_"))]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TRITON_CACHE_DIR=cache, TRITON_DISABLE_LINE_INFO="1")
        _mount(package)
        compiled = _compile(product, plan, chip)
        return compiled.asm["hsaco"], compiled.metadata.shared


def _mount(package: Path) -> None:
    """Empty packages stand in for those whose `__init__` imports PyTorch."""
    sys.dont_write_bytecode = True  # the folder is the user's
    for name in ("aiter", "aiter.ops", "aiter.ops.triton"):
        module = sys.modules.setdefault(name, ModuleType(name))
        module.__path__ = [str(package.joinpath(*name.split(".")[1:]))]
    kernel = importlib.import_module("aiter.ops.triton._triton_kernels.gmm").gmm_kernel
    if " ".join(kernel.arg_names) != _KNOWN_PARAMETERS:
        raise TenonError("gmm_kernel takes other arguments than in the AITER that Tenon knows")


def _compile(product: GroupedProduct, plan: Plan, chip: Chip) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    kernel = importlib.import_module("jax_tenon_rocm.aiter.grouped_kernel").aiter_grouped_product
    factor, result = POINTER_TYPES[product.left_type], POINTER_TYPES[product.result_type]
    pointers = dict(zip(POINTERS, (factor, factor, "*i32", result, "*i32"), strict=True))
    settings = vars(product) | vars(plan)
    constants = {name: settings[name] for name in kernel.arg_names[len(pointers) :]}
    source = triton.compiler.ASTSource(
        kernel,
        pointers | dict.fromkeys(constants, "constexpr"),
        constants,
        {(position,): [["tt.divisibility", _ALIGNMENT]] for position in range(len(pointers))},
    )
    return triton.compile(
        source, GPUTarget("hip", chip.name, WAVE), {"num_warps": plan.waves, "num_stages": 1}
    )
