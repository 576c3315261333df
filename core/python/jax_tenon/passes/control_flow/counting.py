"""Works out how often a loop runs, and which of its carries it only fills."""

from __future__ import annotations

from typing import Any, NamedTuple

from jax_tenon.graph.ir import Graph, Value
from jax_tenon.graph.ops import Op


class Trips(NamedTuple):
    """The attribute of a loop that has been analysed."""

    known: int | None  # if this is given, the condition is ignored
    overwritten: tuple[int, ...]  # carries whose first contents are never read


def trip_count(loop: Value) -> int | None:
    condition, body = loop.regions
    test = condition.results[0]
    if condition.has_effect or test.op is not Op.LT or test.operands[0].op is not Op.PARAMETER:
        return None

    def fixed(x: Value) -> Any:
        if x.op is not Op.PARAMETER:
            return x.splat
        return loop.operands[x.attribute].splat if is_invariant(body, x.attribute) else None

    position = test.operands[0].attribute
    if is_invariant(body, position) or not test.operands[0].dtype.is_integer:
        return None
    advanced = body.results[position]
    if advanced.op is not Op.ADD or advanced.operands[0] is not body.parameters[position]:
        return None
    first, bound, step = loop.operands[position].splat, fixed(test.operands[1]), fixed(advanced.operands[1])
    if None in (first, bound, step) or step <= 0 or bound - 1 + step > advanced.dtype.limits[1]:
        return None
    count: int = max(0, -((first - bound) // step))
    return count if count < 1 << 62 else None


def is_invariant(body: Graph, position: int) -> bool:
    return position >= len(body.results) or body.results[position] is body.parameters[position]


def overwritten(body: Graph, carries: list[Value], count: int | None) -> tuple[int, ...]:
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
        is_slice = x is old and keep.splat is True and limit + 1 == count == x.shape[axis]
        is_unread = body.results.count(new) == 1 and old not in body.results and old is not updates
        plain = (
            all(t in ((), ((d, 1),)) for d, t in enumerate(new.attribute.terms)) and updates.rank == x.rank
        )
        if (
            is_slice
            and is_unread
            and plain
            and x.size == updates.size * (limit + 1)
            and _progression(start, body, carries) in ((0, 1), (limit, -1))
        ):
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
