"""Moves small reads of an array ahead of its update, so that the update can happen in place."""

from __future__ import annotations

from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.ops import Op

_MAX_MOVED = 32


def read_before_update(graph: Graph) -> Graph:
    if not any(value.op is Op.SCATTER for value in graph.values):
        return graph
    users = graph.users()
    done: dict[Value, None] = dict.fromkeys(graph.parameters)
    for value in graph.values:
        if value.op is Op.SCATTER:
            for reader in users[value.operands[0]]:
                if reader.size < value.size:
                    done.update(dict.fromkeys(_missing(reader, done, value)))
        done[value] = None
    return Graph(graph.parameters, tuple(done)[len(graph.parameters) :], graph.results, graph.has_effect)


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
