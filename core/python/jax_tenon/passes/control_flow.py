"""Counts, unrolls and trims loops, and resolves branches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax_tenon.graph import array as a
from jax_tenon.graph.builder import Builder, emit_tuple, trace
from jax_tenon.graph.ir import Graph, Value
from jax_tenon.graph.ops import ELEMENTWISE, Op, Trips
from jax_tenon.graph.rewrite import RuleTable, copy_values, inline, remake
from jax_tenon.graph.scalars import is_elementwise
from jax_tenon.graph.types import BOOL

RULES = RuleTable()

_MOST_UNROLLED_TRIPS = 8
_MOST_UNROLLED_VALUES = 480
_MOST_SPECULATED_VALUES = 32
_SMALL = 4096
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
        return False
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
    regions = [_Hoister(region, loop.operands, varying) for region in (condition, body)]
    wanted = condition.results, [body.results[i] for i in varying]
    invariants = list(
        dict.fromkeys(x for r, results in zip(regions, wanted, strict=True) for x in r.inputs(results))
    )
    graphs = tuple(r.rebuild(results, invariants) for r, results in zip(regions, wanted, strict=True))
    carries = [loop.operands[i] for i in varying]
    finals = emit_tuple(Op.WHILE, (*carries, *invariants), [x.type for x in carries], Trips(count), graphs)
    by_position = dict(zip(varying, finals, strict=True))
    return [by_position.get(i, loop.operands[i]) for i in range(len(loop.types))]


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
