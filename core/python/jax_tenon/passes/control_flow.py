"""Counts, unrolls and trims loops, and resolves branches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_tenon.graph import array as a
from jax_tenon.graph.builder import Builder, emit, emit_tuple, trace
from jax_tenon.graph.ir import Graph, Value
from jax_tenon.graph.ops import ELEMENTWISE, DotAxes, Op, Pairs
from jax_tenon.graph.rewrite import RuleTable, copy_values, inline, remake
from jax_tenon.graph.scalars import is_elementwise
from jax_tenon.graph.types import BOOL

RULES = RuleTable()


class Trips(NamedTuple):
    """The attribute of a loop that has been analysed."""

    known: int | None  # if this is given, the condition is ignored
    overwritten: tuple[int, ...]  # carries whose first contents are never read


_MOST_UNROLLED_TRIPS = 8
_MOST_UNROLLED_VALUES = 480
_MOST_SPECULATED_VALUES = 32
_SMALL = 4096
_LARGEST_TRANSPOSED_BYTES = 1 << 20
_LAID_OUT = "laid out"  # marks a reshape that keeps a transposed matrix in memory
_FREE = frozenset({Op.CONSTANT, Op.IOTA, Op.VIEW, Op.RESHAPE})
_LIGHT = ELEMENTWISE | _FREE | {Op.GATHER, Op.CONCATENATE}
_OPAQUE = frozenset({Op.WHILE, Op.CASE, Op.CUSTOM_CALL})


@RULES.on(Op.CASE)
def resolve_branch(value: Value) -> Sequence[Value] | None:
    selector, *operands = value.operands
    branches = value.regions
    if selector.splat is not None or len(branches) == 1:
        chosen = selector.splat or 0
        return inline(branches[chosen if 0 <= chosen < len(branches) else -1], operands)
    cheap = sum(len(branch.values) for branch in branches) <= _MOST_SPECULATED_VALUES
    if (
        not cheap
        or not all(map(is_elementwise, branches))
        or any(t.shape or not t.dtype.bits for t in value.types)
    ):
        return None
    results = inline(branches[-1], operands)
    for number, branch in enumerate(branches[:-1]):
        results = [
            a.where(selector.eq(number), *pair)
            for pair in zip(inline(branch, operands), results, strict=True)
        ]
    return results


@RULES.on(Op.WHILE)
def restructure_loop(value: Value) -> Sequence[Value] | None:
    if value.attribute is not None:
        return None
    body, count = value.regions[1], _trip_count(value)
    if count is not None and _worth_unrolling(count, body):
        carries, invariants = list(value.operands[: len(value.types)]), value.operands[len(value.types) :]
        for _ in range(count):
            carries = inline(body, [*carries, *invariants])
        return carries
    return _with_invariants_hoisted(value, count)


def _worth_unrolling(count: int, body: Graph) -> bool:
    """A short chain of light steps fuses into one pass over memory once it is unrolled."""
    small = count * sum(v.op not in _FREE for v in body.values) <= _MOST_UNROLLED_VALUES
    light = all(
        v.op in _LIGHT or (v.op is Op.SCATTER and v.size <= _MOST_UNROLLED_TRIPS) for v in body.values
    )
    return count <= 1 or (count <= _MOST_UNROLLED_TRIPS and small and light)


def _trip_count(loop: Value) -> int | None:
    condition, body = loop.regions
    test = condition.results[0]
    if condition.has_effect or test.op is not Op.LT or test.operands[0].op is not Op.PARAMETER:
        return None

    def fixed(x: Value) -> Any:
        if x.op is not Op.PARAMETER:
            return x.splat
        return loop.operands[x.attribute].splat if _is_invariant(body, x.attribute) else None

    position = test.operands[0].attribute
    if _is_invariant(body, position) or not test.operands[0].dtype.is_integer:
        return None
    advanced = body.results[position]
    if advanced.op is not Op.ADD or advanced.operands[0] is not body.parameters[position]:
        return None
    first, bound, step = loop.operands[position].splat, fixed(test.operands[1]), fixed(advanced.operands[1])
    if None in (first, bound, step) or step <= 0 or bound - 1 + step > advanced.dtype.limits[1]:
        return None
    count: int = max(0, -((first - bound) // step))
    return count if count < 1 << 62 else None


def _is_invariant(body: Graph, position: int) -> bool:
    return position >= len(body.results) or body.results[position] is body.parameters[position]


def _worth_hoisting(value: Value) -> bool:
    """Whether to keep an invariant in memory: not if it is larger than what it is made from."""
    if value.op in _FREE:
        return value.attribute == _LAID_OUT
    if value.size <= _SMALL or value.op is Op.RESULT:
        return True
    sources = (
        x.operands[0] if x.op is Op.VIEW else x for x in value.operands if x.op not in (Op.CONSTANT, Op.IOTA)
    )
    return any(x.size * x.dtype.size >= value.size * value.dtype.size for x in sources) or value.op is Op.DOT


def _with_invariants_hoisted(loop: Value, count: int | None) -> list[Value]:
    condition, body = loop.regions
    if count is not None:
        condition = trace(lambda *_: a.full((), True, BOOL), [p.type for p in body.parameters])
    varying = [i for i in range(len(loop.types)) if not _is_invariant(body, i)]
    body = _with_factors_laid_out(body)
    regions = [_Hoister(region, loop.operands, varying) for region in (condition, body)]
    wanted = condition.results, [body.results[i] for i in varying]
    invariants = list(
        dict.fromkeys(x for r, results in zip(regions, wanted, strict=True) for x in r.inputs(results))
    )
    graphs = tuple(r.rebuild(results, invariants) for r, results in zip(regions, wanted, strict=True))
    carries = [loop.operands[i] for i in varying]
    trips = Trips(count, _overwritten(graphs[1], carries, count))
    finals = emit_tuple(Op.WHILE, (*carries, *invariants), [x.type for x in carries], trips, graphs)
    by_position = dict(zip(varying, finals, strict=True))
    return [by_position.get(i, loop.operands[i]) for i in range(len(loop.types))]


def _with_factors_laid_out(body: Graph) -> Graph:
    """Transposes a product's invariant matrix, once, if its vectors would otherwise be strided."""
    if not any(value.op is Op.DOT for value in body.values):
        return body
    fixed = {p for i, p in enumerate(body.parameters) if _is_invariant(body, i)}
    with Builder() as builder:
        copies: dict[Value, Any] = {p: builder.parameter(p.type) for p in body.parameters}
        for value in body.values:
            if value.op not in _OPAQUE and fixed.issuperset(value.operands):
                fixed.add(value)
            elif (
                value.op is Op.DOT
                and (side := _vector_side(value)) is not None
                and value.operands[side] in fixed
            ):
                builder.origin = value.origin
                copies[value] = _product_by_rows(value, [copies[x] for x in value.operands], side)
                continue
            copy_values([value], copies)
        return builder.finish(copies[x] for x in body.results)


