"""Drives Triton's compiler over AITER's source, with no GPU or PyTorch. This runs in a child process."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from jax_tenon.codegen import Declined, GroupedProduct
from jax_tenon.tuning import TritonCompiler
from jax_tenon_rocm.chips import WAVE, Chip

POINTERS = ("left", "right", "bounds", "result", "scratch")

_ALIGNMENT = 16
_ARCH_INFO = "aiter.ops.triton.utils._triton.arch_info"
# The arguments of `gmm_kernel` that `grouped_kernel.py` computes, in its order.
_OPERANDS = ("lhs_ptr", "rhs_ptr", "group_sizes_ptr", "out_ptr", "M", "K", "N", "G")
# Those of features that Tenon switches off, and that a kernel may therefore lack.
_OPTIONAL = ("USE_BIAS", "bias_ptr", "WORK_STEALING", "tile_counter_ptr", "BLOCK_SIZE_G")


@dataclass(frozen=True)
class Plan:
    tile_rows: int
    tile_columns: int
    tile_depth: int
    waves: int
    programs: int  # each takes tiles until none is left


def compile_grouped(
    package: Path, source: Path, product: GroupedProduct, plan: Plan, chip: Chip
) -> tuple[bytes, int] | Declined:
    """The code object, and the LDS that its launch must bring. Only a refusal is cached."""
    try:
        with TritonCompiler(ignored_settings=("AMDGCN_",)) as compiler:
            kernel = _import_kernel(package, source, chip)
            settings = _settings(product, plan)
            names = [*_OPERANDS, *settings]
            unknown = [name for name in kernel.arg_names if name not in names]
            missing = [name for name in names if name not in (*kernel.arg_names, *_OPTIONAL)]
            if unknown or missing:
                differing = ", ".join(unknown + missing)
                return Declined(f"gmm_kernel takes other arguments than Tenon would pass: {differing}")
            wrapper: Any = importlib.import_module("jax_tenon_rocm.aiter.grouped_kernel")
            wrapper.grouped_gemm = kernel
            call = {"settings": tuple(settings.values()), "order": tuple(map(names.index, kernel.arg_names))}
            compiled = compiler.compile(
                wrapper.aiter_grouped_product,
                pointers=(product.left_type, product.right_type, "int32", product.result_type, "int32"),
                constants=vars(product) | vars(plan) | call,
                alignment=_ALIGNMENT,
                target=("hip", chip.name, WAVE),
                options={"num_warps": plan.waves, "num_stages": 1},
            )
            return compiled.asm["hsaco"], compiled.metadata.shared
    except Exception as error:
        errors = sys.modules.get("triton.compiler.errors")  # absent if Triton itself failed to load
        if errors is None or not isinstance(error, errors.CompilationError):
            raise
        # Triton's frontend rejects the source, which is in the cache key.
        return Declined(f"Triton cannot compile its kernel: {type(error).__name__}: {error}")


def _settings(product: GroupedProduct, plan: Plan) -> dict[str, object]:
    """The arguments of `gmm_kernel` that are known when it is compiled."""
    return {
        "TRANS_RHS": product.right_transposed,
        "BLOCK_SIZE_M": plan.tile_rows,
        "BLOCK_SIZE_K": plan.tile_depth,
        "BLOCK_SIZE_N": plan.tile_columns,
        "K_DIVISIBLE_BY_BLOCK_SIZE_K": product.depth % plan.tile_depth == 0,
        "GROUP_SIZE": 1,
        "GRID_DIM": plan.programs,
        "USE_BIAS": False,
        "bias_ptr": None,
        "WORK_STEALING": False,
        "tile_counter_ptr": None,
        "BLOCK_SIZE_G": 1 << (product.groups - 1).bit_length(),
    }


def _import_kernel(package: Path, source: Path, chip: Chip) -> Any:
    sys.dont_write_bytecode = True  # the folder is the user's
    # Empty packages replace those whose `__init__` imports PyTorch.
    for name in ("aiter", "aiter.ops", "aiter.ops.triton"):
        module = sys.modules.setdefault(name, ModuleType(name))
        module.__path__ = [str(package.joinpath(*name.split(".")[1:]))]
    # The real one asks PyTorch or AMD's JAX plugin for the GPU when it is imported.
    arch_info = sys.modules[_ARCH_INFO] = ModuleType(_ARCH_INFO)
    vars(arch_info)["get_arch"] = lambda: chip.name
    name = ".".join(["aiter", *source.relative_to(package).with_suffix("").parts])
    kernel = importlib.import_module(name).gmm_kernel
    # Heuristics and autotuning wrap the function, and apply only to a launch from Python.
    while hasattr(kernel.fn, "arg_names"):
        kernel = kernel.fn
    return kernel
