"""Readers of products, convolutions, transforms and factorisations.

Every product is computed in at least its operands' type, which satisfies any `precision`.
"""

from __future__ import annotations

import math
import re
from typing import Any

from jaxlib.mlir.dialects import stablehlo

from jax_tenon.errors import UnsupportedError
from jax_tenon.frontend.attributes import choice, flag, integers, padding
from jax_tenon.frontend.reader import Scope, reads
from jax_tenon.graph import array as a
from jax_tenon.graph.builder import emit, emit_tuple
from jax_tenon.graph.ir import Value
from jax_tenon.graph.ops import Convolution, DotAxes, Op, Pairs, Sliding, Solve, TensorType
from jax_tenon.graph.types import I32


def _pairs(left: Any, right: Any) -> Pairs:
    return tuple(zip(left, right, strict=True))


@reads("dot_general")
def dot_general(scope: Scope, op: Any, left: Value, right: Value) -> Value:
    n = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    batch = _pairs(n.lhs_batching_dimensions, n.rhs_batching_dimensions)
    contracted = _pairs(n.lhs_contracting_dimensions, n.rhs_contracting_dimensions)
    return a.dot(left, right, DotAxes(batch, contracted), scope.result(op).dtype)


@reads("dot")
def dot(scope: Scope, op: Any, left: Value, right: Value) -> Value:
    return a.dot(left, right, DotAxes((), ((left.rank - 1, 0),)), scope.result(op).dtype)


@reads("einsum", "unary_einsum")
def einsum(scope: Scope, op: Any, *operands: Value) -> Value:
    inputs, _, output = op.attributes["einsum_config"].value.partition("->")
    terms = inputs.split(",")[-len(operands) :]
    sizes = {
        c: n for term, x in zip(terms, operands, strict=True) for c, n in zip(term, x.shape, strict=True)
    }
    letters = [*output, *(c for c in sizes if c not in output)]
    shape, dtype = [sizes[c] for c in letters], scope.result(op).dtype
    product = a.full(shape, 1, dtype)
    for term, x in zip(terms, operands, strict=True):
        product = product * a.broadcast_in(a.convert(x, dtype), shape, map(letters.index, term))
    return a.reduce(Op.ADD, product, range(len(output), len(letters)))


def ragged_dot(left: Value, right: Value, sizes: Value, numbers: str, result: TensorType) -> Value | None:
    """A grouped product, or None for the forms that are left to their decomposition."""
    listed = {
        name: re.findall(r"\d+", axes) for name, axes in re.findall(r"(\w+)_dimensions = \[(.*?)\]", numbers)
    }
    axes = {name: [int(d) for d in found] for name, found in listed.items()}
    contracted = axes.get("lhs_contracting", []), axes.get("rhs_contracting", [])
    if axes.get("lhs_batching") or sizes.rank != 1 or left.rank != 2 or len(contracted[0]) != 1:
        return None
    (left_k,), (right_k,), groups = *contracted, axes.get("rhs_group", [])
    splits_sum = axes["lhs_ragged"] == [left_k]
    order = [*groups, right_k, *(d for d in range(right.rank) if d != right_k and d not in groups)]
    left, right = (
        a.move_axis(left, left_k, 1),
        a.flatten(a.transpose(right, order), len(groups) + 1, right.rank),
    )
    shape = (*sizes.shape * splits_sum, left.shape[0], right.shape[-1])
    if math.prod(shape) != math.prod(result.shape):
        return None
    bounds = a.pad_along(a.scan(Op.ADD, a.convert(sizes, I32), 0), 0, 0, 1, 0)
    return a.reshape(
        emit(Op.GROUPED_DOT, (left, right, bounds), result.dtype, shape, splits_sum), result.shape
    )


@reads("convolution")
def convolution(scope: Scope, op: Any, x: Value, kernel: Value) -> Value:
    n = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    x = a.transpose(x, [n.input_batch_dimension, *n.input_spatial_dimensions, n.input_feature_dimension])
    features = n.kernel_input_feature_dimension, n.kernel_output_feature_dimension
    kernel = a.transpose(kernel, [*n.kernel_spatial_dimensions, *features])
    for d, reversed_ in enumerate(integers(op, "window_reversal")):
        kernel = a.along(kernel, d, slice(None, None, -1)) if reversed_ else kernel
    ones = (1,) * (x.rank - 2)
    strides, *dilations = (
        integers(op, name, ones) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    window = Sliding(kernel.shape[:-2], strides, padding(op, len(ones)), *dilations)
    groups = op.attributes["feature_group_count"].value, op.attributes["batch_group_count"].value
    dtype, shape = scope.result(op)
    order = [n.output_batch_dimension, *n.output_spatial_dimensions, n.output_feature_dimension]
    result = emit(Op.CONVOLUTION, (x, kernel), dtype, [shape[d] for d in order], Convolution(window, *groups))
    return a.broadcast_in(result, shape, order)


@reads("fft")
def fft(scope: Scope, op: Any, x: Value) -> Value:
    return emit(Op.FFT, (x,), *scope.result(op), (choice(op, "fft_type"), integers(op, "fft_length")))


@reads("cholesky")
def cholesky(_scope: Scope, op: Any, x: Value) -> Value:
    return emit(Op.CHOLESKY, (x,), *x.type, flag(op, "lower"))


@reads("triangular_solve")
def triangular_solve(_scope: Scope, op: Any, matrix: Value, target: Value) -> Value:
    transpose = choice(op, "transpose_a")
    flags = flag(op, "left_side"), flag(op, "lower"), flag(op, "unit_diagonal")
    solve = Solve(*flags, transpose != "NO_TRANSPOSE", transpose == "ADJOINT")
    return emit(Op.TRIANGULAR_SOLVE, (matrix, target), *target.type, solve)


@reads("rng_bit_generator")
def random_bits(scope: Scope, op: Any, state: Value) -> list[Value]:
    return emit_tuple(Op.RANDOM_BITS, (state,), scope.results(op), choice(op, "rng_algorithm"))


@reads("rng")
def stateful_random(*_: Any) -> Value:
    raise UnsupportedError("it needs a hidden random state; use jax.random")
