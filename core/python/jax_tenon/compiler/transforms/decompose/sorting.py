"""Sorts become a permutation and gathers. A comparator that compares keys becomes a sort of integers."""

from __future__ import annotations

from collections.abc import Sequence

from jax_tenon.api.errors import UnsupportedError
from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import emit
from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.scalars import is_elementwise, spread
from jax_tenon.compiler.graph.types import I32, U32, U64, unsigned
from jax_tenon.compiler.transforms.decompose.table import decomposes


def _order_key(x: Value) -> Value:
    return a.elementwise(Op.ORDER_KEY, x, dtype=unsigned(max(8, x.dtype.bits)))


def _at_least_32_bits(key: Value) -> Value:
    return key if key.dtype is U64 else a.convert(key, U32)


def _mirrors(left: Value, right: Value, seen: set[tuple[Value, Value]]) -> bool:
    """Whether `right` does with the second elements what `left` does with the first."""
    if (left, right) in seen:
        return True
    seen.add((left, right))
    if left.op is Op.PARAMETER:
        return right.op is Op.PARAMETER and left.attribute % 2 == 0 and right.attribute == left.attribute + 1
    same = (left.op, left.dtype, left.attribute) == (right.op, right.dtype, right.attribute)
    return same and all(_mirrors(x, y, seen) for x, y in zip(left.operands, right.operands, strict=True))


def _keys(less: Value) -> list[tuple[Value, bool]] | None:
    """The (key, descending) pairs that a comparison orders by, most significant first."""
    if less.op is Op.LT and not less.operands[0].dtype.is_float and not less.operands[0].dtype.is_complex:
        left, right = less.operands
        if _mirrors(left, right, set()):
            return [(left, False)]
        return [(left, True)] if _mirrors(right, left, set()) else None
    if less.op is Op.OR and less.operands[0].op is Op.LT and less.operands[1].op is Op.AND:
        first, (tie, rest) = less.operands[0], less.operands[1].operands
        if tie.op is Op.EQ and set(tie.operands) == set(first.operands):
            major, minor = _keys(first), _keys(rest)
            return major + minor if major and minor else None
    return None


def _require_countable(x: Value) -> None:
    if x.shape[-1] > I32.limits[1]:
        raise UnsupportedError(
            f"Tenon does not support sorting {x.shape[-1]} elements: the limit is 2^31 - 1"
        )


def _permutation(arrays: Sequence[Value], comparator: Graph) -> Value:
    shape = arrays[0].shape
    found = _keys(comparator.results[0]) if is_elementwise(comparator) else None
    if found is None:
        return emit(Op.SORT_ORDER, arrays, I32, shape, None, (comparator,))
    values = spread(comparator, [x for x in arrays for _ in range(2)], shape)
    order = None
    for scalar, descending in reversed(found):
        key = _at_least_32_bits(_order_key(values[scalar]))
        key = ~key if descending else key
        step = emit(Op.SORT_ORDER, [key if order is None else a.take_along(key, order, -1)], I32, shape)
        order = step if order is None else a.take_along(order, step, -1)
    assert order is not None
    return order


@decomposes(Op.SORT)
def sort(value: Value) -> list[Value]:
    axis, (comparator,) = value.attribute, value.regions
    if value.operands[0].shape[axis] == 1:
        return list(value.operands)
    arrays = [a.move_axis(x, axis, -1) for x in value.operands]
    x, less = arrays[0], comparator.results[0]
    _require_countable(x)
    if (
        less.op is Op.LT
        and less.operands == comparator.parameters
        and x.dtype.is_integer
        and x.dtype.bits >= 32
    ):
        bias = x.dtype.limits[0]
        keys = a.bitcast(x ^ bias, unsigned(x.dtype.bits))
        results = [a.bitcast(emit(Op.SORT_KEYS, [keys], *keys.type), x.dtype) ^ bias]
    else:
        order = _permutation(arrays, comparator)
        results = [a.take_along(x, order, -1) for x in arrays]
    return [a.move_axis(x, -1, axis) for x in results]


@decomposes(Op.TOP_K)
def top_k(value: Value) -> list[Value]:
    (x,) = value.operands
    _require_countable(x)
    order = emit(Op.SORT_ORDER, [~_at_least_32_bits(_order_key(x))], I32, value.types[0].shape)
    return [a.take_along(x, order, -1), a.convert(order, value.types[1].dtype)]
