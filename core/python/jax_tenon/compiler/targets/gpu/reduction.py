"""The row reduction: several threads reduce each row, and then compute the points that use the result."""

from __future__ import annotations

from dataclasses import dataclass

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import I64
from jax_tenon.compiler.llvm.arithmetic import apply
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops.accumulators import (
    Accumulator,
    FoldAccumulator,
    Join,
    blocked_loop,
    plan_blocks,
)
from jax_tenon.compiler.loops.contraction import points
from jax_tenon.compiler.loops.expr import Array, Combiner, Expr, Form, post_order, reduction_rounds
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.nest import fma_operands
from jax_tenon.compiler.targets.gpu.axes import (
    accesses,
    coalesced_order,
    dominant_access,
    vectorise,
    widest_vector,
)
from jax_tenon.compiler.targets.gpu.kernel import StageKernel, workgroups_for
from jax_tenon.compiler.targets.gpu.schedule import KernelSchedule
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.values import MAX_ACCESS_BYTES, counter_type
from jax_tenon.compiler.targets.gpu.workgroup import Workgroup, divide

_MIN_PARALLEL_LENGTH = 16
# Only a long fold is cut into a tree, which StableHLO allows, since its body may not be associative.
_MIN_PARALLEL_FOLD = 256
_MAX_VECTORISED_NODES = 320


def length(reduction: Expr) -> int:
    return points(reduction.reduction.axes)


def is_monoid(reduction: Expr) -> bool:
    return isinstance(reduction.reduction.combiner, Op)


def monoid_op(reduction: Expr) -> Op:
    op = reduction.reduction.combiner
    assert isinstance(op, Op)
    return op


def is_long(reduction: Expr) -> bool:
    return length(reduction) >= (_MIN_PARALLEL_LENGTH if is_monoid(reduction) else _MIN_PARALLEL_FOLD)


@dataclass(frozen=True)
class RowReductionSchedule(KernelSchedule):
    row_axes: tuple[Axis, ...]
    threads_per_row: int
    max_vector_width: int  # of a thread's loads


