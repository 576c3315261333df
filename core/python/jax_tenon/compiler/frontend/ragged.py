"""Every form of `ragged_dot` as one grouped product."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir

from jax_tenon.api.errors import InvalidProgramError
from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import emit
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import DotAxes, Op, Shape, TensorType
from jax_tenon.compiler.graph.types import I32

_NUMBERS = ("lhs_batching", "rhs_batching", "lhs_contracting", "rhs_contracting", "lhs_ragged", "rhs_group")


def ragged_dot(left: Value, right: Value, sizes: Value, numbers: Any, result: TensorType) -> Value:
    left_batch, right_batch, left_sum, right_sum, (ragged,), groups = dimension_numbers(numbers)
    axes = DotAxes(
        tuple(zip(left_batch, right_batch, strict=True)), tuple(zip(left_sum, right_sum, strict=True))
    )
    if any(left.shape[i] != right.shape[j] for i, j in (*axes.batch, *axes.contracted)):
        raise InvalidProgramError("the shapes do not agree")
    if 0 in (left.size, right.size, math.prod(result.shape)):
        return a.full(result.shape, 0, result.dtype)
    if ragged in left_batch:
        return a.dot(left, right, axes, result.dtype)
    if ragged in left_sum:
        return _split_sum(left, right, sizes, axes, ragged, result)
    if [right.shape[d] for d in groups] != [sizes.shape[-1]]:
        raise InvalidProgramError("it needs one matrix for each group")
    return _split_rows(left, right, sizes, axes, ragged, groups[0], result)


def dimension_numbers(attribute: Any) -> list[list[int]]:
    """A composite or a custom call lists them in order. The CHLO op names those that are not empty."""
    if isinstance(attribute, ir.ArrayAttr):
        return [[axes[i] for i in range(len(axes))] for axes in attribute]
    named = dict(re.findall(r"(\w+)_dimensions = \[(.*?)\]", str(attribute)))
    return [[int(d) for d in re.findall(r"\d+", named.get(name, ""))] for name in _NUMBERS]


def _side(pairs: Sequence[tuple[int, int]], side: int) -> list[int]:
    return [pair[side] for pair in pairs]


def _merged(x: Value, *runs: Sequence[int]) -> Value:
    """Makes one axis of each run of axes."""
    shape = [math.prod(x.shape[d] for d in run) for run in runs]
    return a.reshape(a.transpose(x, [d for run in runs for d in run]), shape)


def _edges(sizes: Value, outer: Shape, length: int) -> Value:
    """Where the groups begin and end along the ragged axis, as [outer position, group + 1]."""
    ends = a.minimum(a.scan(Op.ADD, a.convert(sizes, I32), -1), length)
    edges = a.pad_along(ends, 0, -1, 1, 0)
    return a.flatten(a.broadcast_to(edges, (*outer, edges.shape[-1])), 0, len(outer))


def _end_to_end(starts: Value, length: int, scale: int) -> Value:
    """The bounds when the outer positions follow each other, and each one's last group runs to its end."""
    flat = a.flatten((starts + a.iota(starts.shape, 0) * length) * scale, 0, 2)
    return a.pad_along(flat, starts.shape[0] * length * scale, 0, 0, 1)


def _split_rows(
    left: Value, right: Value, sizes: Value, axes: DotAxes, ragged: int, group: int, result: TensorType
) -> Value:
    """Each group of rows meets a matrix of its own."""
    batch, free = _side(axes.batch, 0), a.free_axes(left, axes, 0)
    outer = batch + [d for d in free if d < ragged and sizes.rank > 1]
    inner = [d for d in free if d != ragged and d not in outer]
    rows, length = [*outer, ragged, *inner], left.shape[ragged]
    columns = [d for d in a.free_axes(right, axes, 1) if d != group]
    matrices = _merged(right, _side(axes.batch, 1), [], [group], _side(axes.contracted, 1), columns)
    # After a negative size, groups would share rows. The first of them keeps those.
    edges = a.scan(Op.MAX, _edges(sizes, tuple(left.shape[d] for d in outer), length), 1)
    blocks, scale = edges.shape[0], math.prod(left.shape[d] for d in inner)
    copies = (matrices.shape[0], blocks // matrices.shape[0], *matrices.shape[2:])
    matrices = a.flatten(a.broadcast_to(matrices, copies), 0, 3)
    bounds = (
        a.flatten(edges, 0, 2) * scale if blocks == 1 else _end_to_end(a.at(edges, slice(-1)), length, scale)
    )
    operands = _merged(left, rows, _side(axes.contracted, 0)), matrices, bounds
    product = emit(Op.GROUPED_DOT, operands, result.dtype, (operands[0].shape[0], copies[-1]), False)
    if blocks > 1:
        product = a.reshape(product, (blocks, length, scale * copies[-1]))
        in_a_group = a.iota(product.shape, 1) < a.broadcast_in(a.at(edges, -1), product.shape, [0])
        product = a.where(in_a_group, product, 0)
    product = a.reshape(product, [*(left.shape[d] for d in rows), *(right.shape[d] for d in columns)])
    return a.transpose(product, [*map(rows.index, batch + free), *range(len(rows), product.rank)])


def _split_sum(
    left: Value, right: Value, sizes: Value, axes: DotAxes, ragged: int, result: TensorType
) -> Value:
    """Each group of terms has a sum of its own."""
    position = _side(axes.contracted, 0).index(ragged)
    before, own, after = (
        axes.contracted[:position],
        axes.contracted[position],
        axes.contracted[position + 1 :],
    )
    outer, inner = (axes.batch + before, after) if sizes.rank > 1 else (axes.batch, before + after)
    terms, length, groups = [*outer, own, *inner], left.shape[ragged], sizes.shape[-1]
    edges = _edges(sizes, tuple(left.shape[d] for d, _ in outer), length)
    blocks, scale = edges.shape[0], math.prod(left.shape[d] for d, _ in inner)
    # With several outer positions, what is in no group forms one more, which is dropped.
    bounds = a.flatten(edges, 0, 2) * scale if blocks == 1 else _end_to_end(edges, length, scale)
    rows = _merged(left, a.free_axes(left, axes, 0), _side(terms, 0))
    columns = _merged(right, _side(terms, 1), a.free_axes(right, axes, 1))
    shape = (bounds.size - 1, rows.shape[0], columns.shape[1])
    if blocks == 1:
        return a.reshape(
            emit(Op.GROUPED_DOT, (rows, columns, bounds), result.dtype, shape, True), result.shape
        )
    sums = emit(Op.GROUPED_DOT, (rows, columns, bounds), result.dtype.wide, shape, True)
    batches = math.prod(left.shape[d] for d, _ in axes.batch)
    sums = a.along(a.reshape(sums, (batches, blocks // batches, groups + 1, *shape[1:])), 2, slice(groups))
    return a.reshape(a.convert(a.move_axis(a.reduce(Op.ADD, sums, 1), 1, 0), result.dtype), result.shape)
