"""PyTorch's own decompositions, for the ops that have no lowering."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from jax_tenon.torch_bridge.lowerings import LOWERINGS

aten = torch.ops.aten

_BEYOND_CORE = """
    _native_batch_norm_legit _native_batch_norm_legit_functional native_batch_norm native_group_norm
    _fused_rms_norm elu linalg_vector_norm grid_sampler_2d upsample_bicubic2d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d addmv dist view_copy permute_copy narrow_copy new_empty_strided
"""
# The first two round integers otherwise than eager mode, and the last reads its indices while it is traced.
_UNFAITHFUL = aten.linspace, aten.logspace, aten.take
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The mask waits for no data, so PyTorch can draw it before the compiled code runs."""
    if train is False or p in (0, 1):
        keeps = train is False or p == 0
        return x * keeps, torch.full_like(x, keeps, dtype=torch.bool)
    mask = aten.bernoulli.p(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return x * mask * (1 / (1 - p)), mask


def is_decomposed(op: Any) -> bool:
    """Random ops stay whole, so that a seed gives the numbers that it gives in eager mode."""
    if not isinstance(op, torch._ops.OpOverload) or op.has_kernel_for_dispatch_key(_COMPOSITE):
        return str(op) not in LOWERINGS
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return str(op) not in LOWERINGS and not is_random and op.overloadpacket not in _UNFAITHFUL


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {
        **core_aten_decompositions(),
        **get_decompositions([getattr(aten, x) for x in _BEYOND_CORE.split()]),
    }
    return {op: f for op, f in table.items() if is_decomposed(op)} | {aten.native_dropout.default: _dropout}
