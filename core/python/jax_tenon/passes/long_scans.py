"""Cuts a long scan into parts that run side by side, for devices that a few rows leave idle."""

from __future__ import annotations

from jax_tenon.graph import array as xp
from jax_tenon.graph.ir import Value
from jax_tenon.graph.ops import Op, identity
from jax_tenon.graph.rewrite import RuleTable

LONG_SCANS = RuleTable()

_PART = 2048
_LEAST_PARTS = 4
_MOST_ROWS = 256


@LONG_SCANS.on(Op.SCAN)
def scan_in_parts(value: Value) -> Value | None:
    (x,), (axis, reverse, op) = value.operands, value.attribute
    length = x.shape[axis]
    if length < _LEAST_PARTS * _PART or x.size > _MOST_ROWS * length:
        return None
    if x.dtype.is_narrow or x.dtype.is_complex:  # it comes here again, widened or split
        return None
    parts, neutral = -(-length // _PART), identity(op, x.dtype)
    padded = xp.pad_along(x, neutral, axis, 0, parts * _PART - length)
    shape = (*x.shape[:axis], parts, _PART, *x.shape[axis + 1 :])
    within = xp.scan(op, xp.reshape(padded, shape), axis + 1, reverse)
    through = xp.scan(op, xp.along(within, axis + 1, 0 if reverse else -1), axis, reverse)
    before = xp.pad_along(through, neutral, axis, *((-1, 1) if reverse else (1, -1)))
    others = [d for d in range(len(shape)) if d != axis + 1]
    whole = xp.elementwise(op, xp.broadcast_in(before, shape, others), within)
    return xp.along(xp.reshape(whole, padded.shape), axis, slice(length))
