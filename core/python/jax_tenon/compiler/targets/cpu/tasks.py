"""Makes a kernel of one stage: cuts it into tasks, and streams or splits its long reductions."""

from __future__ import annotations

import math
from collections.abc import Iterator

from jax_tenon.choices.options import choose, part
from jax_tenon.compiler.loops.expr import Array, Form
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.normalise import normalise
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.cpu.blocking import block_size, block_sizes, cut_into, tile_count
from jax_tenon.compiler.targets.cpu.cost import CostModel
from jax_tenon.compiler.targets.cpu.kernel import Kernel, Member, Tiling
from jax_tenon.compiler.targets.cpu.matmul.contraction import ContractionDims, find_contraction
from jax_tenon.compiler.targets.cpu.matmul.skinny import MIN_SIDE, SkinnyMatmul, find_skinny
from jax_tenon.compiler.targets.cpu.matmul.tiles import matmul_cuts
from jax_tenon.compiler.targets.cpu.split_reduction import row_bytes, split_totals, splittable_axes
from jax_tenon.compiler.targets.cpu.target import CpuTarget
from jax_tenon.compiler.targets.cpu.vectorise import choose_schedule, loop_order

# Handing work to another core costs about a microsecond, and its data then has to follow.
_CYCLES_PER_TASK = 12_000
_TASKS_PER_THREAD = 4
# Partial totals are cut by shape alone, so that a sum has the same bits for any number of threads.
_MAX_PARTIALS = 64
_PARTIAL_BYTES = 256 << 10
_MAX_TILE_TERMS = 32_768
_STREAMED_ROWS = 8
_LOOKAHEAD_BYTES = 2048
_SHUFFLED = 4  # rows this short are unrolled, and so read once
_TRANSPOSED_WIDTH = 64


