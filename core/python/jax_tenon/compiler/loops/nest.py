"""Emits a stage as loops, following its schedule."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from jax_tenon.compiler.graph.ops import Op, identity
from jax_tenon.compiler.graph.types import I32
from jax_tenon.compiler.llvm import shuffles
from jax_tenon.compiler.llvm.arithmetic import apply
from jax_tenon.compiler.llvm.runs import LongRunError
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.accumulators import Accumulator, Accumulators, FoldAccumulator, plan_blocks
from jax_tenon.compiler.loops.expr import Expr, Form, post_order, reduction_rounds
from jax_tenon.compiler.loops.index import ZERO, Axis, Index, lane_axis, lane_in
from jax_tenon.compiler.loops.schedule import Schedule, Split
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.substitution import Substitution
from jax_tenon.compiler.loops.values import Evaluator
from jax_tenon.support.structs import NamedTuple

# Gets the expressions of the innermost iteration: all those given, once for each unrolled copy.
Body: TypeAlias = Callable[[list[Expr]], None]

_IDEMPOTENT = frozenset({Op.MAX, Op.MIN, Op.AND, Op.OR})


def emit_nest(evaluator: Evaluator, stage: Stage, schedule: Schedule, may_repeat: bool) -> None:
    """`may_repeat` says that running a point twice does no harm."""
    verify_accumulation(evaluator, stage)
    with evaluator.function.section(), evaluator.scope():
        evaluator.changing, evaluator.lookahead = stage.writes, dict(schedule.prefetch_bytes)
        evaluator.expects_runs, evaluator.behind_math = stage.expects_runs, schedule.prefetches_behind_math
        _Nest(evaluator, schedule).run(stage, may_repeat)
        evaluator.lookahead, evaluator.expects_runs = {}, False


def emit_values(evaluator: Evaluator, roots: list[Expr], schedule: Schedule) -> list[Value]:
    """The values at the point that the open loops are at, with a loop for each reduction inside them."""
    _Nest(evaluator, schedule).reduce_ready(roots)
    return evaluator.values(roots)


def verify_accumulation(evaluator: Evaluator, stage: Stage) -> None:
    """A reduction may start from what it then overwrites only where something counts how often it does."""
    for x in stage.reductions:
        start = x.operands[0]
        in_place = start.op is Form.LOAD and start.access.array in stage.writes
        if in_place and start.access.array not in evaluator.accumulating and reduction_rounds(x):
            raise LongRunError(f"nothing bounds the terms that {start.access.array} takes")


class _Loop(NamedTuple):
    axis: Axis
    split: Split
    accumulators: Accumulators = ()
    blocks: Sequence[int] = ()  # from `plan_blocks`


def _reduction_loops(
    axes: Sequence[Axis], splits: Sequence[Split], accumulators: Accumulators, ways: int = 1
) -> list[_Loop]:
    """The unrolled copies of the body take turns among `ways` accumulators."""
    trips = [-(-axis.extent // (s.lanes * s.unroll)) for axis, s in zip(axes, splits, strict=True)]
    plan = plan_blocks(trips, math.prod(s.unroll for s in splits) // ways)
    return [_Loop(x, s, accumulators, blocks) for x, s, blocks in zip(axes, splits, plan, strict=True)]


class _Nest:
    def __init__(self, evaluator: Evaluator, schedule: Schedule) -> None:
        self._evaluator = evaluator
        self._schedule = schedule
        self._guard: Expr | None = None
        self._masks: dict[Axis, Value] = {}  # the lanes that are new, for each open loop with a masked tail

    def run(self, stage: Stage, may_repeat: bool) -> None:
        self._guard = stage.predicate
        outer = [
            axis
            for axis in self._schedule.order
            if axis in stage.axes and not (stage.scan and axis is stage.scan[0])
        ]
        loops = [_Loop(axis, self._schedule.split(axis)) for axis in outer]
        body = partial(self._scan, *stage.scan) if stage.scan else self._store
        self._iterate(loops, list(stage.stores), body, may_repeat)

    def _iterate(self, loops: list[_Loop], roots: list[Expr], body: Body, repeat: bool = False) -> None:
        evaluator, guard = self._evaluator, self._guard
        if guard is not None and guard.axes <= evaluator.bound.keys():
            self._guard = None
            self.reduce_ready([guard])
            with evaluator.function.when(evaluator.values([guard])[0], likely=True), evaluator.scope():
                self._iterate(loops, roots, body, repeat)
            self._guard = guard
            return
        self._guard = None
        self.reduce_ready(roots)
        self._guard = guard
        if not loops:
            body(roots)
            return
        axis, split, accumulators, blocks = loops[0]
        is_masked = split.masked and not repeat
        for counter, copies in _pieces(axis, split, repeat or is_masked):
            with evaluator.loop(counter, accumulators, blocks):
                if is_masked:
                    self._masks[axis] = self._new_lanes(counter, split.lanes, axis.extent)
                evaluator.prefetch(self._schedule.prefetches.get(counter, ()))
                copied = (
                    roots if counter is axis else [x for i in copies for x in Substitution({axis: i})(roots)]
                )
                self._iterate(loops[1:], copied, body, repeat)
        self._masks.pop(axis, None)

    def _new_lanes(self, counter: Axis, lanes: int, extent: int) -> Value:
        """Those of a shifted vector that the step before it has not covered."""
        overlap = self._evaluator.index(counter.index * lanes - (extent - lanes)).cast(I32)
        return overlap <= overlap.function.vector(range(lanes), I32)

    def _store(self, stores: list[Expr]) -> None:
        evaluator = self._evaluator
        values = evaluator.values([x.operands[0] for x in stores])
        for mask in self._masks.values():
            kept = evaluator.values([Expr(Form.LOAD, x.dtype, (), x.access) for x in stores])
            values = list(map(mask.select, values, kept))
        evaluator.store(stores, values)

    def _scan(self, axis: Axis, op: Op, stores: list[Expr]) -> None:
        evaluator = self._evaluator
        dtype, split = stores[0].dtype, self._schedule.split(axis)
        neutral = identity(op, dtype)
        sums = [Accumulator.empty(evaluator.function, op, dtype, _lanes(x)) for x in stores]

        def body(copies: list[Expr]) -> None:
            values = []
            for i, value in enumerate(evaluator.values([x.operands[0] for x in copies])):
                total, local = sums[i % len(sums)], value.splat(_lanes(copies[i]))
                if split.lanes > 1:
                    local = shuffles.scan_lanes(op, local, neutral)
                values.append(total.prefix(local))
                total.add(local.lane(local.lanes - 1) if split.lanes > 1 else local)
            evaluator.store(copies, values)

        self._iterate(_reduction_loops([axis], [split], sums), stores, body)

    def reduce_ready(self, roots: list[Expr]) -> None:
        """Computes each reduction whose axes are all bound, with like ones sharing their loops."""
        if not any(x.reduces for x in roots):
            return
        evaluator = self._evaluator
        waves: dict[Expr, int] = {}
        groups: dict[tuple[int, tuple[Axis, ...], bool, bool], list[Expr]] = {}
        picks: dict[Expr, list[Expr]] = {}
        for x in post_order(roots, _Settled(evaluator)):
            waves[x] = max([waves.get(y, 0) for y in x.inputs])
            if x.op is Form.PICK:
                picks.setdefault(x.operands[0], []).append(x)
            elif x.op is Form.REDUCE and all(axis.is_lane or axis in evaluator.bound for axis in x.axes):
                waves[x] += 1
                key = (
                    waves[x],
                    x.reduction.axes,
                    isinstance(x.reduction.combiner, Op),
                    lane_in(x.axes) is not None,
                )
                groups.setdefault(key, []).append(x)
        for (_, axes, is_monoid, has_lane), members in sorted(groups.items(), key=lambda group: group[0][0]):
            if is_monoid:
                self._reduce_monoids(axes, members, has_lane)
                continue
            for member in members:
                sums = self._fold(member)
                evaluator.known.update((pick, sums[pick.picked]) for pick in picks[member])

    def _splits(self, axes: Sequence[Axis], vectors: bool) -> tuple[list[Split], bool]:
        """The splits of a reduction's axes, and whether they leave a loop."""
        splits = list(map(self._schedule.split, axes))
        if not vectors:
            splits = [split._replace(lanes=1, masked=False) for split in splits]
        return splits, any(
            s.masked or axis.extent >= 2 * s.lanes * s.unroll for axis, s in zip(axes, splits, strict=True)
        )

    def _reduce_monoids(self, axes: tuple[Axis, ...], members: list[Expr], has_lane: bool) -> None:
        evaluator = self._evaluator
        order = sorted(axes, key=self._schedule.order.index)
        splits, loops = self._splits(order, not has_lane)
        width = max([split.lanes for split in splits], default=1)
        ways = splits[-1].unroll if loops and splits[-1].multiple_accumulators else 1
        from_neutral = loops or width > 1

        def start(x: Expr) -> Value:
            if not from_neutral:
                return evaluator.values(x.operands[:1])[0]
            lanes = _lanes(x) if has_lane else width
            return evaluator.function.constant(identity(x.reduction.monoid, x.dtype), x.dtype, lanes)

        sums = [
            [Accumulator(x.reduction.monoid, start(x), carried=loops) for x in members] for _ in range(ways)
        ]
        # Rides along with the elements to tell how many lanes an iteration fills, which they may not show.
        vector = next((axis.index for axis, split in zip(order, splits) if split.lanes > 1), ZERO)
        roots = [e.position(vector), *(x.operands[1] for x in members)]

        def body(copies: list[Expr]) -> None:
            rows = [copies[i : i + len(roots)] for i in range(0, len(copies), len(roots))]
            pairs = (pair for row in rows for pair in zip(members, row[1:], strict=True))
            evaluator.values([y for x, element in pairs for y in fma_operands(x, element)])
            mask = next((self._masks[axis] for axis in order if axis in self._masks), None)
            for number, (marker, *elements) in enumerate(rows):
                for x, element, total in zip(members, elements, sums[number % ways], strict=True):
                    before = total.get()
                    after = self._accumulated(x, element, before, _lanes(marker) if width > 1 else None)
                    total.set(after if mask is None else mask.select(after, before))

        carried = [total for way in sums for total in way if loops]
        may_repeat = loops and all(x.reduction.monoid in _IDEMPOTENT for x in members)
        self._iterate(_reduction_loops(order, splits, carried, ways), roots, body, may_repeat)
        for x, *parts in zip(members, *sums, strict=True):
            op, result = x.reduction.monoid, parts[0].get()
            for part in parts[1:]:
                result = apply(op, [result, part.get()], x.dtype)
            if width > 1:
                result = shuffles.reduce_lanes(op, result, identity(op, x.dtype))
            if from_neutral:
                result = apply(op, [evaluator.values(x.operands[:1])[0], result], x.dtype)
            evaluator.known[x] = result

    def _accumulated(self, reduction: Expr, element: Expr, before: Value, filled_lanes: int | None) -> Value:
        op, dtype = reduction.reduction.monoid, reduction.dtype
        factors = fma_operands(reduction, element)
        if element.op is Form.DOT:
            assert self._schedule.dot is not None
            words = (x.splat(filled_lanes or before.lanes) for x in self._evaluator.values(factors))
            lhs, rhs = (shuffles.widen(x, before.lanes, 0) for x in words)
            return self._schedule.dot(lhs, rhs, before)
        if len(factors) == 2 and filled_lanes in (None, before.lanes):
            return apply(Op.MUL_ADD, [*self._evaluator.values(factors), before], dtype)
        (value,) = self._evaluator.values([element])
        if filled_lanes is not None:
            value = shuffles.widen(value.splat(filled_lanes), before.lanes, identity(op, dtype))
        return apply(op, [before, value], dtype)

    def _fold(self, reduction: Expr) -> list[Value]:
        evaluator, count = self._evaluator, len(reduction.operands) // 2
        axes, combiner, _ = reduction.reduction
        assert not isinstance(combiner, Op)
        lanes = _lanes(reduction)
        total = FoldAccumulator(
            lambda earlier, later: evaluator.combine(combiner, [*earlier, *later]),
            [x.splat(lanes) for x in evaluator.values(reduction.operands[:count])],
            rounds=reduction_rounds(reduction),
        )

        def body(elements: list[Expr]) -> None:
            values = evaluator.values(elements)
            for i in range(0, len(values), count):
                total.add(values[i : i + count])

        # Unrolling an outer axis around an inner loop would change the order, so only the last is.
        splits = [Split()] * (len(axes) - 1) + self._splits(axes[-1:], False)[0]
        self._iterate(_reduction_loops(axes, splits, [total]), list(reduction.operands[count:]), body)
        return total.get()


