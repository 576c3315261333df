"""The bytes of HBM that an MLP moves, as XLA would run it and as one kernel."""

from __future__ import annotations

import math

from jax_tenon_tpu.chips import Chip
from jax_tenon_tpu.rewriting import values as v
from jax_tenon_tpu.rewriting.activations import ELEMENTWISE
from jax_tenon_tpu.rewriting.matching import Match
from jax_tenon_tpu.rewriting.products import Projection
from jax_tenon_tpu.rewriting.program import Program

# XLA does these as it reads the operand of a product. For a kernel it must write their result out.
_FUSED_INTO_PRODUCTS = ELEMENTWISE | {
    "slice",
    "dynamic_slice",
    "transpose",
    "broadcast_in_dim",
    "concatenate",
}


def unfused_traffic(match: Match, chip: Chip) -> int:
    """Gives XLA the benefit of the doubt: all of VMEM, and the activation fused into a dense product."""
    firsts = list({branch.product: branch for branch in match.branches}.values())
    intermediate, written = v.byte_count(match.down.x), [v.byte_count(x.product.result) for x in firsts]
    total = sum(_read_by_product(x, chip) for x in (*firsts, match.down))
    total += intermediate + v.byte_count(match.down.result)
    if match.down.group_sizes is not None:  # each `ragged_dot` is a kernel that fuses with nothing
        return total + 2 * sum(written)
    return total + 2 * intermediate * (len(match.branches) - 1)


def _read_by_product(projection: Projection, chip: Chip) -> int:
    x, weights = v.byte_count(projection.x), v.byte_count(projection.weights)
    vectors = sum(v.byte_count(each.value) for each in (*projection.scales, *projection.biases))
    groups = 1
    if projection.group_sizes is not None:
        experts = v.shape(projection.weights)[0]
        groups = min(experts, v.shape(projection.x)[0])
        weights, vectors = weights // experts * groups, vectors // experts * groups
    # One operand stays in VMEM, a part at a time, and the other streams past each part.
    x_parts, weight_parts = (math.ceil(size / groups / chip.vmem_bytes) for size in (x, weights))
    return vectors + min(x + weights * x_parts, weights + x * weight_parts)


def copy_traffic(match: Match, program: Program) -> int:
    """What it costs to give the kernel each weight as an array of its own."""
    total = 0
    for each in (*match.branches, match.down):
        size = v.byte_count(each.weights)
        is_fused = any(v.kind(op) in _FUSED_INTO_PRODUCTS for op in program.makers(each.weights))
        if each.columns is not None:
            total += 2 * size // v.shape(each.weights)[-1] * len(range(*each.columns))
        elif is_fused and each.group_sizes is None:
            total += 2 * size
    return total
