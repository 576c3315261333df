"""A team of threads for each row: they share its reductions, and then the points that use them."""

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
from jax_tenon.compiler.loops.expr import Array, Expr, Form, post_order, reduction_rounds
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.nest import fma_operands
from jax_tenon.compiler.targets.gpu.axes import accesses, busiest, far_to_near, in_runs, run_length, volume
from jax_tenon.compiler.targets.gpu.kernel import StageKernel, groups_for
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.values import WIDEST_ACCESS_BYTES, counter_type
from jax_tenon.compiler.targets.gpu.workgroup import Group, divide

_MIN_SHARED_LENGTH = 16
# Only a long fold is cut into a tree, which StableHLO allows, since its body may not be associative.
_MIN_SHARED_FOLD = 256
_MAX_RUN_NODES = 320


def length(reduction: Expr) -> int:
    return volume(reduction.reduction.axes)


def is_monoid(reduction: Expr) -> bool:
    return isinstance(reduction.reduction.combiner, Op)


def is_long(reduction: Expr) -> bool:
    return length(reduction) >= (_MIN_SHARED_LENGTH if is_monoid(reduction) else _MIN_SHARED_FOLD)


@dataclass(eq=False)
class Rows(StageKernel):
    rows: tuple[Axis, ...]
    team: int
    longest_run: int  # of neighbours that a thread loads at once

    def groups(self, target: GpuTarget) -> int:
        return groups_for(volume(self.rows), self.team, target)

    def busy_threads(self, target: GpuTarget) -> int:
        return min(volume(self.rows) * self.team, target.threads)

    def shared_bytes(self, target: GpuTarget) -> int:
        totals = sum(len(x.operands) // 2 for x in self.stage.reductions)
        each = max(WIDEST_ACCESS_BYTES, 8 * target.threads // target.subgroup)
        return totals * each if self.team > target.subgroup else 0

    def may_overwrite(self, written: Array, read: Array) -> bool:
        """A team with no row of its own reduces the last one again, while that row's team may be storing."""
        inside = accesses(self.stage.reductions)
        return all(x.access.array is not read for x in inside) and super().may_overwrite(written, read)

    def describe_schedule(self) -> str:
        return f"{self.team} threads for each row"

    def emit(self, group: Group, number: Value) -> None:
        stage = self.stage
        row, member, has_work = group.team(number, self.team, volume(self.rows))
        along = far_to_near((x for x in stage.axes if x not in self.rows), stage.stores[0])
        with group.at(self.rows, row):
            for members in self._waves():
                if is_monoid(members[0]):
                    self._reduce(group, member, members)
                else:
                    self._fold(group, member, members[0])
            with (
                group.when(has_work),
                group.share_out(volume(along), member, self.team) as point,
                group.at(along, point),
            ):
                group.run(stage)

    def _waves(self) -> list[list[Expr]]:
        """The reductions that the team shares, in sets that can use one loop, in running order."""
        rows = frozenset(self.rows)
        waves: dict[Expr, int] = {}
        sets: dict[tuple[int, object], list[Expr]] = {}
        for x in self.stage.nodes:
            waves[x] = max([waves[y] for y in x.inputs], default=0)
            if x.op is Form.REDUCE and x.axes <= rows and is_long(x):
                waves[x] += 1
                sets.setdefault((waves[x], x.reduction.axes if is_monoid(x) else x), []).append(x)
        return [members for _, members in sorted(sets.items(), key=lambda pair: pair[0][0])]

    def _settle(self, group: Group, reductions: list[Expr]) -> None:
        """Works out first what is inside the reductions but the same all along them."""
        inside = set(post_order(y for x in reductions for y in x.operands))
        rows = frozenset(self.rows)
        is_settled = (x for x in self.stage.nodes if x in inside and x.axes <= rows)
        group.values([x for x in is_settled if x.op is Form.PICK or (x.op is Form.REDUCE and is_monoid(x))])

    def _reduce(self, group: Group, member: Value, members: list[Expr]) -> None:
        self._settle(group, members)
        f, elements = group.function, [x.operands[1] for x in members]
        order = far_to_near(members[0].reduction.axes, busiest(elements))
        most = min(length(members[0]) // self.team, _MAX_RUN_NODES // len(self.stage.nodes), self.longest_run)
        axes, copies = in_runs(order, run_length(order, elements, most))
        totals = [Accumulator.empty(f, x.reduction.combiner, x.dtype) for x in members]
        with (
            group.share_out(volume(axes), member, self.team, totals, len(copies)) as step,
            group.at(axes, step),
        ):
            terms = [
                (x, total, fma_operands(x, element))
                for copy in copies
                for x, total, element in zip(members, totals, copy(elements), strict=True)
            ]
            group.values([y for _, _, factors in terms for y in factors])
            for x, total, factors in terms:
                op = Op.MUL_ADD if len(factors) == 2 else x.reduction.combiner
                total.set(apply(op, [*group.values(factors), total.get()], x.dtype))

        def join(earlier: list[Value], later: list[Value]) -> list[Value]:
            return [apply(x.reduction.combiner, pair, x.dtype) for x, *pair in zip(members, earlier, later)]

        joined = self._across_team(group, [total.get() for total in totals], join, commutes=True)
        results = join(group.values([x.operands[0] for x in members]), joined)
        group.evaluator.known.update(zip(members, results, strict=True))

    def _fold(self, group: Group, member: Value, reduction: Expr) -> None:
        """Each member folds a stretch of its own, so that the elements keep their order."""
        self._settle(group, [reduction])
        f, count, size = group.function, len(reduction.operands) // 2, length(reduction)
        axes, combiner, _ = reduction.detail
        initial, elements = reduction.operands[:count], reduction.operands[count:]

        def join(earlier: list[Value], later: list[Value]) -> list[Value]:
            return group.evaluator.combine(combiner, [*earlier, *later])

        begin, end = (
            divide((member + i).cast(I64) * size, self.team)[0].cast(counter_type(size)) for i in (0, 1)
        )
        blank = [f.constant(0, x.dtype) for x in elements]
        total = FoldAccumulator(join, blank, rounds=reduction_rounds(reduction), empty=True)
        trips = -(-size // self.team)
        with (
            blocked_loop([total], plan_blocks([trips])[0], begin, end, 1, trips) as step,
            group.at(axes, step),
        ):
            total.add(group.values(elements))
        joined = self._across_team(group, total.get(), join, commutes=False)
        results = join(group.values(initial), joined)
        for x in self.stage.nodes:
            if x.op is Form.PICK and x.operands[0] is reduction:
                group.evaluator.known[x] = results[x.detail]

    def _across_team(self, group: Group, values: list[Value], join: Join, commutes: bool) -> list[Value]:
        """Gives every member the join of all their values."""
        subgroup = group.target.subgroup
        values = _across_lanes(group, values, min(self.team, subgroup), join, commutes)
        if self.team <= subgroup:
            return values
        count, (own, lane) = self.team // subgroup, divide(group.thread, subgroup)
        places = [group.shared(x.dtype, (group.target.threads // subgroup,)) for x in values]
        with group.when(lane.eq(0)):
            for place, value in zip(places, values, strict=True):
                group.write(place, own, value)
        group.barrier()
        values = [group.read(place, own & -count | lane & count - 1) for place in places]
        return _across_lanes(group, values, count, join, commutes)


def _across_lanes(group: Group, values: list[Value], count: int, join: Join, commutes: bool) -> list[Value]:
    for distance in (1 << i for i in range(count.bit_length() - 1)):
        others = [group.shuffle(x, group.lane ^ distance) for x in values]
        if commutes:
            values = join(values, others)
        else:
            is_earlier, pairs = (group.lane & distance).eq(0), list(zip(values, others, strict=True))
            values = join(
                [is_earlier.select(x, y) for x, y in pairs], [is_earlier.select(y, x) for x, y in pairs]
            )
    return values
