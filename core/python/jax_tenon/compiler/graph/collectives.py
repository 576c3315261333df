"""Exchanges between devices, in terms of the few that the core does. It sums, and otherwise moves bytes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import emit_tuple
from jax_tenon.compiler.graph.floats import ldexp, scaled_product
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Call, Op, Shape, TensorType
from jax_tenon.compiler.graph.rounding import BLOCK_TERMS
from jax_tenon.compiler.graph.types import I32, I64

# Ranks, in groups of one size that name each device once. A rank is replica * partitions + partition.
Groups: TypeAlias = Sequence[Sequence[int]]
# Folds an array along its first axis.
Fold: TypeAlias = Callable[[Value], Value]

TARGET = "tenon.collective"
_SUMMED_BY_CORE = frozenset({"float32", "float64", "int32", "uint32", "int64", "uint64"})
# Up to this size, a reduction is quicker as one exchange than as two that move less.
_GATHERED_BYTES = 16 << 10


def _step(kind: str, operands: Sequence[Value], result: TensorType, groups: Groups, **more: object) -> Value:
    attributes = {
        "kind": kind.encode(),
        "groups": np.array(groups, np.int32).ravel(),
        "group_size": np.int32(len(groups[0])),
        **more,
    }
    types = tuple(x.type for x in operands)
    given, returned = (tuple(tuple(range(len(t.shape))) for t in each) for each in (types, [result]))
    return emit_tuple(
        Op.CUSTOM_CALL, operands, [result], Call(TARGET, attributes, types, (result,), given, returned)
    )[0]


def rank(devices: int) -> Value:
    if devices == 1:
        return a.full((), 0, I32)
    return _step("rank", (), TensorType(I32, ()), [range(devices)])


def _split(x: Value, axis: int, parts: int) -> Value:
    """With a new first axis that counts the parts."""
    shape = (*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :])
    return a.move_axis(a.reshape(x, shape), axis, 0)


def _joined(parts: Value, axis: int) -> Value:
    return a.flatten(a.move_axis(parts, 0, axis), axis, axis + 2)


def _stacked(x: Value, groups: Groups) -> Value:
    shape: Shape = (len(groups[0]), *x.shape)
    if shape[0] == 1 or not x.size:
        return a.broadcast_to(x, shape)
    return _step("all_gather", [x], TensorType(x.dtype, shape), groups)


def _swapped(parts: Value, groups: Groups) -> Value:
    return (
        parts if len(groups[0]) == 1 or not parts.size else _step("all_to_all", [parts], parts.type, groups)
    )


def all_gather(x: Value, axis: int, groups: Groups) -> Value:
    return _joined(_stacked(x, groups), axis)


def all_to_all(x: Value, split_axis: int, joined_axis: int, groups: Groups) -> Value:
    return _joined(_swapped(_split(x, split_axis, len(groups[0])), groups), joined_axis)


def _reduce_unevenly(x: Value, groups: Groups, fold: Fold) -> Value:
    """The core's groups have one size, so each device gets every operand and picks its group's result."""
    group_of = {member: number for number, group in enumerate(groups) for member in group}
    devices = len(group_of)
    stack = _stacked(x, [range(devices)])
    totals = a.stack(
        [fold(a.stack([a.along(stack, 0, member) for member in group], 0)) for group in groups], 0
    )
    numbers = a.constant(np.array([group_of[member] for member in range(devices)], np.int32), I32)
    own = a.reshape(a.dynamic_slice(numbers, [rank(devices)], (1,)), ())
    return a.reshape(a.dynamic_slice(totals, [own, *[0] * x.rank], (1, *x.shape)), x.shape)


def _core_sums(x: Value, groups: Groups) -> bool:
    """It has one accumulator for all the members."""
    return x.dtype.name in _SUMMED_BY_CORE and len(groups[0]) <= BLOCK_TERMS


def all_reduce(x: Value, groups: Groups, fold: Fold, is_sum: bool) -> Value:
    if x.size and len(set(map(len, groups))) > 1:
        return _reduce_unevenly(x, groups, fold)
    members = len(groups[0])
    if members == 1 or not x.size:
        return x
    if is_sum and _core_sums(x, groups):
        return _step("all_reduce", [x], x.type, groups)
    if x.size * x.dtype.size <= _GATHERED_BYTES:
        return fold(_stacked(x, groups))
    flat = a.reshape(x, (x.size,))
    padded = a.concatenate([flat, a.broadcast_to(a.at(flat, 0), (-x.size % members,))], 0)
    whole = all_gather(reduce_scatter(padded, 0, groups, fold, is_sum), 0, groups)
    return a.reshape(a.at(whole, slice(x.size)), x.shape)


def reduce_scatter(x: Value, axis: int, groups: Groups, fold: Fold, is_sum: bool) -> Value:
    parts = _split(x, axis, len(groups[0]))
    if len(groups[0]) == 1 or not x.size:
        return a.along(parts, 0, 0)
    if is_sum and _core_sums(x, groups):
        return _step("reduce_scatter", [parts], TensorType(x.dtype, parts.shape[1:]), groups)
    return fold(_swapped(parts, groups))


def multiply(x: Value, groups: Groups, scatter_axis: int | None = None) -> Value:
    """An all-reduce or reduce-scatter of floats, which may be partial products that would overflow alone."""
    factors, axes, reduction = x, (), x.operands[0] if x.op is Op.RESULT else x
    is_product = reduction.op is Op.REDUCE and a.monoid_of(reduction.regions[0]) is Op.MUL
    if is_product and reduction.operands[1].splat == 1:
        factors, axes = reduction.operands[0], reduction.attribute
    mantissas, exponents = (
        _stacked(y, groups)
        if scatter_axis is None
        else _swapped(_split(y, scatter_axis, len(groups[0])), groups)
        for y in scaled_product(a.convert(factors, x.dtype.wide), axes)
    )
    mantissa, exponent = scaled_product(mantissas, (0,))
    return a.convert(ldexp(mantissa, exponent + a.reduce(Op.ADD, exponents, 0)), x.dtype)


def permute(x: Value, groups: Groups, source_of: Mapping[int, int]) -> Value:
    """Each rank gets the `x` of another in its group, or zeros. Several may have one source."""
    if not source_of or not x.size:
        return a.full(x.shape, 0, x.dtype)
    if len(groups[0]) == 1 and len(source_of) == len(groups):
        return x
    member = {rank: position for group in groups for position, rank in enumerate(group)}
    sources = [member[source_of[rank]] if rank in source_of else -1 for rank in range(len(member))]
    return _step("permute", [x], x.type, groups, sources=np.array(sources, np.int32))


def ragged_all_to_all(
    x: Value, output: Value, starts: Value, sizes: Value, targets: Value, groups: Groups
) -> Value:
    """Sends sizes[i] rows from starts[i] to targets[i] of a member. Each has as many consecutive i."""
    if not (x.size and output.size and sizes.size):
        return output
    row_bytes = x.size // x.shape[0] * x.dtype.size
    table = a.stack([a.convert(column, I64) * row_bytes for column in (starts, targets, sizes)], 1)
    return _step("ragged_all_to_all", [x, output, table], output.type, groups)
