"""Drives Triton's compiler over AITER's source, with no GPU or PyTorch. This runs in a child process."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from jax_tenon import TenonError
from jax_tenon.codegen import GroupedProduct
from jax_tenon.tuning import TritonCompiler
from jax_tenon_rocm.chips import WAVE, Chip

POINTERS = ("left", "right", "bounds", "result", "scratch")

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
    with TritonCompiler(ignored_settings=("AMDGCN_",)) as compiler:
        _mount(package)
        compiled = compiler.compile(
            importlib.import_module("jax_tenon_rocm.aiter.grouped_kernel").aiter_grouped_product,
            pointers=(product.left_type, product.right_type, "int32", product.result_type, "int32"),
            constants=vars(product) | vars(plan),
            alignment=_ALIGNMENT,
            target=("hip", chip.name, WAVE),
            options={"num_warps": plan.waves, "num_stages": 1},
        )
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