def _vector_side(dot: Value) -> int | None:
    """The operand that has the result's last axis, if that is long and the operand small."""
    for side in (1, 0):
        x = dot.operands[side]
        if sizes := [x.shape[d] for d in a.free_axes(x, dot.attribute, side) if x.shape[d] > 1]:
            is_small = x.size * x.dtype.size <= _LARGEST_TRANSPOSED_BYTES and x.op is not Op.CONVERT
            return side if sizes[-1] >= 8 and is_small else None
    return None


def _product_by_rows(dot: Value, operands: list[Value], side: int) -> Value:
    batch, contracted = dot.attribute
    order = [pair[side] for pair in (*batch, *contracted)] + a.free_axes(operands[side], dot.attribute, side)
    moved = a.transpose(operands[side], order)
    if moved.op is Op.VIEW:
        moved = emit(Op.RESHAPE, [moved], *moved.type, _LAID_OUT)
    operands[side] = moved

    def renumbered(pairs: Pairs) -> Pairs:
        return tuple((x, order.index(y)) if side else (order.index(x), y) for x, y in pairs)

    return a.dot(operands[0], operands[1], DotAxes(renumbered(batch), renumbered(contracted)), dot.dtype)


def _overwritten(body: Graph, carries: list[Value], count: int | None) -> tuple[int, ...]:
    """The carries that the loop fills, one slice a trip, and never reads. Their first contents are unused."""
    users, found = body.users(), []
    for position, (old, new) in enumerate(zip(body.parameters, body.results)):
        if (
            new.op is not Op.SCATTER
            or new.regions
            or users[old] != [new]
            or users[new]
            or len(new.operands) != 4
        ):
            continue
        x, updates, keep, start = new.operands
        ((axis, limit),) = new.attribute.dynamic
        is_slice = (
            x is old and keep.splat is True and limit + 1 == count == x.shape[axis] == x.size // updates.size
        )
        is_unread = body.results.count(new) == 1 and old not in body.results and old is not updates
        plain = (
            all(t in ((), ((d, 1),)) for d, t in enumerate(new.attribute.terms)) and updates.rank == x.rank
        )
        if is_slice and is_unread and plain and _progression(start, body, carries) in ((0, 1), (limit, -1)):
            found.append(position)
    return tuple(found)


