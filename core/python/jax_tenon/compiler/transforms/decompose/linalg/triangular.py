"""Cholesky factors and triangular solves.

Both work down the rows. A large matrix is cut into panels, so that most of the work is the one
matmul that applies all the finished rows to the next panel.
"""

from __future__ import annotations

from jax_tenon.compiler.graph import array as xp
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Solve
from jax_tenon.compiler.transforms.decompose.linalg.matrices import (
    Index,
    adjoint,
    column_numbers,
    columns,
    divided,
    identity,
    repeat,
    row_numbers,
    rows,
    transposed,
    with_rows,
)

_PANEL = 32


def _padded(a: Value, extra_rows: int, extra_columns: int) -> Value:
    return xp.pad(a, 0, [(0, 0, 0)] * (a.rank - 2) + [(0, extra_rows, 0), (0, extra_columns, 0)])


def _in_whole_panels(a: Value) -> Value:
    """Pads a square matrix with the identity, up to a multiple of the panel size."""
    size = a.shape[-1]
    a = _padded(a, -size % _PANEL, -size % _PANEL)
    return xp.where(row_numbers(a) < size, a, identity(a.shape, a.dtype))


def cholesky(a: Value, lower: bool) -> Value:
    """The factor, from one triangle. As in LAPACK, a pivot that is not positive stays on the diagonal."""
    if lower:
        return transposed(cholesky(transposed(a), False))
    size = a.shape[-1]
    if size <= 2 * _PANEL:
        return _factor_panel(a, 0)

    def next_panel(number: Value, factor: Value, a: Value) -> list[Value]:
        start = number * _PANEL
        panel = rows(a, start, _PANEL) - xp.matmul(adjoint(columns(factor, start, _PANEL)), factor)
        return [with_rows(factor, start, _factor_panel(panel, start))]

    a = _in_whole_panels(a)
    (factor,) = xp.for_loop(a.shape[-1] // _PANEL, next_panel, [xp.full(a.shape, 0, a.dtype)], [a])
    return xp.at(factor, slice(size), slice(size))


def _factor_panel(panel: Value, start: Index) -> Value:
    height = panel.shape[-2]

    def eliminate(j: Index, panel: Value, offset: Index = 0) -> list[Value]:
        row, i, here = rows(panel, j), row_numbers(panel), offset + j
        pivot = xp.real(columns(row, here))
        root, k = xp.sqrt(pivot), column_numbers(row)
        on_diagonal = xp.convert(xp.where(pivot <= 0, pivot, root), panel.dtype)
        row = xp.where(k > here, divided(row, root), xp.where(k.eq(here), on_diagonal, 0))
        below = panel - adjoint(columns(row, offset, height)) * row
        return [xp.where(i > j, below, xp.where(i.eq(j), row, panel))]

    return repeat(height, eliminate, [panel], [start] if isinstance(start, Value) else [])[0]


def triangular_solve(a: Value, b: Value, form: Solve) -> Value:
    """Reduces every form to forward substitution with a lower triangle on the left."""
    flip = form.transpose == form.left_side
    a = xp.conjugate(a) if form.conjugate else a
    a, b = transposed(a) if flip else a, b if form.left_side else transposed(b)
    if form.lower != flip:
        x = _substitute(a, b, form.unit_diagonal)
    else:
        back = slice(None, None, -1)
        x = _substitute(xp.at(a, back, back), xp.at(b, back, slice(None)), form.unit_diagonal)
        x = xp.at(x, back, slice(None))
    return x if form.left_side else transposed(x)


def _substitute(a: Value, b: Value, unit_diagonal: bool) -> Value:
    size = a.shape[-1]
    if size <= 2 * _PANEL:
        return _solve_panel(a, b, unit_diagonal)

    def next_panel(number: Value, x: Value, a: Value, b: Value) -> list[Value]:
        start = number * _PANEL
        band = rows(a, start, _PANEL)
        rest = rows(b, start, _PANEL) - xp.matmul(xp.where(column_numbers(band) < start, band, 0), x)
        return [with_rows(x, start, _solve_panel(columns(band, start, _PANEL), rest, unit_diagonal))]

    a, b = _in_whole_panels(a), _padded(b, -size % _PANEL, 0)
    (x,) = xp.for_loop(a.shape[-1] // _PANEL, next_panel, [xp.full(b.shape, 0, b.dtype)], [a, b])
    return rows(x, 0, size)


def _solve_panel(a: Value, b: Value, unit_diagonal: bool) -> Value:
    def eliminate(j: Index, b: Value, a: Value) -> list[Value]:
        column, i = columns(a, j), row_numbers(b)
        solved = rows(b, j) if unit_diagonal else rows(b, j) / rows(column, j)
        return [xp.where(i > j, b - column * solved, xp.where(i.eq(j), solved, b))]

    return repeat(a.shape[-1], eliminate, [b], [a])[0]
