"""Moves small reads of an array ahead of its update, so that the update can happen in place."""

from __future__ import annotations

import copy

from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.ops import Op

_MAX_MOVED = 32


def read_before_update(graph: Graph) -> Graph:
    """Reorders the graph, and the regions of its loops and branches."""
    if not any(value.op is Op.SCATTER for value in graph.walk()):
        return graph
    graph = _with_reordered_regions(graph)
    users = graph.users()
    done: dict[Value, None] = dict.fromkeys(graph.parameters)
    for value in graph.values:
        if value.op is Op.SCATTER:
            for reader in users[value.operands[0]]:
                if reader.size < value.size:
                    done.update(dict.fromkeys(_missing(reader, done, value)))
        done[value] = None
    return Graph(graph.parameters, tuple(done)[len(graph.parameters) :], graph.results, graph.has_effect)


def _with_reordered_regions(graph: Graph) -> Graph:
    """Values are immutable, so one whose region changes is copied, and so are its users."""
    copies: dict[Value, Value] = {}

    def current(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple([copies.get(x, x) for x in values])

    for value in graph.values:
        regions = value.regions
        if value.op in (Op.WHILE, Op.CASE):
            regions = tuple(map(read_before_update, regions))
        if regions != value.regions or any(x in copies for x in value.operands):
            copies[value] = clone = copy.copy(value)
            clone.operands, clone.regions = current(value.operands), regions
    return Graph(graph.parameters, current(graph.values), current(graph.results), graph.has_effect)


def _missing(reader: Value, done: dict[Value, None], update: Value) -> list[Value]:
    """The reader and what it still needs, in order, or nothing if it cannot run before the update."""
    order: list[Value] = []
    visits = 0

    def visit(value: Value) -> bool:
        nonlocal visits
        if value in done or value in order:
            return True
        visits += 1
        movable = value is not update and value.op not in (Op.WHILE, Op.CASE, Op.CUSTOM_CALL, Op.SCATTER)
        if not movable or visits > _MAX_MOVED or not all(map(visit, value.operands)):
            return False
        order.append(value)
        return True

    return order if visit(reader) else []
