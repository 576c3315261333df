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
# libtpu's `ragged_dot` has at most half of VMEM, for three strips of weights and the rows that pass them.
_RAGGED_STRIPS_IN_VMEM = 8


def expected_rows(match: Match, program: Program) -> int:
    """The rows that the products work on. Those of `ragged_dot` may be meant for other devices' experts."""
    rows = math.prod(v.shape(match.down.x)[:-1])
    shard_map = program.shard_map_of(match.down.product)
    if match.down.group_sizes is None or shard_map is None:
        return rows
    # Devices that trade rows get only their own. Those that add up their results have room for everyone's.
    kinds = program.kinds_within(shard_map)
    if any(kind.endswith("all_to_all") for kind in kinds) or not kinds & {"all_reduce", "reduce_scatter"}:
        return rows
    weights = v.shape(match.down.weights)
    for whole, part in zip(shard_map.operands, v.body(shard_map).arguments, strict=True):
        if v.shape(part)[-3:] == weights:
            return math.ceil(rows * weights[0] / v.shape(whole)[-3])
    return rows


def unfused_traffic(match: Match, chip: Chip, rows: int) -> int:
    firsts = list({branch.product: branch for branch in match.branches}.values())
    intermediate = v.byte_count(match.down.x)
    if match.down.group_sizes is not None:
        # `ragged_dot` fuses with nothing, and the activation goes over every row.
        activation = intermediate + sum(v.byte_count(each.product.result) for each in firsts)
        return activation + sum(_ragged_traffic(each, chip, rows) for each in (*firsts, match.down))
    # XLA gets the benefit of the doubt: all of VMEM, and the activation fused into a product.
    total = sum(_read_by_dense(each, chip) for each in (*firsts, match.down))
    return total + v.byte_count(match.down.result) + intermediate * (2 * len(match.branches) - 1)


def _vector_bytes(projection: Projection) -> int:
    return sum(v.byte_count(each.value) for each in (*projection.scales, *projection.biases))


def _read_by_dense(projection: Projection, chip: Chip) -> int:
    """One operand stays in VMEM, a part at a time, and the other streams past each part."""
    x, weights = v.byte_count(projection.x), v.byte_count(projection.weights)
    x_parts, weight_parts = (math.ceil(size / chip.vmem_bytes) for size in (x, weights))
    return _vector_bytes(projection) + min(x + weights * x_parts, weights + x * weight_parts)


def _ragged_traffic(projection: Projection, chip: Chip, rows: int) -> int:
    """The whole result is cleared. Then a group's rows stream past each strip of its expert's weights."""
    experts, all_rows = v.shape(projection.weights)[0], v.shape(projection.x)[0]
    expert, result = v.byte_count(projection.weights) // experts, v.byte_count(projection.product.result)
    strips = math.ceil(expert * _RAGGED_STRIPS_IN_VMEM / chip.vmem_bytes)
    row = (strips * v.byte_count(projection.x) + result) // all_rows
    return result + _vector_bytes(projection) + min(experts, rows) * expert + rows * row


def copy_traffic(match: Match, program: Program) -> int:
    """What it costs to give the kernel each weight as an array of its own."""
    total = 0
    for each in (*match.branches, match.down):
        size = v.byte_count(each.weights)
        is_fused = any(v.kind(op) in _FUSED_INTO_PRODUCTS for op in program.makers(each.weights))
        is_unlike_up = each is not match.down and each.is_out_in != match.branches[0].is_out_in
        if each.columns is not None:
            total += 2 * size // v.shape(each.product.result)[-1] * len(range(*each.columns))
        elif (is_fused and each.group_sizes is None) or is_unlike_up:
            total += 2 * size
    return total
