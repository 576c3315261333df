"""Lowers collectives to those of the runtime, which can sum a few types and otherwise only moves bytes."""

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

# Lists of ranks that together name each device once. A rank is replica * partitions + partition.
ReplicaGroups: TypeAlias = Sequence[Sequence[int]]
# Reduces an array along axis 0.
Reducer: TypeAlias = Callable[[Value], Value]

TARGET = "tenon.collective"
_RUNTIME_SUM_TYPES = frozenset({"float32", "float64", "int32", "uint32", "int64", "uint64"})
# Up to this size, one all-gather is faster than a reduce-scatter and an all-gather, which move less.
_MAX_GATHERED_BYTES = 16 << 10


def _runtime_collective(
    kind: str, operands: Sequence[Value], result: TensorType, groups: ReplicaGroups, **more: object
) -> Value:
    """A custom call that the runtime executes as a collective step."""
    attributes = {
        "kind": kind.encode(),
        "groups": np.array(groups, np.int32).ravel(),
        "group_size": np.int32(len(groups[0])),
        **more,
    }
    types = tuple(x.type for x in operands)
    operand_orders, result_orders = (
        tuple(tuple(range(len(t.shape))) for t in each) for each in (types, [result])
    )
    return emit_tuple(
        Op.CUSTOM_CALL,
        operands,
        [result],
        Call(TARGET, attributes, types, (result,), operand_orders, result_orders),
    )[0]


def rank(devices: int) -> Value:
    """The rank of the device that runs the program."""
    if devices == 1:
        return a.full((), 0, I32)
    return _runtime_collective("rank", (), TensorType(I32, ()), [range(devices)])


def _split(x: Value, axis: int, parts: int) -> Value:
    """Splits an axis into equal parts, stacked along a new axis 0."""
    shape = (*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :])
    return a.move_axis(a.reshape(x, shape), axis, 0)


def _concatenated(parts: Value, axis: int) -> Value:
    """The inverse of `_split`."""
    return a.flatten(a.move_axis(parts, 0, axis), axis, axis + 2)


def _gather_stacked(x: Value, groups: ReplicaGroups, **more: object) -> Value:
    """An all-gather along a new axis 0."""
    shape: Shape = (len(groups[0]), *x.shape)
    if shape[0] == 1 or not x.size:
        return a.broadcast_to(x, shape)
    return _runtime_collective("all_gather", [x], TensorType(x.dtype, shape), groups, **more)


def _exchange(parts: Value, groups: ReplicaGroups) -> Value:
    """An all-to-all along axis 0."""
    return (
        parts
        if len(groups[0]) == 1 or not parts.size
        else _runtime_collective("all_to_all", [parts], parts.type, groups)
    )


def all_gather(x: Value, axis: int, groups: ReplicaGroups) -> Value:
    return _concatenated(_gather_stacked(x, groups), axis)


def all_to_all(x: Value, split_axis: int, concat_axis: int, groups: ReplicaGroups) -> Value:
    return _concatenated(_exchange(_split(x, split_axis, len(groups[0])), groups), concat_axis)


def _all_reduce_uneven_groups(x: Value, groups: ReplicaGroups, reducer: Reducer) -> Value:
    """The runtime needs groups of one size, so gather from all ranks, reduce each group, and pick ours."""
    group_of = {member: number for number, group in enumerate(groups) for member in group}
    devices = len(group_of)
    stack = _gather_stacked(x, [range(devices)])
    results = a.stack(
        [reducer(a.stack([a.along(stack, 0, member) for member in group], 0)) for group in groups], 0
    )
    numbers = a.constant(np.array([group_of[member] for member in range(devices)], np.int32), I32)
    own = a.reshape(a.dynamic_slice(numbers, [rank(devices)], (1,)), ())
    return a.reshape(a.dynamic_slice(results, [own, *[0] * x.rank], (1, *x.shape)), x.shape)


def _runtime_can_sum(x: Value, groups: ReplicaGroups) -> bool:
    """The runtime sums a whole group in one accumulator, so a large group would round too much."""
    return x.dtype.name in _RUNTIME_SUM_TYPES and len(groups[0]) <= BLOCK_TERMS


