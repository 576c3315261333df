"""Hermitian eigendecomposition by parallel Jacobi rotations, and SVD by one-sided Jacobi.

In round r of a sweep, row i is rotated with row (r - i) mod n, so all rows rotate at once and every
pair meets once. Sweeps repeat until no pair needs a rotation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_tenon.compiler.graph import array as xp
from jax_tenon.compiler.graph.builder import emit
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import BOOL, I32, unsigned
from jax_tenon.compiler.transforms.decompose.linalg.matrices import (
    adjoint,
    column_numbers,
    diagonal,
    divided,
    identity,
    row_numbers,
    safe_scale,
    scaled,
    squared_magnitude,
    transposed,
)
from jax_tenon.compiler.transforms.decompose.linalg.qr import form_q, qr

_MAX_SWEEPS = 60


class _Rotations(NamedTuple):
    """One round's Givens rotations, as column vectors: each row's partner, sine, and 1 - cosine."""

    partner: Value
    sine: Value
    versine: Value

    def of_rows(self, a: Value) -> Value:
        return self._rotate(a, _reordered(a, self.partner, -2))

    def of_columns(self, a: Value) -> Value:
        across = _Rotations(transposed(self.partner), adjoint(self.sine), transposed(self.versine))
        return across._rotate(a, _reordered(a, across.partner, -1))

    def _rotate(self, a: Value, other: Value) -> Value:
        # Adding a small change loses less than multiplying by a cosine that was rounded to one.
        return a + (self.sine * other - scaled(a, self.versine))


# Takes each row's partner and the matrices. Returns which rows were rotated, and the new matrices.
_Round = Callable[..., Sequence[Value]]


def _reordered(a: Value, positions: Value, axis: int) -> Value:
    return xp.take_along(a, xp.broadcast_to(positions, a.shape), axis)


def _rotations(
    partner: Value, own: Value, coupling: Value, negligible: Callable[[Value], Value]
) -> tuple[Value, _Rotations]:
    """Which rows need a rotation, and the rotations.

    Each diagonalises [[own, coupling], [conj(coupling), the partner's own]].
    """
    i, other = row_numbers(partner), _reordered(own, partner, -2)
    # Partners must agree to the last bit, or their two rows would not make a rotation.
    coupling = xp.where(i < partner, coupling, xp.conjugate(_reordered(coupling, partner, -2)))
    size, half_gap = abs(coupling), (own - other) * 0.5
    active = i.ne(partner) & (size > negligible(xp.sqrt(abs(own)) * xp.sqrt(abs(other))))
    reach = abs(half_gap) + abs(xp.make_complex(half_gap, size))
    reach = xp.where(xp.where(half_gap.eq(0), i < partner, half_gap > 0), reach, -reach)
    tangent = xp.where(active, divided(coupling, reach), 0)
    secant = xp.sqrt(1 + squared_magnitude(tangent))
    versine = squared_magnitude(tangent) / (secant * (1 + secant))
    return active, _Rotations(partner, divided(tangent, secant), versine)


def _sweep_until_converged(one_round: _Round, matrices: Sequence[Value]) -> tuple[Value, list[Value]]:
    """Returns which matrices of the batch did not converge in `_MAX_SWEEPS`, and the rotated matrices."""
    shape = (*matrices[0].shape[:-1], 1)
    size = shape[-2]

    def step(number: Value, rotated: Value, *matrices: Value) -> list[Value]:
        partner = number - xp.iota(shape, -2)
        active, *results = one_round(xp.where(partner < 0, partner + size, partner), *matrices)
        return [rotated | active, *results]

    def sweep(count: Value, _: Value, *matrices: Value) -> list[Value]:
        return [count + 1, *xp.for_loop(size, step, [xp.full(shape, False, BOOL), *matrices])]

    def unconverged(count: Value, rotated: Value, *_: Value) -> Value:
        return (count < _MAX_SWEEPS) & xp.reduce(Op.OR, rotated, range(rotated.rank))

    _, rotated, *results = xp.while_loop(
        unconverged, sweep, [xp.full((), 0, I32), xp.full(shape, True, BOOL), *matrices]
    )
    return xp.reduce(Op.OR, rotated, (-2, -1)), results


def _ascending(x: Value) -> Value:
    keys = xp.elementwise(Op.ORDER_KEY, x, dtype=unsigned(x.dtype.bits))
    return emit(Op.SORT_ORDER, (keys,), I32, x.shape)


def _normalised(a: Value) -> tuple[Value, Value]:
    scale = safe_scale(a, (-2, -1))
    return divided(a, xp.at(scale, None, None)), scale


def _failed(unconverged: Value, scale: Value) -> Value:
    return unconverged | ~xp.elementwise(Op.IS_FINITE, scale)


def eigh(a: Value, lower: bool) -> tuple[Value, Value, Value]:
    """Eigenvectors as columns, ascending eigenvalues, and whether that failed. Reads one triangle."""
    epsilon = float(np.finfo(a.dtype.numpy).eps)

    def one_round(partner: Value, a: Value, basis: Value) -> list[Value]:
        own, coupling = xp.at(xp.real(diagonal(a)), None), xp.take_along(a, partner, -1)
        active, rotate = _rotations(
            partner, own, coupling, lambda mean: xp.maximum(mean, epsilon) * (epsilon / 2)
        )
        cleared = column_numbers(a).eq(partner) & row_numbers(a).ne(partner)
        return [active, xp.where(cleared, 0, rotate.of_columns(rotate.of_rows(a))), rotate.of_rows(basis)]

    i, k = row_numbers(a), column_numbers(a)
    whole = xp.where(i > k if lower else i < k, a, adjoint(a))
    a, scale = _normalised(xp.where(i.eq(k), xp.convert(xp.real(a), a.dtype), whole))
    unconverged, (a, basis) = _sweep_until_converged(one_round, [a, identity(a.shape, a.dtype)])
    values = xp.real(diagonal(a))
    order = _ascending(values)
    vectors = adjoint(_reordered(basis, xp.at(order, None), -2))
    return vectors, xp.take_along(values, order, -1) * xp.at(scale, None), _failed(unconverged, scale)


def svd(a: Value, full: bool, with_vectors: bool = True) -> tuple[Value, Value, Value, Value]:
    """U, descending singular values, V*, and whether that failed. Rotates rows until they are orthogonal."""
    height, width = a.shape[-2:]
    if height > width:
        u, values, vh, failed = svd(transposed(a), full, with_vectors)
        return transposed(vh), values, transposed(u), failed
    epsilon = float(np.finfo(a.dtype.numpy).eps)
    # Rounding alone makes orthogonal rows overlap this much, relative to their lengths.
    tolerance = epsilon * max(2.0, width**0.25)

    def one_round(partner: Value, a: Value, *basis: Value) -> list[Value]:
        own = xp.at(xp.reduce(Op.ADD, squared_magnitude(a), -1), None)
        coupling = xp.at(xp.reduce(Op.ADD, a * xp.conjugate(_reordered(a, partner, -2)), -1), None)
        # A row that has shrunk to far below the rounding errors has no direction worth keeping.
        vanished = xp.minimum(own, _reordered(own, partner, -2)) < epsilon**4
        active, rotate = _rotations(
            partner, own, coupling, lambda mean: xp.where(vanished, np.inf, mean * tolerance)
        )
        return [active, *map(rotate.of_rows, (a, *basis))]

    a, scale = _normalised(a)
    start = identity((*a.shape[:-1], height), a.dtype)
    unconverged, (a, *basis) = _sweep_until_converged(one_round, [a, start] if with_vectors else [a])
    lengths = xp.sqrt(xp.reduce(Op.ADD, squared_magnitude(a), -1))
    order = _ascending(-lengths)
    u = adjoint(_reordered(basis[0], xp.at(order, None), -2)) if basis else start
    # Unlike dividing by the lengths, QR also gives directions for the rows that are zero or missing.
    packed, taus = qr(adjoint(_reordered(a, xp.at(order, None), -2)))
    flipped = xp.at(xp.real(diagonal(packed)) < 0, None, slice(None))
    vh = adjoint(form_q(packed, taus, width if full else height))
    values = xp.take_along(lengths, order, -1) * xp.at(scale, None)
    return xp.where(flipped, -u, u), values, vh, _failed(unconverged, scale)
