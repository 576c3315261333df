"""Householder QR, in LAPACK's packed form and with its signs."""

from __future__ import annotations

from jax_tenon.compiler.graph import array as xp
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.transforms.decompose.linalg.matrices import (
    column_numbers,
    columns,
    divided,
    identity,
    row_numbers,
    rows,
    safe_scale,
    squared_magnitude,
)


def qr(a: Value) -> tuple[Value, Value]:
    """R with the Householder vectors below its diagonal, and each reflector's scalar tau."""
    steps = min(a.shape[-2:])
    a, taus = xp.for_loop(steps, _householder_step, [a, xp.full((*a.shape[:-2], 1, steps), 0, a.dtype)])
    return a, xp.at(taus, 0, slice(None))


def _householder_step(j: Value, a: Value, taus: Value) -> list[Value]:
    column = columns(a, j)
    i = row_numbers(column)
    scale = xp.at(safe_scale(xp.where(i < j, 0, column), [-2]), None)
    x = divided(column, scale)
    head = rows(x, j)
    tail = xp.at(xp.reduce(Op.ADD, xp.where(i > j, squared_magnitude(x), 0), -2), None)
    clear = tail.eq(0) & xp.imag(head).eq(0)
    image = xp.copy_sign(xp.sqrt(squared_magnitude(head) + tail), -xp.real(head))
    gap = head - xp.convert(image, a.dtype)
    tau = xp.where(clear, 0, divided(-gap, image))
    vector = _householder_vector(xp.where(clear, 0, x / gap), j)
    on_diagonal = xp.where(clear, rows(column, j), xp.convert(image * scale, a.dtype))
    column = xp.where(i > j, vector, xp.where(i.eq(j), on_diagonal, column))
    k = column_numbers(a)
    reflected = xp.where((k > j) & (row_numbers(a) >= j), _reflect(a, vector, xp.conjugate(tau)), a)
    return [xp.where(k.eq(j), column, reflected), xp.where(column_numbers(taus).eq(j), tau, taus)]


def _householder_vector(column: Value, j: Value) -> Value:
    i = row_numbers(column)
    return xp.where(i > j, column, xp.convert(i.eq(j), column.dtype))


def _reflect(a: Value, vector: Value, tau: Value) -> Value:
    overlap = xp.at(xp.reduce(Op.ADD, xp.conjugate(vector) * a, -2), None, slice(None))
    return a - vector * (tau * overlap)


def form_q(packed: Value, taus: Value, width: int) -> Value:
    """The first `width` columns of Q, the product of the reflectors, as in LAPACK's orgqr."""
    count = taus.shape[-1]

    def apply(step: Value, q: Value, packed: Value, taus: Value) -> list[Value]:
        j = count - 1 - step
        return [_reflect(q, _householder_vector(columns(packed, j), j), columns(taus, j))]

    q = identity((*packed.shape[:-1], width), packed.dtype)
    return xp.for_loop(count, apply, [q], [packed, xp.at(taus, None, slice(None))])[0] if count else q
