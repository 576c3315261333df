"""Writes one task of a kernel as LLVM IR, from its schedule."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack

from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.expr import Access
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.nest import emit_nest, verify_accumulation
from jax_tenon.compiler.loops.schedule import Schedule
from jax_tenon.compiler.targets.cpu.blocking import Span, whole
from jax_tenon.compiler.targets.cpu.cold_reads import prefetch_cold_reads
from jax_tenon.compiler.targets.cpu.context import Context, nest_of
from jax_tenon.compiler.targets.cpu.kernel import Kernel, Routine
from jax_tenon.compiler.targets.cpu.matmul.schedule import QuantisedSchedule
from jax_tenon.compiler.targets.cpu.planning import KernelSchedule, TileSchedule
from jax_tenon.compiler.targets.cpu.scatter.schedule import ListSchedule, SegmentSchedule
from jax_tenon.compiler.targets.cpu.split_reduction import result_axes
from jax_tenon.compiler.targets.cpu.tile_accumulator import TileAccumulator


def emit_kernel(context: Context, kernel: Kernel, schedule: KernelSchedule, task: Value) -> None:
    context.hotness = kernel.hotness
    with context.evaluator.scope(schedule.grid.task, task):
        accumulators = list(_partial_accumulators(context, kernel))
        for _ in _tile_loop(context, kernel, schedule, task):
            with ExitStack() as steps:
                for accumulator in accumulators:
                    steps.enter_context(accumulator.step())
                for tile in schedule.tiles:
                    _emit_tile(context, kernel, schedule, tile)
        for accumulator in accumulators:
            accumulator.finish()


def _partial_accumulators(context: Context, kernel: Kernel) -> Iterator[TileAccumulator]:
    """This task's tile of each array of partial results, which each of its steps adds to."""
    tilings, task, parts, parallel = kernel.grid
    steps = -(-kernel.grid.tiles // task.extent)
    for stage, cut in kernel.members:
        sizes = {axis: tiling.size for axis, tiling in zip(cut, tilings, strict=True)}
        number, own = task.index // parts, {}
        for axis, tiling in reversed(list(zip(cut, tilings[:parallel]))):
            own[axis], number = (
                Span(axis, number % tiling.tiles * tiling.size, tiling.size),
                number // tiling.tiles,
            )
        for store in stage.stores:
            if (array := store.access.array) in kernel.partials and stage.ordered:  # a scatter's private copy
                element = Axis(array.shape[1])
                fill = e.store(Access(array, (task.index, element.index)), kernel.partials[array])
                context.nest(nest_of([element], [fill]), may_repeat=True)
            elif array in kernel.partials:
                box = [
                    Span(task, task.index % parts, 1),
                    *(own.get(x.axis, x) for x in whole(result_axes(stage))),
                ]
                reduction = store.operands[0].reduction
                terms = math.prod(sizes.get(x, x.extent) for x in reduction.axes)
                accumulator = TileAccumulator(context, reduction.monoid, array, steps, terms, box)
                accumulator.fill(kernel.partials[array])
                yield accumulator


def _tile_loop(context: Context, kernel: Kernel, schedule: KernelSchedule, task: Value) -> Iterator[None]:
    """Yields inside a loop over this task's tiles, with the counters bound."""
    counters, tiles, tasks = schedule.counters, schedule.grid.tiles, schedule.grid.task.extent

    def bind(number: Value) -> Iterator[None]:
        for counter in reversed(counters[1:]):
            context.evaluator.bound[counter], number = number % counter.extent, number / counter.extent
        context.evaluator.bound.update(dict.fromkeys(counters[:1], number))
        yield

    if tiles == tasks or not counters:
        yield from bind(task)
        return
    begin, end = task * tiles / tasks, (task + 1) * tiles / tasks
    with context.function.loop(begin, end, max_trips=-(-tiles // tasks)) as tile:
        written = {array.buffer.final for array in kernel.writes}
        context.tile_counters = counters
        context.inputs = {array for array in kernel.reads if array.buffer.final not in written}
        yield from bind(tile)


def _emit_tile(context: Context, kernel: Kernel, schedule: KernelSchedule, tile: TileSchedule) -> None:
    f, evaluator, may_repeat = context.function, context.evaluator, schedule.may_repeat
    task = schedule.grid.task
    last_user = {x: stage for stage in kernel.stages for x in (*stage.writes, *stage.reads)}
    with context.frame(), ExitStack() as conditions:
        for counter, interval in zip(schedule.counters, tile.intervals, strict=True):
            if interval.is_last is not None:
                is_last = evaluator.bound[counter].eq(counter.extent - 1)
                conditions.enter_context(f.when(is_last if interval.is_last else ~is_last))
        for member, (stage, how) in zip(kernel.stages, tile.stages, strict=True):
            for array in filter(tile.transient.__contains__, member.writes):
                context.local(tile.transient[array])
            verify_accumulation(evaluator, stage)
            context.hotness = stage.hotness
            with f.section(), evaluator.scope():
                if how is None and stage.dft:
                    from jax_tenon.compiler.targets.cpu.dft import emit_dft

                    emit_dft(context, stage)
                elif how is None:
                    from jax_tenon.compiler.targets.cpu.sort import emit_sort

                    emit_sort(context, stage)
                elif isinstance(how, Routine):
                    how.emit(context, evaluator.bound[task])
                elif isinstance(how, Schedule):
                    prefetch_cold_reads(context, stage)
                    emit_nest(evaluator, stage, how, may_repeat)
                elif isinstance(how, SegmentSchedule):
                    from jax_tenon.compiler.targets.cpu.scatter.segments import emit_segments

                    emit_segments(evaluator, stage, how, evaluator.bound[task], task.extent)
                elif isinstance(how, ListSchedule):
                    from jax_tenon.compiler.targets.cpu.scatter.listed import emit_listed

                    emit_listed(evaluator, how, evaluator.bound[task], task.extent)
                elif isinstance(how, QuantisedSchedule):
                    from jax_tenon.compiler.targets.cpu.matmul.quantised import emit_quantised

                    emit_quantised(context, stage, how, may_repeat)
                elif how.rhs == "streamed":
                    from jax_tenon.compiler.targets.cpu.matmul.skinny import emit_skinny

                    emit_skinny(context, stage, how, may_repeat)
                elif how.sides:
                    from jax_tenon.compiler.targets.cpu.matmul.routine_calls import emit_routine_call

                    emit_routine_call(context, stage, how, schedule.overlaps)
                else:
                    from jax_tenon.compiler.targets.cpu.matmul.blocked import emit_blocked

                    emit_blocked(context, stage, how, schedule.overlaps, may_repeat)
            for array, kept in tile.transient.items():
                if last_user[array] is member:
                    context.release(kept)
    context.hotness = kernel.hotness
