"""The layouts of a program's arguments and results. The graph takes and gives each array as it lies."""

from __future__ import annotations

import re
from collections.abc import Sequence

from jax_tenon.api.errors import InvalidProgramError, UnsupportedError
from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import Builder
from jax_tenon.compiler.graph.ir import Graph
from jax_tenon.compiler.graph.ops import Shape, TensorType
from jax_tenon.compiler.graph.rewrite import Copies, copy_values

# The axes from minor to major, and perhaps the bits of an element, which here always takes whole bytes.
_LAYOUT = re.compile(r"\{([\d,]*)(?::(?:E\(\d+\))?)?\}")


def read_layout(mode: str | None, rank: int) -> Shape:
    """The axes from major to minor, or none for row-major, which is also what `auto` gets."""
    if mode in (None, "default", "auto"):
        return ()
    if not (match := _LAYOUT.fullmatch(mode or "")):
        raise UnsupportedError(f"Tenon's layouts are orders of axes, with no tiles, and so not {mode}.")
    order = tuple(int(axis) for axis in reversed(match[1].split(",")) if axis)
    if sorted(order) != list(range(rank)):
        raise InvalidProgramError(f"the layout {mode} is no order of {rank} axes")
    return () if list(order) == sorted(order) else order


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
