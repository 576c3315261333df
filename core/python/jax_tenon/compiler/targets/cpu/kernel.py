"""A kernel: one or more stages that run tile by tile, with the tiles shared out as tasks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_tenon.choices.options import choosing, part
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops.block import Item
from jax_tenon.compiler.loops.expr import Access, Array, Expr, Form
from jax_tenon.compiler.loops.index import ZERO, Axis, Index
from jax_tenon.compiler.loops.nest import emit_nest, verify_accumulation
from jax_tenon.compiler.loops.normalise import normalise
from jax_tenon.compiler.loops.schedule import Schedule
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.cpu.context import Context
from jax_tenon.compiler.targets.cpu.matmul.blocked import emit_matmul
from jax_tenon.compiler.targets.cpu.matmul.contraction import find_contraction
from jax_tenon.compiler.targets.cpu.matmul.skinny import emit_skinny_matmul, find_skinny
from jax_tenon.compiler.targets.cpu.sort import emit_sort
from jax_tenon.compiler.targets.cpu.tile_accumulator import TileAccumulator


class Tiling(NamedTuple):
    extent: int
    size: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return -(-self.extent // self.size)


class Member(NamedTuple):
    stage: Stage
    axes: tuple[Axis, ...]  # the one that each tiling cuts


@dataclass(eq=False)
class Kernel(Item):
    members: list[Member]
    tilings: list[Tiling]
    task: Axis
    # Arrays that only this kernel uses, with the axis that each tiling cuts. One tile of each is kept.
    transient: dict[Array, tuple[int, ...]] = field(default_factory=dict)
    # Arrays with a row of partial totals for each task, and what those start as.
    partials: dict[Array, Expr] = field(default_factory=dict)
    lookahead: dict[Array, int] = field(default_factory=dict)  # bytes to prefetch ahead of each load
    schedule: Schedule | None = None  # of a lone stage that is not tiled

    def __post_init__(self) -> None:
        stages = self.stages
        written = dict.fromkeys(array for stage in stages for array in stage.writes)
        self.writes = [array for array in written if array not in self.transient]
        self.reads = list(
            dict.fromkeys(array for stage in stages for array in stage.reads if array not in written)
        )
        self.updates = stages[0].updates
        self.fused = list(dict.fromkeys(origin for stage in stages for origin in stage.fused))
        self.origin = next((stage for stage in stages if stage.matmul), stages[-1]).origin

    @property
    def stages(self) -> list[Stage]:
        return [member.stage for member in self.members]

    def describe_schedule(self) -> str:
        stages, tasks = len(self.members), self.task.extent
        parts = [f"{stages} loop nests"] if stages > 1 else []
        parts += ["blocked product"] * any(member.stage.matmul for member in self.members)
        parts += [f"tiles of {size} out of {extent}" for extent, size in self.tilings if size < extent]
        parts += ["partial totals"] * bool(self.partials)
        return ", ".join([*parts, f"{tasks} tasks" if tasks > 1 else "one task"])

    def may_overwrite(self, written: Array, read: Array) -> bool:
        if len(self.members) > 1 or self.partials:
            return False
        return self.members[0].stage.may_overwrite(written, read)

    @property
    def arrays(self) -> list[Array]:
        return [*self.reads, *self.writes]

    @property
    def may_repeat(self) -> bool:
        """Whether running a point twice does no harm. Known only once arrays have buffers."""
        sources = {array.buffer.final for array in self.reads}
        if any(array.buffer.final in sources for array in self.writes):
            return False
        stages = self.stages
        loaded = ((stage, x.access.array) for stage in stages for x in stage.accesses if x.op is Form.LOAD)
        # A sort uses its result as working memory, so two threads must never share a row.
        if any(stage.ordered or stage.sort for stage in stages):
            return False
        return not any(array in stage.writes for stage, array in loaded)

    def emit(self, context: Context, task: Value) -> None:
        with choosing(self.chooser):
            self._emit(context, task)

    def _emit(self, context: Context, task: Value) -> None:
        evaluator, stage, may_repeat = context.evaluator, self.members[0].stage, self.may_repeat
        evaluator.lookahead = self.lookahead
        if self.schedule is not None:
            emit_nest(evaluator, stage, self.schedule, may_repeat)
            return
        with evaluator.scope(self.task, task):
            accumulators = list(self._partial_accumulators(context))
            for counters in self._tiles(context, task):
                with ExitStack() as stack:
                    for accumulator in accumulators:
                        stack.enter_context(accumulator.step())
                    for starts, sizes in self._variants(context, counters, may_repeat):
                        with context.frame():
                            self._emit_tile(context, starts, sizes, may_repeat)
            for accumulator in accumulators:
                accumulator.finish()

    @property
    def _tiles_per_task(self) -> int:
        return -(-math.prod(tiling.count for tiling in self.tilings) // self.task.extent)

    def _partial_accumulators(self, context: Context) -> Iterator[TileAccumulator]:
        """This task's row of each array of partial totals, which each of its tiles adds to."""
        for stage, cut in self.members:
            sizes = {axis: tiling.size for axis, tiling in zip(cut, self.tilings, strict=True)}
            for store in stage.stores:
                if (array := store.access.array) in self.partials:
                    axes, op, _ = store.operands[0].detail
                    size, terms = (
                        array.size // self.task.extent,
                        math.prod(sizes.get(x, x.extent) for x in axes),
                    )
                    row = TileAccumulator(
                        context, op, array, self.task.index * size, size, self._tiles_per_task, terms
                    )
                    row.fill(self.partials[array])
                    yield row

    def _tiles(self, context: Context, task: Value) -> Iterator[list[Axis]]:
        """Yields, inside a loop over this task's tiles, the tile's number along each tiling."""
        counters = [Axis(tiling.count) for tiling in self.tilings]
        tiles, tasks = math.prod(counter.extent for counter in counters), self.task.extent

        def bind(number: Value) -> None:
            for counter in reversed(counters):
                is_first = counter is counters[0]
                context.evaluator.bound[counter] = number if is_first else number % counter.extent
                number = number if is_first else number / counter.extent

        if tiles == tasks:
            bind(task)
            yield counters
        else:
            begin, end = task * tiles / tasks, (task + 1) * tiles / tasks
            with context.function.loop(begin, end, max_trips=self._tiles_per_task) as tile:
                bind(tile)
                context.tile_counters = counters
                written = {array.buffer.final for array in self.writes}
                context.inputs = {array for array in self.reads if array.buffer.final not in written}
                yield counters

    def _variants(
        self, context: Context, counters: Sequence[Axis], may_repeat: bool
    ) -> Iterator[tuple[list[Index], list[int]]]:
        """A last tile that is short moves back to fit if it may, and otherwise gets code of its own."""
        if not counters:
            yield [], []
            return
        counter, (extent, size) = counters[0], self.tilings[-len(counters)]
        start, rest = (counter.index * size).clamp(extent - size), extent % size
        if may_repeat or not rest:
            yield from (
                ([start, *a], [size, *b]) for a, b in self._variants(context, counters[1:], may_repeat)
            )
            return
        is_last = context.evaluator.bound[counter].eq(counter.extent - 1)
        for condition, first, length in ((~is_last, start, size), (is_last, ZERO + extent - rest, rest)):
            with context.function.when(condition):
                yield from (
                    ([first, *a], [length, *b]) for a, b in self._variants(context, counters[1:], False)
                )

    def _emit_tile(self, context: Context, starts: list[Index], sizes: list[int], may_repeat: bool) -> None:
        tiles: dict[Array, Array] = {}
        for array, cut in self.transient.items():
            shape = tuple(sizes[cut.index(d)] if d in cut else n for d, n in enumerate(array.shape))
            tiles[array] = array.like(shape)

        def relocate(access: Access) -> Access:
            if access.array not in tiles:
                return access
            cut = self.transient[access.array]
            return Access(
                tiles[access.array],
                tuple(i - starts[cut.index(d)] if d in cut else i for d, i in enumerate(access.indices)),
            )

        overlaps = may_repeat and any(tiling.extent % tiling.size for tiling in self.tilings)
        last_user = {
            array: member for member in self.members for array in (*member.stage.writes, *member.stage.reads)
        }
        for number, member in enumerate(self.members):
            stage, axes = member
            for array in stage.writes:
                if array in tiles:
                    context.local(tiles[array])
            changed = [
                (old, Axis(size, old.nesting), start)
                for old, size, start in zip(axes, sizes, starts, strict=True)
                if size < old.extent
            ]
            indices = {old: start + new.index for old, new, start in changed}
            tile = stage.substituted(
                indices, {old: (new,) for old, new, _ in changed}, relocate=relocate if tiles else None
            )
            tile.repeats *= math.prod(tiling.count for tiling in self.tilings)
            name = f"stage {number}" * (len(self.members) > 1)
            with context.function.section(), context.evaluator.scope(), part(name):
                _emit_stage(context, tile, overlaps, may_repeat)
            for array in tiles:
                if last_user[array] is member:
                    context.release(tiles[array])


def _emit_stage(context: Context, stage: Stage, overlaps: bool, may_repeat: bool) -> None:
    stage = normalise(stage) if stage.matmul else stage
    verify_accumulation(context.evaluator, stage)
    if stage.sort:
        emit_sort(context, stage)
    elif (thin := find_skinny(stage, context.target)) is not None:
        emit_skinny_matmul(context, stage, thin, may_repeat)
    elif (roles := find_contraction(stage)) is not None:
        emit_matmul(context, stage, roles, overlaps, may_repeat)
    else:
        context.nest(stage, may_repeat)
