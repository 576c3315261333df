"""Lowers every form of `ragged_dot` to one grouped GEMM, GROUPED_DOT."""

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


def ragged_dot(lhs: Value, rhs: Value, sizes: Value, numbers: Any, result: TensorType) -> Value:
    lhs_batch, rhs_batch, lhs_contracting, rhs_contracting, (ragged,), groups = dimension_numbers(numbers)
    axes = DotAxes(
        tuple(zip(lhs_batch, rhs_batch, strict=True)),
        tuple(zip(lhs_contracting, rhs_contracting, strict=True)),
    )
    if any(lhs.shape[i] != rhs.shape[j] for i, j in (*axes.batch, *axes.contracted)):
        raise InvalidProgramError("the shapes do not agree")
    if 0 in (lhs.size, rhs.size, math.prod(result.shape)):
        return a.full(result.shape, 0, result.dtype)
    if ragged in lhs_batch:
        return a.dot(lhs, rhs, axes, result.dtype)
    if ragged in lhs_contracting:
        return _ragged_k(lhs, rhs, sizes, axes, ragged, result)
    if [rhs.shape[d] for d in groups] != [sizes.shape[-1]]:
        raise InvalidProgramError("it needs one matrix for each group")
    return _ragged_m(lhs, rhs, sizes, axes, ragged, groups[0], result)


def dimension_numbers(attribute: Any) -> list[list[int]]:
    """The lists of `_NUMBERS`. A composite or custom call has all, in order; CHLO names the non-empty."""
    if isinstance(attribute, ir.ArrayAttr):
        return [[axes[i] for i in range(len(axes))] for axes in attribute]
    named = dict(re.findall(r"(\w+)_dimensions = \[(.*?)\]", str(attribute)))
    return [[int(d) for d in re.findall(r"\d+", named.get(name, ""))] for name in _NUMBERS]


def _side(pairs: Sequence[tuple[int, int]], side: int) -> list[int]:
    return [pair[side] for pair in pairs]


def _collapsed(x: Value, *runs: Sequence[int]) -> Value:
    """Transposes and reshapes `x`, so that each run of axes becomes one axis."""
    shape = [math.prod(x.shape[d] for d in run) for run in runs]
    return a.reshape(a.transpose(x, [d for run in runs for d in run]), shape)


def _group_offsets(sizes: Value, outer: Shape, length: int) -> Value:
    """The prefix sums of the group sizes, clamped to `length`, with shape [outer index, groups + 1]."""
    ends = a.minimum(a.scan(Op.ADD, a.convert(sizes, I32), -1), length)
    offsets = a.pad_along(ends, 0, -1, 1, 0)
    return a.flatten(a.broadcast_to(offsets, (*outer, offsets.shape[-1])), 0, len(outer))


def _flat_bounds(starts: Value, length: int, scale: int) -> Value:
    """The group bounds once the outer axes are collapsed into the ragged one.

    At each outer index, the last group extends to the end of the ragged axis.
    """
    flat = a.flatten((starts + a.iota(starts.shape, 0) * length) * scale, 0, 2)
    return a.pad_along(flat, starts.shape[0] * length * scale, 0, 0, 1)


def _ragged_m(
    lhs: Value, rhs: Value, sizes: Value, axes: DotAxes, ragged: int, group: int, result: TensorType
) -> Value:
    """M is ragged: [m, k] x [g, k, n] -> [m, n], where each group of lhs rows has its own rhs."""
    batch, free = _side(axes.batch, 0), a.free_axes(lhs, axes, 0)
    outer = batch + [d for d in free if d < ragged and sizes.rank > 1]
    inner = [d for d in free if d != ragged and d not in outer]
    m_axes, length = [*outer, ragged, *inner], lhs.shape[ragged]
    n_axes = [d for d in a.free_axes(rhs, axes, 1) if d != group]
    matrices = _collapsed(rhs, _side(axes.batch, 1), [], [group], _side(axes.contracted, 1), n_axes)
    # A negative size would make groups overlap. The running maximum gives shared rows to the first.
    offsets = a.scan(Op.MAX, _group_offsets(sizes, tuple(lhs.shape[d] for d in outer), length), 1)
    blocks, scale = offsets.shape[0], math.prod(lhs.shape[d] for d in inner)
    copies = (matrices.shape[0], blocks // matrices.shape[0], *matrices.shape[2:])
    matrices = a.flatten(a.broadcast_to(matrices, copies), 0, 3)
    bounds = (
        a.flatten(offsets, 0, 2) * scale
        if blocks == 1
        else _flat_bounds(a.at(offsets, slice(-1)), length, scale)
    )
    operands = _collapsed(lhs, m_axes, _side(axes.contracted, 0)), matrices, bounds
    out = emit(Op.GROUPED_DOT, operands, result.dtype, (operands[0].shape[0], copies[-1]), False)
    if blocks > 1:
        out = a.reshape(out, (blocks, length, scale * copies[-1]))
        in_a_group = a.iota(out.shape, 1) < a.broadcast_in(a.at(offsets, -1), out.shape, [0])
        out = a.where(in_a_group, out, 0)
    out = a.reshape(out, [*(lhs.shape[d] for d in m_axes), *(rhs.shape[d] for d in n_axes)])
    return a.transpose(out, [*map(m_axes.index, batch + free), *range(len(m_axes), out.rank)])


def _ragged_k(lhs: Value, rhs: Value, sizes: Value, axes: DotAxes, ragged: int, result: TensorType) -> Value:
    """K is ragged: [m, k] x [k, n] -> [g, m, n], where each group contracts its own range of K."""
    position = _side(axes.contracted, 0).index(ragged)
    before, own, after = (
        axes.contracted[:position],
        axes.contracted[position],
        axes.contracted[position + 1 :],
    )
    outer, inner = (axes.batch + before, after) if sizes.rank > 1 else (axes.batch, before + after)
    k_axes, length, groups = [*outer, own, *inner], lhs.shape[ragged], sizes.shape[-1]
    offsets = _group_offsets(sizes, tuple(lhs.shape[d] for d, _ in outer), length)
    blocks, scale = offsets.shape[0], math.prod(lhs.shape[d] for d, _ in inner)
    # With several outer indices, the tail of K past the last group is an extra group, dropped below.
    bounds = a.flatten(offsets, 0, 2) * scale if blocks == 1 else _flat_bounds(offsets, length, scale)
    lhs_matrix = _collapsed(lhs, a.free_axes(lhs, axes, 0), _side(k_axes, 0))
    rhs_matrix = _collapsed(rhs, _side(k_axes, 1), a.free_axes(rhs, axes, 1))
    shape = (bounds.size - 1, lhs_matrix.shape[0], rhs_matrix.shape[1])
    if blocks == 1:
        return a.reshape(
            emit(Op.GROUPED_DOT, (lhs_matrix, rhs_matrix, bounds), result.dtype, shape, True), result.shape
        )
    partials = emit(Op.GROUPED_DOT, (lhs_matrix, rhs_matrix, bounds), result.dtype.wide, shape, True)
    batches = math.prod(lhs.shape[d] for d, _ in axes.batch)
    partials = a.along(
        a.reshape(partials, (batches, blocks // batches, groups + 1, *shape[1:])), 2, slice(groups)
    )
    return a.reshape(a.convert(a.move_axis(a.reduce(Op.ADD, partials, 1), 1, 0), result.dtype), result.shape)
