"""Loop-invariant code motion (LICM)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import Builder, emit_tuple, trace
from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.ops import Op, Trips
from jax_tenon.compiler.graph.rewrite import copy_values, remake
from jax_tenon.compiler.graph.types import BOOL
from jax_tenon.compiler.transforms.control_flow.induction import is_invariant, overwritten_carries
from jax_tenon.compiler.transforms.control_flow.matmul_operands import OPAQUE, relayout_invariant_operands
from jax_tenon.compiler.transforms.operand_layout import LAID_OUT

_MAX_ALWAYS_HOISTED = 4096
FREE = frozenset({Op.CONSTANT, Op.IOTA, Op.VIEW, Op.RESHAPE})


def _worth_hoisting(value: Value) -> bool:
    """Whether to keep an invariant in memory. A large one must be a dot, or no larger than an operand."""
    if value.op in FREE:
        return value.attribute is LAID_OUT
    if value.size <= _MAX_ALWAYS_HOISTED or value.op is Op.RESULT:
        return True
    sources = (
        x.operands[0] if x.op is Op.VIEW else x for x in value.operands if x.op not in (Op.CONSTANT, Op.IOTA)
    )
    return any(x.size * x.dtype.size >= value.size * value.dtype.size for x in sources) or value.op is Op.DOT


def hoist_invariants(loop: Value, count: int | None) -> list[Value]:
    """while(body: f(carry, g(x)))  ->  y = g(x); while(body: f(carry, y))

    Carries that never change become invariant operands. The new loop records its `Trips`.
    """
    condition, body = loop.regions
    if count is not None:
        condition = trace(lambda *_: a.full((), True, BOOL), [p.type for p in body.parameters])
    varying = [i for i in range(len(loop.types)) if not is_invariant(body, i)]
    body = relayout_invariant_operands(body)
    regions = [_Hoister(region, loop.operands, varying) for region in (condition, body)]
    wanted = condition.results, [body.results[i] for i in varying]
    invariants = list(
        dict.fromkeys(x for r, results in zip(regions, wanted, strict=True) for x in r.inputs(results))
    )
    graphs = tuple(r.rebuild(results, invariants) for r, results in zip(regions, wanted, strict=True))
    carries = [loop.operands[i] for i in varying]
    trips = Trips(count, overwritten_carries(graphs[1], carries, count))
    finals = emit_tuple(Op.WHILE, (*carries, *invariants), [x.type for x in carries], trips, graphs)
    by_position = dict(zip(varying, finals, strict=True))
    return [by_position.get(i, loop.operands[i]) for i in range(len(loop.types))]


def _is_rematerialised(outer: Value) -> bool:
    """Constants, iotas and broadcasts are cheaper to recompute in the loop than to load."""
    return outer.op in (Op.CONSTANT, Op.IOTA) or (outer.op is Op.VIEW and outer.size > outer.operands[0].size)


class _Hoister:
    """Splits a loop's region into its invariant part, which is copied to the open graph, and the rest."""

    def __init__(self, region: Graph, operands: Sequence[Value], varying: list[int]) -> None:
        self._region = region
        self._carries = [region.parameters[i] for i in varying]
        self._outer: dict[Value, Any] = dict(zip(region.parameters, operands, strict=True))
        for carry in self._carries:
            del self._outer[carry]
        for value in region.values:
            if value.op not in OPAQUE and all(x in self._outer for x in value.operands):
                copy_values([value], self._outer)
        self._inner: list[Value] = []
        self._passed: list[Value] = []

    def inputs(self, results: Sequence[Value]) -> list[Value]:
        """The values outside the loop that the rest of the region reads. Call it before `rebuild`."""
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
        return [x for outer in outers for x in (outer.operands if _is_rematerialised(outer) else [outer])]

    def rebuild(self, results: Sequence[Value], invariants: list[Value]) -> Graph:
        """The rest of the region, as a graph that takes the carries and then `invariants`."""
        with Builder() as builder:
            copies: dict[Value, Any] = {carry: builder.parameter(carry.type) for carry in self._carries}
            passed = {outer: builder.parameter(outer.type) for outer in invariants}
            for value in self._passed:
                outer = self._outer[value]
                remade = _is_rematerialised(outer)
                copies[value] = (
                    remake(outer, [passed[x] for x in outer.operands]) if remade else passed[outer]
                )
            copy_values(reversed(self._inner), copies)
            return builder.finish(copies[x] for x in results)
