"""The layouts of a program's arguments and results. The graph takes and gives each array as it lies."""

from __future__ import annotations

import re
from collections.abc import Sequence

from jax_tenon.api.errors import InvalidProgramError, UnsupportedError
from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import Builder
from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.ops import Op, Shape, TensorType
from jax_tenon.compiler.graph.rewrite import Copies, copy_values

# The axes from minor to major, and perhaps the bits of an element, which here always takes whole bytes.
_LAYOUT = re.compile(r"\{([\d,]*)(?::(?:E\(\d+\))?)?\}")


def read_layouts(graph: Graph, modes: Sequence[str | None]) -> list[Shape]:
    """For each parameter and then each result, its axes from major to minor, or none for row-major."""
    given = {x: _read(mode, x.rank) for x, mode in zip(graph.parameters, modes, strict=False)}
    results = zip(graph.results, modes[len(given) :], strict=True)
    orders = [
        *given.values(),
        *(_as_it_lies(x, given) if mode == "auto" else _read(mode, x.rank) for x, mode in results),
    ]
    return [() if list(order) == sorted(order) else order for order in orders]


def _as_it_lies(x: Value, given: dict[Value, Shape]) -> Shape:
    """The layout in which a parameter, or a transpose, moves no element."""
    if x.op is not Op.VIEW:
        return given.get(x, ())
    source, terms = x.operands[0], x.window.terms
    if source.size != x.size or source.rank != x.rank or any(len(t) != 1 or t[0][1] != 1 for t in terms):
        return ()
    order = tuple(terms[d][0][0] for d in _as_it_lies(source, given) or range(x.rank))
    return order if len(set(order)) == x.rank else ()


def _read(mode: str | None, rank: int) -> Shape:
    if mode in (None, "default", "auto"):
        return ()
    if not (match := _LAYOUT.fullmatch(mode or "")):
        raise UnsupportedError(f"Tenon's layouts are orders of axes, with no tiles, and so not {mode}.")
    order = tuple(int(axis) for axis in reversed(match[1].split(",")) if axis)
    if sorted(order) != list(range(rank)):
        raise InvalidProgramError(f"the layout {mode} is no order of {rank} axes")
    return order


def with_layouts(graph: Graph, parameters: Sequence[Shape], results: Sequence[Shape]) -> Graph:
    """f(x)  ->  transpose(f(transpose(x))), where fusion then absorbs most of the transposes."""
    if not any(parameters) and not any(results):
        return graph
    with Builder({}) as builder:
        copies: Copies = {}
        for x, order in zip(graph.parameters, parameters, strict=True):
            stored = builder.parameter(TensorType(x.dtype, tuple(x.shape[d] for d in order) or x.shape))
            copies[x] = a.transpose(stored, [order.index(d) for d in range(x.rank)]) if order else stored
        copy_values([x for x in graph.values if x not in copies], copies)
        pairs = zip(graph.results, results, strict=True)
        return builder.finish([a.transpose(copies[x], order) if order else copies[x] for x, order in pairs])