class _Settled:
    """The expressions that hold no reduction that is still to be computed."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._known = evaluator.known

    def __contains__(self, x: object) -> bool:
        return not x.reduces or x in self._known  # type: ignore[attr-defined]


def fma_operands(reduction: Expr, element: Expr) -> Sequence[Expr]:
    """The two operands, if the element is a multiply that can be fused with its sum, or else the element."""
    fused = reduction.reduction.combiner is Op.ADD and element.op is Op.MUL and element.dtype.is_float
    return element.operands if fused or element.op is Form.DOT else [element]


def _lanes(x: Expr) -> int:
    lane = lane_in(x.axes)
    return lane.extent if lane else 1


def _pieces(axis: Axis, split: Split, may_repeat: bool) -> Iterator[tuple[Axis, list[Index]]]:
    """Loops that cover the axis: a counter, and what the axis is in each unrolled copy of the body."""
    lanes, unroll = split.lanes, split.unroll
    step = lanes * unroll
    if step == 1:
        yield axis, [axis.index]
        return

    def copies(start: Index, count: int, width: int) -> list[Index]:
        return [start + lane_axis(width).index + i * width for i in range(count)]

    count, rest = divmod(axis.extent, step)
    if split.spread and count:
        counter = Axis(count)
        yield (
            counter,
            [start for i in range(unroll) for start in copies((counter.index + i * count) * lanes, 1, lanes)],
        )
    elif split.peeled and count > 2:
        inner = Axis(count - 1 - (not rest))
        yield Axis(1), copies(ZERO, unroll, lanes)
        yield inner, copies((inner.index + 1) * step, unroll, lanes)
        if may_repeat or not rest:
            yield Axis(1), copies(ZERO + axis.extent - step, unroll, lanes)
            return
    elif rest and count > (split.lanes == 1 or split.unroll > 1) and may_repeat:
        # A shift-inwards tail needs no second copy of the code.
        counter = Axis(count + 1)
        yield counter, copies((counter.index * step).clamp(axis.extent - step), unroll, lanes)
        return
    elif count:
        counter = Axis(count)
        yield counter, copies(counter.index * step, unroll, lanes)
    if rest >= lanes:
        yield Axis(1), copies(Index((), count * step), rest // lanes, lanes)
    if rest % lanes:
        yield Axis(1), copies(Index((), axis.extent - rest % lanes), 1, rest % lanes)
