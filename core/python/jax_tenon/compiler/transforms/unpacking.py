"""Keeps the ops that unpack a matmul's quantised weights inside the matmul."""

from __future__ import annotations

from functools import cache

import numpy as np

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import constant
from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.matmul import matmul_sizes
from jax_tenon.compiler.graph.ops import ELEMENTWISE, TRANSCENDENTAL, Op
from jax_tenon.compiler.graph.rewrite import Rebuilding, rewrite_with_uses
from jax_tenon.compiler.graph.types import BOOL
from jax_tenon.compiler.transforms.simplify.views import keeps_order

_MIN_WEIGHTS = 1 << 14
_FEW_ROWS = 16
_MAX_FIELDS = 8
_MAX_VALUES = 48
_MAX_DEPTH = 16  # of the ops between the concatenation and the matmul, or between it and the packed array
_MOVES = frozenset({Op.VIEW, Op.RESHAPE})
_QUICK = (ELEMENTWISE - TRANSCENDENTAL) | _MOVES | {Op.GATHER}


def unpacking_values(graph: Graph, max_rows: int = _FEW_ROWS) -> set[Value]:
    """The quick ops that make a matmul's weights from narrow or packed ones, for a few rows.

    They are neither stored nor hoisted. Such a matmul waits for memory, and its rows share each weight.
    """
    found: set[Value] = set()
    for dot in graph.own(Op.DOT):
        m, n, _ = matmul_sizes(dot)
        weights = dot.operands[m <= n]
        if min(m, n) > max_rows or weights.size < _MIN_WEIGHTS:
            continue
        cone, sources = [weights], []
        for x in cone:
            if (x.op in _QUICK or (x.op is Op.CONCATENATE and _unpacks(x))) and len(cone) < _MAX_VALUES:
                large = (y for y in x.operands if y.splat is None and _MAX_FIELDS * y.size >= weights.size)
                cone += [y for y in large if y not in cone]
            else:
                sources.append(x)
        if sources and all(x.dtype.is_integer or (x.dtype.is_float and x.dtype.size == 1) for x in sources):
            found.update(x for x in cone if x not in sources)
    return found


def fuse_unpacking(graph: Graph) -> Graph:
    """concatenate(f(q), g(q))  ->  reshape(select(field == 0, f(broadcast(q)), g(broadcast(q))))

    Unrolling the new axis of fields folds the select, and each packed element is then loaded once.
    """
    if Op.DOT not in graph.ops or Op.CONCATENATE not in graph.ops:
        return graph

    def roots(region: Graph) -> list[Value]:
        operands = (x for dot in region.own(Op.DOT) for x in dot.operands)
        return [x for x in _concatenations(set(operands)) if _unpacks(x)]

    return rewrite_with_uses(graph, _by_fields, roots)


def _concatenations(values: set[Value]) -> set[Value]:
    """Those that the values are an elementwise function of, or look up in a table."""
    found: set[Value] = set()
    for _ in range(_MAX_DEPTH):
        if not (values := {x for x in values if not x.types and x.size >= _MIN_WEIGHTS}):
            break
        found.update(x for x in values if x.op is Op.CONCATENATE)
        passing = (x for x in values if x.op in ELEMENTWISE or x.op in _MOVES or x.op is Op.GATHER)
        values = {y for x in passing for y in x.operands}
    return found


def _is_passed(x: Value) -> bool:
    """Whether a part is rebuilt through it. A stack gives each of its parts an axis of size 1."""
    return x.op in ELEMENTWISE or keeps_order(x)


def _unpacks(concatenation: Value) -> bool:
    parts = concatenation.operands
    if len(parts) > _MAX_FIELDS or len({x.shape for x in parts}) > 1:
        return False
    values = set(parts)
    sources: set[Value] = set()
    for _ in range(_MAX_DEPTH):
        sources.update(x for x in values if not _is_passed(x) and x.splat is None)
        values = {y for x in values if _is_passed(x) for y in x.operands}
    return not values and len(sources) == 1 and sources.pop().dtype.is_integer


def _by_fields(concatenation: Value, state: Rebuilding) -> Value:
    parts, axis = concatenation.operands, concatenation.axis
    own = parts[0].shape
    shape = (*own[:axis], len(parts), *own[axis:])

    @cache
    def spread(x: Value) -> Value:
        if x.op in ELEMENTWISE:
            return a.elementwise(x.op, *map(spread, x.operands), dtype=x.dtype, attribute=x.attribute)
        if _is_passed(x):
            return spread(x.operands[0])
        kept = [d for d in range(len(shape)) if d != axis]
        return a.broadcast_in(a.reshape(state.copies[x], own), shape, kept)

    result = spread(parts[-1])
    for number, part in reversed(list(enumerate(parts[:-1]))):
        # A constant, since layers would share a comparison, which fusion would then store.
        is_field = constant(np.arange(len(parts)) == number, BOOL)
        result = a.where(a.broadcast_in(is_field, shape, [axis]), spread(part), result)
    return a.reshape(result, concatenation.shape)
