"""Chooses the task grid of a lone stage: its parallel tiles, and whether to split its reduction (split-K)."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from jax_tenon.choices.options import choose, part
from jax_tenon.compiler.loops.contraction import ContractionDims, points
from jax_tenon.compiler.loops.expr import Array, Expr, Form
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.normalise import normalise
from jax_tenon.compiler.loops.schedule import Schedule
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.values import CACHE_LINE
from jax_tenon.compiler.targets.cpu.blocking import (
    MIN_BUSY,
    block_size,
    block_sizes,
    busy_share,
    cut_at_most,
    cut_evenly,
    cut_into,
    tile_count,
)
from jax_tenon.compiler.targets.cpu.cold_reads import MAX_CACHED_BYTES
from jax_tenon.compiler.targets.cpu.cost import BYTES_PER_CYCLE, MIN_CONTIGUOUS, CostModel
from jax_tenon.compiler.targets.cpu.kernel import Kernel, Member, TaskGrid, Tiling
from jax_tenon.compiler.targets.cpu.matmul.cycles import quantised_cycles
from jax_tenon.compiler.targets.cpu.matmul.planning import oriented_dims, quantised_schedule, schedule_matmul
from jax_tenon.compiler.targets.cpu.matmul.sharing import with_packed_rhs, with_shared_groups
from jax_tenon.compiler.targets.cpu.matmul.tiles import group_shares, matmul_cuts, shared_panels
from jax_tenon.compiler.targets.cpu.scatter.schedule import ListSchedule, SegmentSchedule
from jax_tenon.compiler.targets.cpu.split_reduction import (
    alike_reductions,
    result_axes,
    row_bytes,
    split_reduction,
    splittable_axes,
    stored_apart,
)
from jax_tenon.compiler.targets.cpu.target import CpuTarget
from jax_tenon.compiler.targets.cpu.vectorise import SHORT, choose_schedule, loop_order

# Handing work to another core costs about a microsecond, and its data then has to follow.
_CYCLES_PER_TASK = 12_000
_TASKS_PER_THREAD = 4
# The parts of a split reduction depend on shape alone, and not on the number of threads.
_MAX_PARTS = 64
_PARTIAL_BYTES = 256 << 10
# Where the work is so large that they cost next to nothing, there are more parts, and in more memory.
_MANY_PARTS = (384, 192)  # multiples of the usual counts of cores
_CYCLES_PER_MANY_PARTS = 200_000
_CYCLES_PER_PARTIAL_BYTE = 64
_INPUTS_PER_PARTIAL = 16  # bytes
_MAX_PARTIAL_BYTES = 3 << 20
_MIN_RESULT_RUN = 32  # elements that a tile of a split reduction's result keeps together
_REREAD_COST = 0.02  # a guess, for each further task that reads the same part of the largest operand
_MAX_TILE_TERMS = 32_768
_STREAMED_ROWS = 8
_FEW_ROWS = 64
_COLD_START = 16
_QUANTISED_ROWS = 16  # whose results fill a cache line
_COLD_BYTES_PER_CYCLE = 3  # that one core gets from memory
_FEW_RESULTS = 16
_MIN_CYCLES_APART = 5 * _CYCLES_PER_TASK
_MIN_ROW_RUN = 1024
_PREFETCH_BYTES = 2048
_TRANSPOSED_WIDTH = 64
_OWNED_SCALAR_DISCOUNT = 8
_CYCLES_PER_LISTED_KEY = 0.5
_MIN_CUT_WINDOW = 512
_COPY_SHARE = 16  # a scatter's copies may take this many times the memory of other partial results


def task_count(cycles: float, target: CpuTarget) -> int:
    tasks = min(int(cycles // _CYCLES_PER_TASK), _TASKS_PER_THREAD * target.threads)
    return 1 if target.threads == 1 or tasks < 2 else tasks - tasks % min(tasks, target.threads)


def task_options(target: CpuTarget, most: int) -> Iterator[int]:
    counts = (1, *(target.threads * share for share in (0.25, 0.5, 1, 2, 4, 8, 16, 32)))
    return (min(int(count), most) for count in counts if count >= 1 and target.threads > 1)


def _tasks(cycles: float, stage: Stage, target: CpuTarget) -> int:
    return choose("tasks", task_count(cycles, target), task_options(target, stage.points))


def _with_cold_reads(cycles: float, stage: Stage, target: CpuTarget) -> float:
    """Waiting for memory is worth a task for each thread, since a core has few loads in flight."""
    return max(cycles, min(stage.cold_bytes / _COLD_BYTES_PER_CYCLE, _CYCLES_PER_TASK * target.threads))


def part_count(cycles: float, tiles: int, bytes_per_row: int, inputs: Iterable[Array] = ()) -> int:
    room = min(int(cycles // _CYCLES_PER_PARTIAL_BYTE), sum(x.bytes for x in inputs) // _INPUTS_PER_PARTIAL)
    room = max(_PARTIAL_BYTES, min(room, _MAX_PARTIAL_BYTES))
    most = min(tiles, max(2, room // bytes_per_row))
    for parts in _MANY_PARTS:
        if parts <= min(most, cycles // _CYCLES_PER_MANY_PARTS):
            return parts
    most = min(most, _MAX_PARTS)
    return 1 << max(1, min(most, int(cycles // max(_CYCLES_PER_TASK, 2 * bytes_per_row)))).bit_length() - 1


def kernels_of(stage: Stage, target: CpuTarget) -> list[Kernel]:
    stage = normalise(stage)
    if quantised := quantised_schedule(stage, target):
        cycles = _with_cold_reads(quantised_cycles(quantised, target), stage, target)
        # Each task starts its streams cold, so a thread gets more than one only if they are long.
        tasks = _tasks(
            max(min(cycles, _CYCLES_PER_TASK * target.threads), cycles / _COLD_START), stage, target
        )
        return [_tiled(stage, cut_evenly(quantised.n, tasks, target.threads, _QUANTISED_ROWS), tasks)]
    if (dims := oriented_dims(stage)) is not None:
        return _matmul_kernels(stage, dims, target)
    if stage.ragged:
        from jax_tenon.compiler.targets.cpu.scatter.segments import schedule_segments, segment_cycles

        cycles = segment_cycles(stage, target)
        return [_untiled(stage, schedule_segments(stage, target), cycles, _tasks(cycles, stage, target))]
    model = CostModel(stage, target)
    cycles = model.cycles
    if stage.ordered and stage.updates and (kernels := _listed_scatter(model, target)):
        return kernels
    cuts = _reduction_cuts(model, target) if cycles > _CYCLES_PER_TASK / 2 else {}
    if cuts:
        return _split(stage, cuts, cycles, target)
    is_long = cycles > _MIN_CYCLES_APART and stage.points < _FEW_RESULTS
    if is_long and (kernels := _split_apart(stage, target)):
        return kernels
    tasks = _tasks(_with_cold_reads(cycles, stage, target), stage, target)
    if stage.dft:
        from jax_tenon.compiler.targets.cpu.fourier.lanes import dft_cuts

        return [_tiled(stage, dft_cuts(stage, target, tasks), tasks)]
    if stage.sort:
        return _sort_kernels(stage, tasks, target)
    if blocks := _transposed_blocks(model, target):
        return [_tiled(stage, blocks, tasks)]
    axes = _parallel_axes(model) if tasks > 1 else []
    if not axes:
        return [_untiled(stage, choose_schedule(model), model.cycles_with_misses)]
    # Tasks that took one column each of a narrow array would all go through every cache line.
    axes = [x for x in axes if not _is_within_lines(x, stage)] or axes
    multiple = 64 if axes[-1] in model.vector_axes else 4 if axes[-1].extent > 16 * tasks else 1
    kernel = _tiled(stage, cut_evenly(axes, tasks, target.threads, multiple), tasks)
    kernel.prefetch_bytes = _tuned_prefetch(dict.fromkeys(_streamed(stage, target), _PREFETCH_BYTES))
    return [kernel]


def _parallel_axes(model: CostModel) -> list[Axis]:
    stage = model.stage
    # An axis that a reduction does not depend on is left whole, or each task would repeat it.
    axes = [
        x
        for x in loop_order(model)
        if x not in stage.serial
        and all(x in r.axes or not r.axes for r in stage.reductions if r.axes <= set(stage.axes))
    ]
    if stage.ordered:  # every task walks all the indices, so it needs a wide window to itself
        minor = [*model.vector_axes, *(x for x in axes if stage.stores[0].access.offset.stride(x) == 1)]
        axes = [x for x in axes if x not in minor or x.extent >= _MIN_CUT_WINDOW]
    return axes


def _matmul_kernels(stage: Stage, dims: ContractionDims, target: CpuTarget) -> list[Kernel]:
    cycles = stage.points * dims.sizes[2] / (2 * target.lanes(dims.lhs.dtype)) + stage.points / 4
    if cuts := _split_k_cuts(stage, dims):
        return _split(stage, cuts, cycles, target)
    kernels = []
    if (tasks := _tasks(cycles, stage, target)) > 1:
        schedule = schedule_matmul(stage, dims, target)
        if (shares := group_shares(stage, schedule, target, tasks)) > 1:
            stage = with_shared_groups(stage, shares)
            schedule = replace(schedule, dims=dims._replace(batch=(*dims.batch, stage.axes[0])))
        cuts = matmul_cuts(stage, schedule, target, tasks)
        if shared := shared_panels(stage, schedule, target, tasks, cuts):
            (n,) = dims.n
            packing, stage, panel = with_packed_rhs(stage, dims, shared[n])
            cuts = dict((panel, 1) if axis is n else (axis, size) for axis, size in shared.items())
            with part("packing"):
                kernels = kernels_of(packing, target)
    return [*kernels, _tiled(stage, cuts, max(tasks, min(tile_count(cuts), 16 * tasks)))]


def _sort_kernels(stage: Stage, tasks: int, target: CpuTarget) -> list[Kernel]:
    """Rows that would leave threads idle are sorted in pieces."""
    from jax_tenon.compiler.targets.cpu.parallel_sort import piecewise_kernels, plan_pieces, some_rows

    kernels, (whole, pieces) = [], plan_pieces(stage, target)
    if whole:
        rows = some_rows(stage, 0, whole)
        kernels.append(_tiled(rows, cut_evenly(rows.axes, tasks, target.threads), tasks))
    if rest := stage.points - whole:
        kernels += piecewise_kernels(some_rows(stage, whole, rest), pieces)
    return kernels


def _is_within_lines(axis: Axis, stage: Stage) -> bool:
    accesses = (x for x in stage.accesses if x.axes >= set(stage.axes) and x.access.offset.stride(axis) == 1)
    has_rows = stage.points // axis.extent >= MIN_CONTIGUOUS
    return has_rows and any(axis.extent * x.dtype.size <= 4 * CACHE_LINE for x in accesses)


def _untiled(
    stage: Stage, schedule: Schedule | SegmentSchedule | ListSchedule, cycles: float, tasks: int = 1
) -> Kernel:
    return Kernel([Member(stage, ())], TaskGrid((), Axis(tasks)), untiled=schedule, cycles=cycles)


def _listed_scatter(model: CostModel, target: CpuTarget) -> list[Kernel]:
    """Shares out updates that may collide. Empty if there are few, or if another cut is better."""
    stage, cycles = model.stage, model.cycles
    count = stage.trips(stage.ordered)
    from jax_tenon.compiler.targets.cpu.scatter.listed import schedule_listed
    from jax_tenon.compiler.targets.cpu.scatter.privatised import max_copies, privatise, scatter_monoid

    # Like the parts of any split reduction, the private copies depend on shape alone.
    parts = part_count(cycles, max_copies(stage), stage.writes[0].bytes // _COPY_SHARE + 1)
    if parts > 1 and (op := scatter_monoid(stage)):
        grid = TaskGrid((), Axis(parts), parts)
        private, copies, final = privatise(stage, op, grid.task)
        if schedule := schedule_listed(private, target, owned=False):
            kernel = Kernel([Member(private, ())], grid, partials=copies, untiled=schedule)
            kernel.cycles = model.cycles_with_misses + sum(x.bytes for x in copies) / BYTES_PER_CYCLE
            with part("totals"):
                return [kernel, *kernels_of(final, target)]
    # Every owner reads all the indices, so there is at most one for each thread, and scalars gain least.
    shared = cycles / _OWNED_SCALAR_DISCOUNT if stage.points <= SHORT * count else cycles
    tasks, offset = min(task_count(shared, target), target.threads), stage.stores[0].access.offset
    reach = max((abs(c) for atom, c in offset.terms if atom.axes & stage.ordered), default=0)
    batch = [x for x in stage.axes if x not in stage.serial and abs(offset.stride(x) or 0) > reach]
    has_other_cut = points(batch) >= tasks or stage.points // count >= _MIN_CUT_WINDOW * tasks
    schedule = None if has_other_cut and stage.points > count else schedule_listed(stage, target, owned=True)
    if schedule and (schedule.run or not has_other_cut):
        owners, cycles = min(task_count(cycles, target), target.threads), model.cycles_with_misses
        listed = _untiled(stage, schedule, cycles + tasks * count * _CYCLES_PER_LISTED_KEY, tasks)
        from jax_tenon.compiler.targets.cpu.binned_scatter import binned_kernels

        binned = binned_kernels(stage, schedule, cycles, owners)
        return min([listed], binned or [listed], key=_duration)
    return []


def _duration(kernels: list[Kernel]) -> float:
    """With a thread for each task."""
    return sum(x.cycles / x.grid.task.extent + _CYCLES_PER_TASK for x in kernels)


def _transposed_blocks(model: CostModel, target: CpuTarget) -> dict[Axis, int]:
    """Cache blocking for a large transpose: a tile whose cache lines stay in L1 until they are used up."""
    stage = model.stage
    if stage.reductions or stage.fixed_axes or stage.predicate or not model.vector_axes:
        return {}
    across = model.vector_axes[0]
    for x in stage.accesses:
        if x.access.array.bytes <= target.l2_bytes // 2 or not x.axes >= stage.loop_axes:
            continue
        offset, size = x.access.offset, x.dtype.size
        along = next((axis for axis in stage.axes if offset.stride(axis) == 1), across)
        stride = abs(offset.stride(across) or 0)
        is_transposed = along is not across and min(along.extent, stride) > SHORT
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


def _tuned_prefetch(distances: dict[Array, int]) -> dict[Array, int]:
    scale = choose("prefetch distance", 1, (0, 0.25, 0.5, 2, 4)) if distances else 0
    return {array: int(distance * scale) for array, distance in distances.items() if scale}


def _tilings(cuts: dict[Axis, int]) -> tuple[Tiling, ...]:
    return tuple(Tiling(axis.extent, size) for axis, size in cuts.items())


def _tiled(stage: Stage, cuts: dict[Axis, int], tasks: int) -> Kernel:
    tiles = tile_count(cuts)
    return Kernel(
        [Member(stage, tuple(cuts))], TaskGrid(_tilings(cuts), Axis(tiles if tiles <= 4 * tasks else tasks))
    )


def _split(stage: Stage, cuts: dict[Axis, int], cycles: float, target: CpuTarget) -> list[Kernel]:
    """A split reduction over these tiles of the reduced axes, and the kernel that combines its parts."""
    parts = part_count(cycles, tile_count(cuts), row_bytes([stage]), stage.reads)
    parts = choose(
        "partial totals", parts, (n for n in (2, 4, 8, 16, 32, 64) if n <= min(tile_count(cuts), 4 * parts))
    )
    parallel = _result_cuts(stage, parts, task_count(cycles, target), target.threads)
    grid = TaskGrid(_tilings(parallel | cuts), Axis(tile_count(parallel) * parts), parts, len(parallel))
    partial, initial_values, final = split_reduction(stage, grid, parallel)
    # Rows that are read side by side prefetch the next tile's. Otherwise memory is read in order.
    rows, streamed = math.prod(cuts.values()), _streamed(stage, target) if stage.matmul is None else []
    distances = {
        x: stage.points * rows * x.dtype.size if rows <= _STREAMED_ROWS else _PREFETCH_BYTES for x in streamed
    }
    kernel = Kernel(
        [Member(partial, (*parallel, *cuts))], grid, {}, initial_values, _tuned_prefetch(distances)
    )
    with part("totals"):
        return [kernel, *kernels_of(final, target)]


def _split_apart(stage: Stage, target: CpuTarget) -> list[Kernel]:
    """Long reductions of different shapes, as in a loss with its penalties, are each split by themselves."""
    kernels: list[Kernel] = []
    loads: dict[Expr, Expr] = {}
    for number, group in enumerate(alike_reductions(stage)):
        apart, replacements = stored_apart(stage, group)
        model = CostModel(normalise(apart), target)
        if model.cycles > _MIN_CYCLES_APART and (cuts := _reduction_cuts(model, target)):
            with part(f"reduction {number}"):
                kernels += _split(model.stage, cuts, model.cycles, target)
            loads |= replacements
    return kernels and [*kernels, *kernels_of(stage.substituted(replace=loads), target)]


def _result_cuts(stage: Stage, parts: int, tasks: int, threads: int) -> dict[Axis, int]:
    """Where the parts are too few for the threads, the result is cut too."""
    if parts >= (used := min(tasks, threads)):
        return {}
    # Best is for tasks to share out the largest operand, in long runs of memory. Else any lines will do.
    axes = [axis for axis in result_axes(stage) if axis in _largest_load(stage).axes]
    pieces = -(-used // parts)
    if not stage.matmul and points(axes) // MIN_CONTIGUOUS >= pieces:
        usual = cut_into(axes, pieces, 64)
        count = tile_count(usual) * parts
        if count <= threads or busy_share(count, threads) >= MIN_BUSY:
            return usual
    is_vector = stage.matmul or any(_largest_load(stage).access.offset.stride(x) == 1 for x in axes)
    options = [
        cut_at_most(x, used * waves // parts, _MIN_RESULT_RUN if is_vector else 1)
        for x in (axes, result_axes(stage))
        for waves in range(1, tasks // used + 1)
    ]

    def duration(cuts: dict[Axis, int]) -> float:
        share = math.prod(size / axis.extent for axis, size in cuts.items())
        repeated = tile_count({x: size for x, size in cuts.items() if x not in axes})
        return -(-tile_count(cuts) * parts // threads) * share * (1 + _REREAD_COST * (repeated - 1))

    return {axis: size for axis, size in min(options, key=duration).items() if size < axis.extent}


def _largest_load(stage: Stage) -> Expr:
    return max(stage.accesses, key=lambda x: (x.op is Form.LOAD, stage.trips(x.axes)))


def _split_k_cuts(stage: Stage, dims: ContractionDims) -> dict[Axis, int]:
    """Split-K is chosen here: when K is long, and the result is too small to share out between threads."""
    m, n, k = dims.sizes
    cuts = dict(zip(dims.k, block_sizes([axis.extent for axis in dims.k], 1024), strict=True))
    is_even = tile_count(cuts) % 2 == 0 or tile_count(cuts) > 16
    is_long = (stage.points <= 96 * 96 and k >= 4096) or k >= 1 << 17
    is_long |= is_even and k >= max(2048, 6 * m, 6 * n)
    return cuts if is_long and stage.points <= 256 * 256 and splittable_axes(stage) else {}


def _reduction_cuts(model: CostModel, target: CpuTarget) -> dict[Axis, int]:
    """The tile of the reduced axes, if a reduction that is not a matmul should be split."""
    stage = model.stage
    if not stage.reads or not (axes := splittable_axes(stage)):
        return {}
    largest = _largest_load(stage)
    strides = {axis: abs(largest.access.offset.stride(axis) or 0) * largest.dtype.size for axis in axes}
    order = sorted(axes, key=lambda axis: -strides[axis])
    extents = [axis.extent for axis in order]
    length = math.prod(extents)
    along_columns = any(axis in model.vector_axes for axis in stage.axes)
    reach = min(strides.values()) * length
    # A larger array comes from memory, best in whole rows.
    has_few_rows = 16 <= stage.points <= _FEW_ROWS and largest.access.array.bytes <= MAX_CACHED_BYTES
    if along_columns and min(strides.values()) > 256 and length > _MAX_PARTS and reach > 2 * target.l1_bytes:
        # Walking down columns would use a little of each row at a time. So take a few whole rows at once.
        wanted = choose("streamed rows", _STREAMED_ROWS, (2, 4, 6, 12, 16, 32))
    elif not along_columns and has_few_rows and length >= 8 * _MIN_ROW_RUN:
        # The kernels before and after cut a few long rows along their length too, so each part stays put.
        wanted = min(max(_MIN_ROW_RUN, length // _MAX_PARTS), _MAX_TILE_TERMS)
    elif (stage.points < _FEW_RESULTS and length >= 1024) or length > (
        4096 if along_columns else 32 * _MAX_TILE_TERMS
    ):
        wanted = min(max(64, length // _MAX_PARTS), _MAX_TILE_TERMS // (32 if along_columns else 1))
    else:
        return {}
    return dict(zip(order, block_sizes(extents, wanted, 64 if wanted > 256 else 1), strict=True))