def _progression(x: Value, body: Graph, carries: list[Value]) -> tuple[int, int] | None:
    """The first value and the step, if every element of an int32 or int64 goes up evenly with each trip."""
    if not x.dtype.is_signed or x.dtype.bits < 32:
        return None
    if x.splat is not None:
        return x.splat, 0
    if x.op is Op.VIEW:
        return _progression(x.operands[0], body, carries)
    if x.op is Op.PARAMETER and x.attribute < len(carries):
        first, after = carries[x.attribute].splat, body.results[x.attribute]
        steps = after.op is Op.ADD and after.operands[0] is x and after.operands[1].splat is not None
        return (first, after.operands[1].splat) if steps and first is not None else None
    if x.op in (Op.ADD, Op.SUB) and x.operands[0] is not x.operands[1]:
        left, right = (_progression(y, body, carries) for y in x.operands)
        sign = 1 if x.op is Op.ADD else -1
        return (left[0] + sign * right[0], left[1] + sign * right[1]) if left and right else None
    return None


def _is_remade_inside(outer: Value) -> bool:
    """Constants and broadcasts cost less to make again than to read."""
    return outer.op in (Op.CONSTANT, Op.IOTA) or (outer.op is Op.VIEW and outer.size > outer.operands[0].size)


class _Hoister:
    """Splits a loop's region into what is computed once, in the open graph, and what is left."""

    def __init__(self, region: Graph, operands: Sequence[Value], varying: list[int]) -> None:
        self._region = region
        self._carries = [region.parameters[i] for i in varying]
        self._outer: dict[Value, Any] = dict(zip(region.parameters, operands, strict=True))
        for carry in self._carries:
            del self._outer[carry]
        for value in region.values:
            if value.op not in _OPAQUE and all(x in self._outer for x in value.operands):
                copy_values([value], self._outer)
        self._inner: list[Value] = []
        self._passed: list[Value] = []

    def inputs(self, results: Sequence[Value]) -> list[Value]:
        """The outer values that the rest of the region needs."""
        needed = set(results)
        for value in reversed(self._region.values):
            if value in self._outer and (value not in needed or _worth_hoisting(value)):
                continue
            needed.update(value.operands)
            self._inner.append(value)
        inner = set(self._inner)
        candidates = (*self._region.parameters, *self._region.values)
        self._passed = [x for x in candidates if x in needed and x in self._outer and x not in inner]
        outers = [self._outer[x] for x in self._passed]
        return [x for outer in outers for x in (outer.operands if _is_remade_inside(outer) else [outer])]

    def rebuild(self, results: Sequence[Value], invariants: list[Value]) -> Graph:
        with Builder() as builder:
            copies: dict[Value, Any] = {carry: builder.parameter(carry.type) for carry in self._carries}
            passed = {outer: builder.parameter(outer.type) for outer in invariants}
            for value in self._passed:
                outer = self._outer[value]
                remade = _is_remade_inside(outer)
                copies[value] = (
                    remake(outer, [passed[x] for x in outer.operands]) if remade else passed[outer]
                )
            copy_values(reversed(self._inner), copies)
            return builder.finish(copies[x] for x in results)