def all_reduce(x: Value, groups: ReplicaGroups, reducer: Reducer, is_sum: bool) -> Value:
    """all_reduce(x)  ->  the runtime's sum, reduce(all_gather(x)), or all_gather(reduce_scatter(x))."""
    if x.size and len(set(map(len, groups))) > 1:
        return _all_reduce_uneven_groups(x, groups, reducer)
    members = len(groups[0])
    if members == 1 or not x.size:
        return x
    if is_sum and _runtime_can_sum(x, groups):
        return _runtime_collective("all_reduce", [x], x.type, groups)
    if x.size * x.dtype.size <= _MAX_GATHERED_BYTES:
        return reducer(_gather_stacked(x, groups, part_of=b"all_reduce"))
    flat = a.reshape(x, (x.size,))
    padded = a.concatenate([flat, a.broadcast_to(a.at(flat, 0), (-x.size % members,))], 0)
    whole = all_gather(reduce_scatter(padded, 0, groups, reducer, is_sum), 0, groups)
    return a.reshape(a.at(whole, slice(x.size)), x.shape)


def reduce_scatter(x: Value, axis: int, groups: ReplicaGroups, reducer: Reducer, is_sum: bool) -> Value:
    """reduce_scatter(x)  ->  the runtime's sum, or reduce(all_to_all(x))."""
    parts = _split(x, axis, len(groups[0]))
    if len(groups[0]) == 1 or not x.size:
        return a.along(parts, 0, 0)
    if is_sum and _runtime_can_sum(x, groups):
        return _runtime_collective("reduce_scatter", [parts], TensorType(x.dtype, parts.shape[1:]), groups)
    return reducer(_exchange(parts, groups))


def reduce_product(x: Value, groups: ReplicaGroups, scatter_axis: int | None = None) -> Value:
    """An all-reduce or reduce-scatter of floats by MUL, done on mantissas and exponents.

    One device's partial product may overflow although the whole does not, so a local reduction by
    MUL that feeds the collective is redone in that form too.
    """
    axes: Shape = ()
    factors, reduction = x, x.operands[0] if x.op is Op.RESULT else x
    is_product = reduction.op is Op.REDUCE and a.monoid_of(reduction.regions[0]) is Op.MUL
    if is_product and reduction.operands[1].splat == 1:
        factors, axes = reduction.operands[0], reduction.axes
    mantissas, exponents = (
        _gather_stacked(y, groups)
        if scatter_axis is None
        else _exchange(_split(y, scatter_axis, len(groups[0])), groups)
        for y in scaled_product(a.convert(factors, x.dtype.wide), axes)
    )
    mantissa, exponent = scaled_product(mantissas, (0,))
    return a.convert(ldexp(mantissa, exponent + a.reduce(Op.ADD, exponents, 0)), x.dtype)


def permute(x: Value, groups: ReplicaGroups, source_of: Mapping[int, int]) -> Value:
    """A collective permute: rank r receives the `x` of source_of[r], or zeros. Sources may repeat."""
    if not source_of or not x.size:
        return a.full(x.shape, 0, x.dtype)
    if len(groups[0]) == 1 and len(source_of) == len(groups):
        return x
    member = {rank: position for group in groups for position, rank in enumerate(group)}
    sources = [member[source_of[rank]] if rank in source_of else -1 for rank in range(len(member))]
    return _runtime_collective("permute", [x], x.type, groups, sources=np.array(sources, np.int32))


def ragged_all_to_all(
    x: Value, output: Value, starts: Value, sizes: Value, targets: Value, groups: ReplicaGroups
) -> Value:
    """Sends sizes[i] rows from starts[i] in `x` to targets[i] in a peer's `output`.

    The entries i are divided evenly among the ranks of the replica group, in order.
    """
    if not (x.size and output.size and sizes.size):
        return output
    row_bytes = x.size // x.shape[0] * x.dtype.size
    table = a.stack([a.convert(column, I64) * row_bytes for column in (starts, targets, sizes)], 1)
    return _runtime_collective("ragged_all_to_all", [x, output, table], output.type, groups)
