"""Sorts the axes of a matrix product into rows, columns and depth, and chooses its tiles."""

from __future__ import annotations

import itertools

import numpy as np

from jax_tenon.choices.options import choose
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import BY_NAME, F32, DType
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.expr import Expr, Form
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.gpu.axes import busiest, far_to_near, nearest_axis, power_of_two_from, volume
from jax_tenon.compiler.targets.gpu.dot_instructions import Multiplier
from jax_tenon.compiler.targets.gpu.matmul import Product, Tiles
from jax_tenon.compiler.targets.gpu.target import GpuTarget

_DEPTH_BYTES = 64  # of each row of a tile, which is one cache line
_TALL, _WIDE = (1, 2, 4, 8), (1, 2, 4)  # in the products that a sub-group makes at once
_DEEPEST_BYTES = 256
# What fetching one element of a tile costs, in multiplications.
_FETCH_COST = 24
_FETCH_COST_BESIDE_MATRIX_INSTRUCTIONS = 128


def plan_matmul(stage: Stage, target: GpuTarget) -> Product | None:
    """None if a broadcast has left the product without rows or columns."""
    assert stage.matmul is not None
    left, right = stage.matmul.operands[1].operands
    store, ragged = stage.stores[0], stage.ragged
    grouping = ragged.low.axes | ragged.high.axes if ragged else frozenset()
    rows, columns = (
        far_to_near((x for x in stage.axes if x in a.axes - b.axes - grouping), store)
        for a, b in ((left, right), (right, left))
    )
    if ragged and stage.predicate is not None:
        rows = (ragged.axis,) if ragged.axis in stage.axes else ()
        columns = tuple(x for x in columns if x not in rows)
    elif not ragged and not (rows and columns):
        return None
    elif nearest_axis(store, stage.axes) in rows:  # results are written along the columns
        left, right, rows, columns = right, left, columns, rows
    depth = stage.matmul.reduction.axes
    walks_depth = [x for x in (busiest([left]), busiest([right])) if x and nearest_axis(x, x.axes) in depth]
    depth = far_to_near(depth, walks_depth[0] if walks_depth else busiest([right]))
    batch = tuple(x for x in stage.axes if x not in rows and x not in columns)
    multiplier = Multiplier(stage.matmul.dtype)
    for instruction in target.matrix_instructions if stage.matmul.dtype is F32 else ():
        dtype = BY_NAME[instruction.operand_type]
        narrow_left, narrow_right = _narrowed(left, dtype), _narrowed(right, dtype)
        if narrow_left and narrow_right:
            # The roundings inside an instruction cannot show in a result of 16 bits.
            terms = 1 if _is_rounded_to_narrow(stage) else instruction.depth
            left, right, multiplier = narrow_left, narrow_right, Multiplier(dtype, instruction, terms)
            break
    tiles = _choose_tiles(multiplier, batch, rows, columns, depth, target)
    return Product(stage, left, right, batch, rows, columns, depth, multiplier, tiles)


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
            element = np.array(x.detail, np.float32).astype(dtype.numpy)
        return e.literal(element, dtype) if float(element) == x.detail else None
    if x.op is Op.SELECT:
        yes, no = (_narrowed(y, dtype) for y in x.operands[1:])
        return yes and no and e.apply(Op.SELECT, dtype, x.operands[0], yes, no)
    return None


def _choose_tiles(
    multiplier: Multiplier,
    batch: tuple[Axis, ...],
    rows: tuple[Axis, ...],
    columns: tuple[Axis, ...],
    depth: tuple[Axis, ...],
    target: GpuTarget,
) -> Tiles:
    """The tiles that finish soonest, counting idle units and what sticks out past the matrix."""
    unit_rows, unit_columns, unit_depth = multiplier.shape(target)
    step = max(unit_depth, min(_DEPTH_BYTES // multiplier.dtype.size, power_of_two_from(volume(depth))))
    subgroups = target.threads // target.subgroup
    registers = unit_rows * unit_columns // target.subgroup * multiplier.total_type.size // 4
    if multiplier.instruction and multiplier.blocks(volume(depth), step, target):
        registers *= 2  # for the accumulators of the blocks; the operands' shares leave no room to spare
    fetch_cost = _FETCH_COST_BESIDE_MATRIX_INSTRUCTIONS if multiplier.instruction else _FETCH_COST
    powers = [1 << i for i in range(subgroups.bit_length())]

    def tiles_of(down: int, tall: int, wide: int, step: int = step) -> Tiles:
        return Tiles(down * tall * unit_rows, subgroups // down * wide * unit_columns, step, down)

    candidates = [
        (down, tall, wide)
        for down, tall, wide in itertools.product(powers, _TALL, _WIDE)
        if tall * wide == 1 or tall * wide * registers <= target.most_totals
    ]

    def cost(tiles: Tiles) -> tuple[bool, int]:
        groups = volume(batch) * -(-volume(rows) // tiles.rows) * -(-volume(columns) // tiles.columns)
        each = tiles.rows * tiles.columns + fetch_cost * (tiles.rows + tiles.columns)
        overflows = tiles.shared_bytes(multiplier, target) > target.shared_bytes // 2
        return overflows, -(-groups // target.units) * each

    down, tall, wide = best = min(candidates, key=lambda candidate: cost(tiles_of(*candidate)))
    down = choose("sub-groups down", down, powers)
    tall, wide = choose("blocks down", tall, _TALL), choose("blocks across", wide, _WIDE)
    deepest = min(_DEEPEST_BYTES // multiplier.dtype.size, power_of_two_from(volume(depth)))
    steps = (unit_depth << i for i in range((deepest // unit_depth).bit_length()))
    chosen = tiles_of(down, tall, wide, choose("tile depth", step, steps))
    # A tuner may try more registers than the guess allows, since a kernel that spills only loses.
    fits = tall * wide * registers <= max(registers, 4 * target.most_totals)
    return (
        chosen if fits and chosen.shared_bytes(multiplier, target) <= target.shared_bytes else tiles_of(*best)
    )