def task_count(cycles: float, target: CpuTarget) -> int:
    tasks = min(int(cycles // _CYCLES_PER_TASK), _TASKS_PER_THREAD * target.threads)
    return 1 if target.threads == 1 or tasks < 2 else tasks - tasks % min(tasks, target.threads)


def task_options(target: CpuTarget, most: int) -> Iterator[int]:
    counts = (1, *(target.threads * share for share in (0.25, 0.5, 1, 2, 4, 8, 16, 32)))
    return (min(int(count), most) for count in counts if count >= 1 and target.threads > 1)


def _tasks(cycles: float, stage: Stage, target: CpuTarget) -> int:
    return choose("tasks", task_count(cycles, target), task_options(target, stage.points))


def partial_count(cycles: float, tiles: int, bytes_per_row: int) -> int:
    most = min(_MAX_PARTIALS, tiles, max(2, _PARTIAL_BYTES // bytes_per_row))
    return 1 << max(1, min(most, int(cycles // max(_CYCLES_PER_TASK, 2 * bytes_per_row)))).bit_length() - 1


def kernels_of(stage: Stage, target: CpuTarget) -> list[Kernel]:
    stage = normalise(stage)
    roles = find_contraction(stage)
    if roles is not None:
        return _product_kernels(stage, roles, target)
    model = CostModel(stage, target)
    cycles = model.cycles
    cuts = _reduction_cuts(model, target) if cycles > _CYCLES_PER_TASK / 2 else {}
    if cuts:
        return _with_partials(stage, cuts, cycles, target)
    tasks = _tasks(cycles, stage, target)
    # An axis that a reduction does not depend on is left whole, or each task would repeat it.
    axes = [
        x
        for x in loop_order(model)
        if x not in stage.serial
        and all(x in r.axes or not r.axes for r in stage.reductions if r.axes <= set(stage.axes))
    ]
    if stage.ordered:  # every task walks all the indices, so it needs a wide window to itself
        axes = [x for x in axes if x not in model.vector_axes or x.extent >= 512]
    if stage.sort:
        return [_tiled(stage, cut_into(stage.axes, tasks), tasks)]
    if blocks := _transposed_blocks(model, target):
        return [_tiled(stage, blocks, tasks)]
    if tasks == 1 or not axes:
        return [Kernel([Member(stage, ())], [], Axis(1), schedule=choose_schedule(model))]
    multiple = 64 if axes[-1] in model.vector_axes else 4 if axes[-1].extent > 16 * tasks else 1
    kernel = _tiled(stage, cut_into(axes, tasks, multiple), tasks)
    kernel.lookahead = _lookahead(dict.fromkeys(_streamed(stage, target), _LOOKAHEAD_BYTES))
    return [kernel]


def _transposed_blocks(model: CostModel, target: CpuTarget) -> dict[Axis, int]:
    """If vectors run across the rows of a large array, a tile whose cache lines last until used up."""
    stage = model.stage
    if stage.reductions or stage.fixed_axes or stage.predicate or not model.vector_axes:
        return {}
    across = model.vector_axes[0]
    for x in stage.accesses:
        offset, size = x.access.offset, x.dtype.size
        if not x.axes >= stage.loop_axes or x.access.array.bytes <= target.l2_bytes // 2:
            continue
        along = next((axis for axis in stage.axes if offset.stride(axis) == 1), across)
        stride = abs(offset.stride(across) or 0)
        is_transposed = along is not across and min(along.extent, stride) > _SHUFFLED
        if is_transposed and stride * across.extent * size > target.l1_bytes:
            width = block_size(along.extent, _TRANSPOSED_WIDTH, 16)
            height = block_size(across.extent, max(16, target.l1_bytes // (2 * width * size)), 16)
            rest = [axis for axis in loop_order(model) if axis not in (along, across)]
            return dict.fromkeys(rest, 1) | {along: width, across: height}
    return {}


def _streamed(stage: Stage, target: CpuTarget) -> list[Array]:
    """Large arrays that a reduction reads once. The processor's own prefetcher stops at each page's end."""
    loads = (
        x for x in stage.accesses if stage.reductions and x.op is Form.LOAD and x.axes >= stage.loop_axes
    )
    return [x.access.array for x in loads if x.access.array.bytes >= target.l2_bytes // 4]


def _lookahead(distances: dict[Array, int]) -> dict[Array, int]:
    scale = choose("prefetch distance", 1, (0, 0.25, 0.5, 2, 4)) if distances else 0
    return {array: int(distance * scale) for array, distance in distances.items() if scale}


def _tilings(cuts: dict[Axis, int]) -> list[Tiling]:
    return [Tiling(axis.extent, size) for axis, size in cuts.items()]


def _tiled(stage: Stage, cuts: dict[Axis, int], tasks: int) -> Kernel:
    tiles = tile_count(cuts)
    return Kernel([Member(stage, tuple(cuts))], _tilings(cuts), Axis(tiles if tiles <= 4 * tasks else tasks))


def _with_partials(stage: Stage, cuts: dict[Axis, int], cycles: float, target: CpuTarget) -> list[Kernel]:
    count = partial_count(cycles, tile_count(cuts), row_bytes([stage]))
    others = (n for n in (2, 4, 8, 16, 32, 64) if n <= min(tile_count(cuts), 4 * count))
    task = Axis(choose("partial totals", count, others))
    partial, starts, final = split_totals(stage, task)
    kernel = Kernel([Member(partial, tuple(cuts))], _tilings(cuts), task, partials=starts)
    # Rows that are read side by side fetch the next tile's. Otherwise memory is read in order.
    rows, tile = math.prod(cuts.values()), stage.points * math.prod(cuts.values())
    for array in _streamed(stage, target) if stage.matmul is None else ():
        kernel.lookahead[array] = tile * array.dtype.size if rows <= _STREAMED_ROWS else _LOOKAHEAD_BYTES
    kernel.lookahead = _lookahead(kernel.lookahead)
    with part("totals"):
        return [kernel, *kernels_of(final, target)]


def _reduction_cuts(model: CostModel, target: CpuTarget) -> dict[Axis, int]:
    stage = model.stage
    loads = [x for x in stage.accesses if x.op is Form.LOAD]
    if not loads or not (axes := splittable_axes(stage)):
        return {}
    largest = max(loads, key=lambda x: stage.trips(x.axes))
    strides = {axis: abs(largest.access.offset.stride(axis) or 0) * largest.dtype.size for axis in axes}
    order = sorted(axes, key=lambda axis: -strides[axis])
    extents = [axis.extent for axis in order]
    length = math.prod(extents)
    along_columns = any(axis in model.vector_axes for axis in stage.axes)
    reach = min(strides.values()) * length
    if (
        along_columns
        and min(strides.values()) > 256
        and length > _MAX_PARTIALS
        and reach > 2 * target.l1_bytes
    ):
        # Walking down columns would use a little of each row at a time. So take a few whole rows at once.
        wanted = choose("streamed rows", _STREAMED_ROWS, (2, 4, 6, 12, 16, 32))
    elif (stage.points < 16 and length >= 1024) or length > (4096 if along_columns else 32 * _MAX_TILE_TERMS):
        wanted = min(max(64, length // _MAX_PARTIALS), _MAX_TILE_TERMS // (32 if along_columns else 1))
    else:
        return {}
    return dict(zip(order, block_sizes(extents, wanted, 64 if wanted > 256 else 1), strict=True))


def _product_kernels(stage: Stage, roles: ContractionDims, target: CpuTarget) -> list[Kernel]:
    depth, dtype = roles.sizes[2], roles.left.dtype
    cycles = stage.points * depth / (2 * target.lanes(dtype)) + stage.points / 4
    if stage.points <= 96 * 96 and depth >= 4096 and splittable_axes(stage):
        sizes = block_sizes([axis.extent for axis in roles.depth], 1024)
        return _with_partials(stage, dict(zip(roles.depth, sizes, strict=True)), cycles, target)
    tasks = _tasks(cycles, stage, target)
    if (thin := find_skinny(stage, target)) is not None:
        return [_tiled(stage, _thin_cuts(thin, tasks, target) if tasks > 1 else {}, tasks)]
    if tasks == 1:
        return [_tiled(stage, {}, 1)]
    cuts = matmul_cuts(stage, roles, target, tasks)
    return [_tiled(stage, cuts, max(tasks, min(tile_count(cuts), 16 * tasks)))]


def _thin_cuts(thin: SkinnyMatmul, tasks: int, target: CpuTarget) -> dict[Axis, int]:
    cuts, columns = cut_into(thin.batch, tasks), thin.column.extent
    # A cut across the matrix's rows shortens each run of memory, so there are no more than needed.
    pieces = math.ceil((tasks if thin.along_depth else min(tasks, target.threads)) / tile_count(cuts))
    pieces = min(pieces, max(target.threads, columns // MIN_SIDE))
    size = block_size(columns, math.ceil(columns / pieces), 16)
    return cuts | {thin.column: max(size, MIN_SIDE)}
