"""Folds views, reshapes, pads and indexing into each other."""

from __future__ import annotations

import math

import numpy as np

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import emit
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op, Pairs, Shape, Window
from jax_tenon.compiler.graph.rewrite import RuleTable
from jax_tenon.compiler.graph.scalars import is_elementwise, spread

RULES = RuleTable()
_LARGEST_FOLDED = 256


def _tidy(terms: list[tuple[int, int]] | Pairs, shape: Shape) -> Pairs:
    steps: dict[int, int] = {}
    for axis, step in terms:
        steps[axis] = steps.get(axis, 0) + step
    return tuple(sorted((axis, step) for axis, step in steps.items() if step and shape[axis] > 1))


def _is_identity(window: Window, shape: Shape, source: Shape) -> bool:
    plain = all(t == ((d, 1),) or (not t and source[d] == 1) for d, t in enumerate(window.terms))
    return shape == source and plain and not any(window.offsets) and not window.dynamic


def _span(window: Window, d: int, shape: Shape) -> tuple[int, int]:
    reach = [step * (shape[axis] - 1) for axis, step in window.terms[d]]
    return window.offsets[d] + sum(min(r, 0) for r in reach), window.offsets[d] + sum(
        max(r, 0) for r in reach
    )


@RULES.on(Op.VIEW, Op.RESHAPE, Op.GATHER)
def of_splat(value: Value) -> Value | None:
    x = value.operands[0]
    return None if x.splat is None else emit(Op.CONSTANT, (), x.dtype, value.shape, x.attribute)


@RULES.on(Op.VIEW)
def canonical_view(value: Value) -> Value | None:
    """Looks through other views, and into the one part of a concatenation that the view lies in."""
    (x,), shape = value.operands, value.shape
    window = value.attribute._replace(terms=tuple(_tidy(t, shape) for t in value.window.terms))
    while not _is_identity(window, shape, x.shape):
        if x.op is Op.VIEW:
            x, window = x.operands[0], _composed(window, x.attribute, shape)
        elif x.op is Op.CONCATENATE and (found := _within_part(x, window, shape)):
            x, window = found
        else:
            return None if x is value.operands[0] and window == value.attribute else a.view(x, shape, window)
    return x


def _composed(outer: Window, inner: Window, shape: Shape) -> Window:
    pairs = zip(inner.offsets, inner.terms, strict=True)
    offsets = tuple(offset + sum(step * outer.offsets[d] for d, step in terms) for offset, terms in pairs)
    nested = ([(axis, step * s) for d, s in terms for axis, step in outer.terms[d]] for terms in inner.terms)
    return Window(offsets, tuple(_tidy(terms, shape) for terms in nested))


def _within_part(whole: Value, window: Window, shape: Shape) -> tuple[Value, Window] | None:
    axis, start = whole.attribute, 0
    low, high = _span(window, axis, shape)
    for part in whole.operands:
        if start <= low and high < start + part.shape[axis]:
            return part, window._replace(
                offsets=tuple(o - start * (d == axis) for d, o in enumerate(window.offsets))
            )
        start += part.shape[axis]
    return None


@RULES.on(Op.VIEW)
def view_of_constant(value: Value) -> Value | None:
    (x,), window = value.operands, value.attribute
    if x.op is Op.CONSTANT and (value.size <= min(x.size, _LARGEST_FOLDED) or not any(window.terms)):
        grid = np.indices(value.shape, sparse=True) if any(window.terms) else ()
        keys = tuple(
            o + sum(grid[d] * s for d, s in t) for o, t in zip(window.offsets, window.terms, strict=True)
        )
        picked = x.literal.array[keys]
        return a.broadcast_to(a.constant(picked, x.dtype), value.shape)
    return None


@RULES.on(Op.RESHAPE)
def reshape_as_view(value: Value) -> Value | None:
    """A reshape that merges no axes is affine."""
    (x,) = value.operands
    if value.attribute is not None:  # a barrier
        return None
    if x.op is Op.RESHAPE and x.attribute is None:
        return a.reshape(x.operands[0], value.shape)
    if x.op is Op.CONSTANT:
        return a.constant(x.literal.array.reshape(value.shape), x.dtype)
    terms, axis = [], 0
    for size in x.shape:
        term = []
        while size > 1:
            if size % value.shape[axis]:
                return None
            size //= value.shape[axis]
            term.append((axis, size))
            axis += 1
        terms.append(tuple(term))
    return a.view(x, value.shape, Window((0,) * x.rank, tuple(terms)))


