"""LU with partial pivoting."""

from __future__ import annotations

from collections.abc import Sequence

from jax_tenon.compiler.graph import array as xp
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import I32
from jax_tenon.compiler.transforms.decompose.linalg.matrices import (
    MAX_STEPS_UNROLLED,
    Index,
    abs1,
    column_numbers,
    columns,
    repeat,
    row_numbers,
    rows,
)


def lu(a: Value) -> Sequence[Value]:
    """L and U packed in one matrix, the pivot row of each step, and the row permutation."""
    batch, steps = a.shape[:-2], min(a.shape[-2:])
    pivots, order = xp.full((*batch, steps, 1), 0, I32), xp.iota((*a.shape[:-1], 1), -2)
    a, pivots, order = repeat(steps, _eliminate, [a, pivots, order])
    return a, xp.at(pivots, 0), xp.at(order, 0)


def _eliminate(j: Index, a: Value, pivots: Value, order: Value) -> list[Value]:
    chosen = _pivot(columns(a, j), j)
    top, i, k = _row_at(a, chosen, j), row_numbers(a), column_numbers(a)
    a = xp.where(i.eq(chosen), rows(a, j), a)
    pivot = columns(top, j)
    multipliers = columns(a, j) / xp.where(pivot.eq(0), 1, pivot)
    below = xp.where(k > j, a - multipliers * top, xp.where(k.eq(j), multipliers, a))
    place = row_numbers(order)
    return [
        xp.where(i > j, below, xp.where(i.eq(j), top, a)),
        xp.where(row_numbers(pivots).eq(j), chosen, pivots),
        xp.where(place.eq(j), _row_at(order, chosen, j), xp.where(place.eq(chosen), rows(order, j), order)),
    ]


def _pivot(column: Value, j: Index) -> Value:
    """The first row from j on with the largest magnitude, as a 1 x 1 matrix."""
    size, height = abs1(column), column.shape[-2]
    if isinstance(j, int) and height <= MAX_STEPS_UNROLLED:
        best = rows(size, j)
        chosen = xp.full(best.shape, j, I32)
        for i in range(j + 1, height):
            better = rows(size, i) > best
            best, chosen = xp.where(better, rows(size, i), best), xp.where(better, i, chosen)
        return chosen
    place = row_numbers(size)
    size = xp.where(place < j, -2, xp.where(size.eq(size), size, -1))
    best = xp.at(xp.reduce(Op.MAX, size, -2), None)
    return xp.at(xp.reduce(Op.MIN, xp.where(size.eq(best), place, height), -2), None)


def _row_at(a: Value, chosen: Value, j: Index) -> Value:
    """The chosen row, which is j or a later one. Selects vectorise across a batch, unlike a gather."""
    row = rows(a, j)
    if not isinstance(j, int) or a.shape[-2] > MAX_STEPS_UNROLLED:
        return xp.take_along(a, xp.broadcast_to(chosen, row.shape), -2)
    for i in range(j + 1, a.shape[-2]):
        row = xp.where(chosen.eq(i), rows(a, i), row)
    return row
