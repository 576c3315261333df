"""Chooses a matmul's loop order, its dot instruction and its tile. `planning` chooses split-K."""

from __future__ import annotations

import itertools

import numpy as np

from jax_tenon.choices.options import choose
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import BY_NAME, F32, DType
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.contraction import ContractionDims, contraction_dims, points
from jax_tenon.compiler.loops.expr import Expr, Form
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.gpu.axes import (
    coalesced_order,
    contiguous_axis,
    dominant_access,
    next_power_of_two,
)
from jax_tenon.compiler.targets.gpu.dot_instructions import DotInstruction
from jax_tenon.compiler.targets.gpu.matmul import Matmul, MatmulSchedule, Tile
from jax_tenon.compiler.targets.gpu.target import GpuTarget

_TILE_K_BYTES = 64  # one cache line
_MAX_TILE_K_BYTES = 256
_REPEATS_M, _REPEATS_N = (1, 2, 4, 8), (1, 2, 4)  # of the dot instruction, in each subgroup
# What fetching one element of a tile costs, in multiplications.
_FETCH_COST = 24
_FETCH_COST_BESIDE_MATRIX_INSTRUCTIONS = 128


def plan_matmul(stage: Stage, target: GpuTarget) -> Matmul | None:
    """None if a broadcast has left the matmul with no axis in M or none in N."""
    dims = contraction_dims(stage)
    if dims is None or not (stage.ragged or (dims.m and dims.n)):
        return None
    instruction, dims = _choose_instruction(stage, _order_axes(stage, dims), target)
    return Matmul(
        MatmulSchedule(target.threads, dims, _choose_tile(instruction, dims, target), instruction), stage
    )


def _order_axes(stage: Stage, dims: ContractionDims) -> ContractionDims:
    """Coalesces the stores along N, and the loads along K if an operand is contiguous there."""
    store = stage.stores[0]
    is_ragged_along_m = stage.ragged is not None and stage.predicate is not None
    if not is_ragged_along_m and contiguous_axis(store, stage.axes) in dims.m:
        dims = dims.transposed()
    lhs_load, rhs_load = dominant_access([dims.lhs]), dominant_access([dims.rhs])
    along_k = (x for x in (lhs_load, rhs_load) if x and contiguous_axis(x, x.axes) in dims.k)
    k = coalesced_order(dims.k, next(along_k, rhs_load))
    return dims._replace(m=coalesced_order(dims.m, store), n=coalesced_order(dims.n, store), k=k)


def _choose_instruction(
    stage: Stage, dims: ContractionDims, target: GpuTarget
) -> tuple[DotInstruction, ContractionDims]:
    """The first matrix instruction whose type holds both operands exactly, with them narrowed to it."""
    assert stage.matmul is not None
    for matrix in target.matrix_instructions if stage.matmul.dtype is F32 else ():
        dtype = BY_NAME[matrix.operand_type]
        lhs, rhs = _narrowed(dims.lhs, dtype), _narrowed(dims.rhs, dtype)
        if lhs and rhs:
            # The roundings inside an instruction cannot show in a result of 16 bits.
            terms = 1 if _is_rounded_to_narrow(stage) else matrix.depth
            return DotInstruction(dtype, matrix, terms), dims._replace(lhs=lhs, rhs=rhs)
    return DotInstruction(stage.matmul.dtype), dims


def _is_rounded_to_narrow(stage: Stage) -> bool:
    return all(x.op is Op.CONVERT and x.dtype.is_narrow for x in stage.nodes if stage.matmul in x.inputs)


def _narrowed(x: Expr, dtype: DType) -> Expr | None:
    """The same number in the narrow type, if that always holds it exactly."""
    if x.dtype is dtype:
        return x
    if x.op is Op.CONVERT:
        return x.operands[0] if x.operands[0].dtype is dtype else None
    if x.op is Form.CONSTANT:
        with np.errstate(over="ignore"):
            element = np.array(x.number, np.float32).astype(dtype.numpy)
        return e.literal(element, dtype) if float(element) == x.number else None
    if x.op is Op.SELECT:
        yes, no = (_narrowed(y, dtype) for y in x.operands[1:])
        return yes and no and e.apply(Op.SELECT, dtype, x.operands[0], yes, no)
    return None


def _choose_tile(instruction: DotInstruction, dims: ContractionDims, target: GpuTarget) -> Tile:
    """The tile that finishes soonest, counting idle compute units and the padding of partial tiles."""
    (m, n, k), (unit_m, unit_n, unit_k) = dims.sizes, instruction.shape(target)
    default_k = max(unit_k, min(_TILE_K_BYTES // instruction.dtype.size, next_power_of_two(k)))
    subgroups = target.threads // target.subgroup
    registers = unit_m * unit_n // target.subgroup * instruction.accumulator_type.size // 4
    if instruction.matrix and instruction.blocks(k, default_k, target):
        registers *= 2  # blocked summation has a second set of accumulators
    fetch_cost = _FETCH_COST_BESIDE_MATRIX_INSTRUCTIONS if instruction.matrix else _FETCH_COST
    powers = [1 << i for i in range(subgroups.bit_length())]

    def tile_of(subgroups_m: int, repeats_m: int, repeats_n: int, tile_k: int = default_k) -> Tile:
        subgroups_n = subgroups // subgroups_m
        return Tile(subgroups_m * repeats_m * unit_m, subgroups_n * repeats_n * unit_n, tile_k, subgroups_m)

    candidates = [
        (subgroups_m, repeats_m, repeats_n)
        for subgroups_m, repeats_m, repeats_n in itertools.product(powers, _REPEATS_M, _REPEATS_N)
        if repeats_m * repeats_n == 1 or repeats_m * repeats_n * registers <= target.most_totals
    ]

    def cost(tile: Tile) -> tuple[bool, int]:
        workgroups = points(dims.batch) * -(-m // tile.m) * -(-n // tile.n)
        each = tile.m * tile.n + fetch_cost * (tile.m + tile.n)
        overflows = tile.shared_bytes(instruction, target) > target.shared_bytes // 2
        return overflows, -(-workgroups // target.units) * each

    subgroups_m, repeats_m, repeats_n = best = min(candidates, key=lambda x: cost(tile_of(*x)))
    subgroups_m = choose("sub-groups down", subgroups_m, powers)
    repeats_m = choose("blocks down", repeats_m, _REPEATS_M)
    repeats_n = choose("blocks across", repeats_n, _REPEATS_N)
    max_k = min(_MAX_TILE_K_BYTES // instruction.dtype.size, next_power_of_two(k))
    k_options = (unit_k << i for i in range((max_k // unit_k).bit_length()))
    tile = tile_of(subgroups_m, repeats_m, repeats_n, choose("tile depth", default_k, k_options))
    # The tuner may exceed the register budget, since a kernel that spills is only slower.
    fits = repeats_m * repeats_n * registers <= max(registers, 4 * target.most_totals)
    return tile if fits and tile.shared_bytes(instruction, target) <= target.shared_bytes else tile_of(*best)