@RULES.on(Op.PAD)
def pad_that_adds_nothing(value: Value) -> Value | None:
    x, filler = value.operands
    if x.splat is not None and filler.splat is not None and x.attribute == filler.attribute:
        return a.broadcast_to(filler, value.shape)
    config = list(zip(value.attribute, x.shape, strict=True))
    if any(low > 0 or high > 0 or (gap and n > 1) for (low, high, gap), n in config):
        return None
    return a.at(x, *(slice(-low, n + high) for (low, high, _), n in config))


@RULES.on(Op.CONCATENATE)
def concatenate_constants(value: Value) -> Value | None:
    if value.size > _LARGEST_FOLDED or any(part.op is not Op.CONSTANT for part in value.operands):
        return None
    parts = [np.broadcast_to(part.literal.array, part.shape) for part in value.operands]
    return a.constant(np.concatenate(parts, value.attribute), value.dtype)


@RULES.on(Op.CONCATENATE)
def concatenate_both_ends_at_once(value: Value) -> Value | None:
    """Padding by reflection adds one end and then the other, which would copy the middle twice."""
    axis = value.attribute
    nested = (x.operands if x.op is Op.CONCATENATE and x.attribute == axis else (x,) for x in value.operands)
    parts = [part for group in nested for part in group]
    return a.concatenate(parts, axis) if len(value.operands) < len(parts) == 3 else None


@RULES.on(Op.IOTA)
def single_iota(value: Value) -> Value | None:
    return a.full(value.shape, 0, value.dtype) if value.shape[value.attribute] == 1 else None


@RULES.on(Op.GATHER, Op.SCATTER)
def known_starts(value: Value) -> Value | None:
    window: Window = value.attribute
    fixed = len(value.operands) - len(window.dynamic)
    offsets, dynamic, starts = list(window.offsets), [], []
    for (d, limit), start in zip(window.dynamic, value.operands[fixed:], strict=True):
        if start.splat is not None or limit == 0:
            offsets[d] += min(max(int(start.splat or 0), 0), limit)
        else:
            dynamic.append((d, limit))
            starts.append(start)
    known = window._replace(offsets=tuple(offsets), dynamic=tuple(dynamic))
    if value.op is Op.GATHER and not dynamic:
        return a.view(value.operands[0], value.shape, known)
    if known == window:
        return None
    return emit(value.op, (*value.operands[:fixed], *starts), *value.type, known, value.regions)


@RULES.on(Op.SCATTER)
def whole_update(value: Value) -> Value | None:
    x, updates, keep = value.operands[:3]
    if value.regions or not _is_identity(value.attribute, updates.shape, x.shape):
        return None
    return a.where(keep, updates, x)


@RULES.on(Op.SCATTER)
def one_update_for_each_row(value: Value) -> Value | None:
    """Into a constant array, such as the gradient of picking one label a row. As a comparison it fuses."""
    x, updates, keep, *starts = value.operands
    window: Window = value.attribute
    if (
        x.splat is None
        or len(starts) != 1
        or any(window.offsets)
        or not all(map(is_elementwise, value.regions))
    ):
        return None
    ((axis, limit),) = window.dynamic
    terms = [_tidy(t, updates.shape) for t in window.terms]
    rows = {t[0][0]: d for d, t in enumerate(terms) if len(t) == 1 and t[0][1] == 1 and d != axis}
    if terms[axis] or limit != x.shape[axis] - 1 or limit > starts[0].dtype.limits[1]:
        return None
    if not math.prod(updates.shape[d] for d in rows) == updates.size == x.size // x.shape[axis]:
        return None
    spreading = Window(
        (0,) * updates.rank, tuple(((rows[d], 1),) if d in rows else () for d in range(updates.rank))
    )
    start = a.minimum(a.maximum(starts[0], 0), limit)
    new, kept, start = (a.view(v, x.shape, spreading) for v in (updates, keep, start))
    for region in value.regions:
        new = spread(region, [x, new], x.shape)[region.results[0]]
    return a.where(kept & a.iota(x.shape, axis, start.dtype).eq(start), new, x)


def keeps_order(value: Value) -> bool:
    """Whether the value has all its operand's elements, in the same row-major order."""
    if value.op is not Op.VIEW:
        return value.op is Op.RESHAPE
    x = value.operands[0]
    strides = [0] * value.rank
    for d, terms in enumerate(value.window.terms):
        for axis, step in terms:
            strides[axis] += step * math.prod(x.shape[d + 1 :])
    dense = (strides[d] == math.prod(value.shape[d + 1 :]) for d in range(value.rank) if value.shape[d] > 1)
    return value.size == x.size and all(dense)