@dataclass(eq=False)
class RowReduction(StageKernel):
    schedule: RowReductionSchedule

    def workgroups(self, target: GpuTarget) -> int:
        return workgroups_for(points(self.schedule.row_axes), self.schedule.threads_per_row, target)

    def active_threads(self, target: GpuTarget) -> int:
        return min(points(self.schedule.row_axes) * self.schedule.threads_per_row, target.threads)

    def shared_bytes(self, target: GpuTarget) -> int:
        accumulators = sum(len(x.operands) // 2 for x in self.stage.reductions)
        each = max(MAX_ACCESS_BYTES, 8 * target.threads // target.subgroup)
        return accumulators * each if self.schedule.threads_per_row > target.subgroup else 0

    def may_overwrite(self, written: Array, read: Array) -> bool:
        """Threads past the last row reduce it again, while its own threads may be storing."""
        inside = accesses(self.stage.reductions)
        return all(x.access.array is not read for x in inside) and super().may_overwrite(written, read)

    def describe_schedule(self) -> str:
        return f"{self.schedule.threads_per_row} threads for each row"

    def emit(self, workgroup: Workgroup, number: Value) -> None:
        stage = self.stage
        row, rank, is_active = workgroup.assign_rows(
            number, self.schedule.threads_per_row, points(self.schedule.row_axes)
        )
        along = coalesced_order((x for x in stage.axes if x not in self.schedule.row_axes), stage.stores[0])
        with workgroup.at(self.schedule.row_axes, row):
            for reductions in self._fused_reductions():
                if is_monoid(reductions[0]):
                    self._reduce(workgroup, rank, reductions)
                else:
                    self._fold(workgroup, rank, reductions[0])
            with (
                workgroup.when(is_active),
                workgroup.strided_loop(points(along), rank, self.schedule.threads_per_row) as point,
                workgroup.at(along, point),
            ):
                workgroup.run(stage)

    def _fused_reductions(self) -> list[list[Expr]]:
        """The reductions that a row's threads share, in sets that fuse into one loop, in dependency order."""
        rows = frozenset(self.schedule.row_axes)
        levels: dict[Expr, int] = {}
        sets: dict[tuple[int, object], list[Expr]] = {}
        for x in self.stage.nodes:
            levels[x] = max([levels[y] for y in x.inputs], default=0)
            if x.op is Form.REDUCE and x.axes <= rows and is_long(x):
                levels[x] += 1
                sets.setdefault((levels[x], x.reduction.axes if is_monoid(x) else x), []).append(x)
        return [reductions for _, reductions in sorted(sets.items(), key=lambda pair: pair[0][0])]

    def _hoist_invariants(self, workgroup: Workgroup, reductions: list[Expr]) -> None:
        """Computes the inner reductions that are invariant in these, before their loop."""
        inside = set(post_order(y for x in reductions for y in x.operands))
        rows = frozenset(self.schedule.row_axes)
        invariant = (x for x in self.stage.nodes if x in inside and x.axes <= rows)
        workgroup.values(
            [x for x in invariant if x.op is Form.PICK or (x.op is Form.REDUCE and is_monoid(x))]
        )

    def _reduce(self, workgroup: Workgroup, rank: Value, reductions: list[Expr]) -> None:
        self._hoist_invariants(workgroup, reductions)
        f, elements = workgroup.function, [x.operands[1] for x in reductions]
        order = coalesced_order(reductions[0].reduction.axes, dominant_access(elements))
        limit = min(
            length(reductions[0]) // self.schedule.threads_per_row,
            _MAX_VECTORISED_NODES // len(self.stage.nodes),
            self.schedule.max_vector_width,
        )
        axes, copies = vectorise(order, widest_vector(order, elements, limit))
        accumulators = [Accumulator.empty(f, monoid_op(x), x.dtype) for x in reductions]
        with (
            workgroup.strided_loop(
                points(axes), rank, self.schedule.threads_per_row, accumulators, len(copies)
            ) as step,
            workgroup.at(axes, step),
        ):
            terms = [
                (x, accumulator, fma_operands(x, element))
                for copy in copies
                for x, accumulator, element in zip(reductions, accumulators, copy(elements), strict=True)
            ]
            workgroup.values([y for _, _, factors in terms for y in factors])
            for x, accumulator, factors in terms:
                op = Op.MUL_ADD if len(factors) == 2 else monoid_op(x)
                accumulator.set(apply(op, [*workgroup.values(factors), accumulator.get()], x.dtype))

        def join(earlier: list[Value], later: list[Value]) -> list[Value]:
            return [apply(monoid_op(x), pair, x.dtype) for x, *pair in zip(reductions, earlier, later)]

        joined = self._all_reduce(
            workgroup, [accumulator.get() for accumulator in accumulators], join, commutes=True
        )
        results = join(workgroup.values([x.operands[0] for x in reductions]), joined)
        workgroup.evaluator.known.update(zip(reductions, results, strict=True))

    def _fold(self, workgroup: Workgroup, rank: Value, reduction: Expr) -> None:
        """Each thread folds a contiguous chunk, since the combiner may not commute."""
        self._hoist_invariants(workgroup, [reduction])
        f, count, size = workgroup.function, len(reduction.operands) // 2, length(reduction)
        axes, combiner, _ = reduction.reduction
        assert isinstance(combiner, Combiner)
        initial, elements = reduction.operands[:count], reduction.operands[count:]

        def join(earlier: list[Value], later: list[Value]) -> list[Value]:
            return workgroup.evaluator.combine(combiner, [*earlier, *later])

        begin, end = (
            divide((rank + i).cast(I64) * size, self.schedule.threads_per_row)[0].cast(counter_type(size))
            for i in (0, 1)
        )
        blank = [f.constant(0, x.dtype) for x in elements]
        accumulator = FoldAccumulator(join, blank, rounds=reduction_rounds(reduction), empty=True)
        trips = -(-size // self.schedule.threads_per_row)
        with (
            blocked_loop([accumulator], plan_blocks([trips])[0], begin, end, 1, trips) as step,
            workgroup.at(axes, step),
        ):
            accumulator.add(workgroup.values(elements))
        joined = self._all_reduce(workgroup, accumulator.get(), join, commutes=False)
        results = join(workgroup.values(initial), joined)
        for x in self.stage.nodes:
            if x.op is Form.PICK and x.operands[0] is reduction:
                workgroup.evaluator.known[x] = results[x.picked]

    def _all_reduce(
        self, workgroup: Workgroup, values: list[Value], join: Join, commutes: bool
    ) -> list[Value]:
        """All-reduces among a row's threads: shuffles in each subgroup, then shared memory between them."""
        subgroup = workgroup.target.subgroup
        values = _across_lanes(
            workgroup, values, min(self.schedule.threads_per_row, subgroup), join, commutes
        )
        if self.schedule.threads_per_row <= subgroup:
            return values
        count, (own, lane) = self.schedule.threads_per_row // subgroup, divide(workgroup.thread, subgroup)
        places = [workgroup.shared_array(x.dtype, (workgroup.target.threads // subgroup,)) for x in values]
        with workgroup.when(lane.eq(0)):
            for place, value in zip(places, values, strict=True):
                workgroup.write(place, own, value)
        workgroup.barrier()
        values = [workgroup.read(place, own & -count | lane & count - 1) for place in places]
        return _across_lanes(workgroup, values, count, join, commutes)


def _across_lanes(
    workgroup: Workgroup, values: list[Value], count: int, join: Join, commutes: bool
) -> list[Value]:
    """A butterfly reduction in each run of `count` lanes."""
    for distance in (1 << i for i in range(count.bit_length() - 1)):
        others = [workgroup.shuffle(x, workgroup.lane ^ distance) for x in values]
        if commutes:
            values = join(values, others)
        else:
            is_earlier, pairs = (workgroup.lane & distance).eq(0), list(zip(values, others, strict=True))
            values = join(
                [is_earlier.select(x, y) for x, y in pairs], [is_earlier.select(y, x) for x, y in pairs]
            )
    return values
