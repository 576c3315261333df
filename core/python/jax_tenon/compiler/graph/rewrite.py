"""Copies graphs through rules. Every graph pass is a table of rules run by `rewrite`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from jax_tenon.compiler.graph.builder import Builder, Rule, Rules, open_builder
from jax_tenon.compiler.graph.ir import Called, Graph, Origin, Value
from jax_tenon.compiler.graph.ops import Op

R = TypeVar("R", bound=Rule)


class RuleTable(dict[Op, list[Rule]]):
    """Rules by the op that they apply to, tried in the order of their definition."""

    def on(self, *ops: Op) -> Callable[[R], R]:
        def register(rule: R) -> R:
            for op in ops:
                self.setdefault(op, []).append(rule)
            return rule

        return register


def chain(*tables: Rules) -> Rules:
    merged: dict[Op, list[Rule]] = {}
    for table in tables:
        for op, rules in table.items():
            merged.setdefault(op, []).extend(rules)
    return merged


def rewrite(graph: Graph, rules: Rules | None = None) -> Graph:
    """Rebuilds the graph and its regions under `rules`, or else under the open graph's."""
    with Builder(rules) as builder:
        return builder.finish(inline(graph, [builder.parameter(p.type) for p in graph.parameters], True))


def inline(graph: Graph, arguments: Iterable[Value], rewrite_regions: bool = False) -> list[Value]:
    """Copies the graph into the open one, and returns its results."""
    copies: dict[Value, Any] = dict(zip(graph.parameters, arguments, strict=True))
    copy_values(graph.values, copies, rewrite_regions)
    return [copies[result] for result in graph.results]


def inline_call(graph: Graph, arguments: Iterable[Value], call: Origin) -> list[Value]:
    """Like `inline`, and every copy's origin tells of the call."""
    copies: dict[Value, Any] = dict(zip(graph.parameters, arguments, strict=True))
    builder = open_builder()
    origin = builder.origin
    for value in graph.values:
        if value.op is Op.RESULT:
            copies[value] = copies[value.operands[0]][value.attribute]
            continue
        builder.origin = Called(call, value.origin)
        regions = value.regions
        if value.op is Op.WHILE or value.op is Op.CASE:
            regions = tuple(_called_region(region, call) for region in regions)
        copies[value] = remake(value, [copies[x] for x in value.operands], regions)
    builder.origin = origin
    return [copies[result] for result in graph.results]


def _called_region(region: Graph, call: Origin) -> Graph:
    with Builder() as builder:
        return builder.finish(
            inline_call(region, [builder.parameter(p.type) for p in region.parameters], call)
        )


def copy_values(values: Iterable[Value], copies: dict[Value, Any], rewrite_regions: bool = False) -> None:
    """Copies values, whose other operands are in `copies` already, and records them there."""
    builder = open_builder()
    origin = builder.origin
    for value in values:
        builder.origin = value.origin
        if value.op is Op.RESULT:
            copies[value] = copies[value.operands[0]][value.attribute]
        else:
            regions = value.regions
            if regions and rewrite_regions:
                regions = tuple(map(rewrite, regions))
            copies[value] = remake(value, [copies[x] for x in value.operands], regions)
    builder.origin = origin


def remake(value: Value, operands: Sequence[Value], regions: tuple[Graph, ...] | None = None) -> Any:
    """The same operation on other operands: a value, or a sequence for a tuple of results."""
    types = value.types if value.types or value.op in _ALWAYS_TUPLES else None
    regions = value.regions if regions is None else regions
    return open_builder().add(
        value.op, tuple(operands), value.dtype, value.shape, value.attribute, regions, types
    )


_ALWAYS_TUPLES = frozenset({Op.WHILE, Op.CASE, Op.CUSTOM_CALL})
