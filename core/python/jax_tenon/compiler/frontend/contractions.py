"""Readers of dots, convolutions, FFTs and factorisations.

Every dot is computed in at least its operands' type, which satisfies any `precision`.
"""

from __future__ import annotations

from typing import Any

from jaxlib.mlir.dialects import stablehlo

from jax_tenon.api.errors import InvalidProgramError
from jax_tenon.compiler.frontend.attributes import choice, flag, integers, padding
from jax_tenon.compiler.frontend.indexing import entries, pad_to
from jax_tenon.compiler.frontend.reader import Scope, reads
from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import emit
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Convolution, DotAxes, Op, Pairs, Sliding, Solve
from jax_tenon.compiler.graph.types import BY_NAME, I64


def _pairs(lhs: Any, rhs: Any) -> Pairs:
    return tuple(zip(lhs, rhs, strict=True))


@reads("dot_general")
def dot_general(scope: Scope, op: Any, lhs: Value, rhs: Value) -> Value:
    n = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    batch = _pairs(n.lhs_batching_dimensions, n.rhs_batching_dimensions)
    contracted = _pairs(n.lhs_contracting_dimensions, n.rhs_contracting_dimensions)
    return a.dot(lhs, rhs, DotAxes(batch, contracted), scope.result(op).dtype)


@reads("dot")
def dot(scope: Scope, op: Any, lhs: Value, rhs: Value) -> Value:
    return a.dot(lhs, rhs, DotAxes((), ((lhs.rank - 1, 0),)), scope.result(op).dtype)


@reads("einsum", "unary_einsum")
def einsum(scope: Scope, op: Any, *operands: Value) -> Value:
    """einsum(x, y)  ->  reduce_sum(broadcast(x) * broadcast(y))."""
    inputs, _, output = op.attributes["einsum_config"].value.partition("->")
    terms = inputs.split(",")[-len(operands) :]
    sizes = {
        c: n for term, x in zip(terms, operands, strict=True) for c, n in zip(term, x.shape, strict=True)
    }
    if any(x.shape != tuple(sizes[c] for c in term) for term, x in zip(terms, operands, strict=True)):
        raise InvalidProgramError("a letter stands for two sizes")
    letters = [*output, *(c for c in sizes if c not in output)]
    shape, dtype = [sizes[c] for c in letters], scope.result(op).dtype
    product = a.full(shape, 1, dtype)
    for term, x in zip(terms, operands, strict=True):
        product = product * a.broadcast_in(a.convert(x, dtype), shape, map(letters.index, term))
    return (
        product
        if len(letters) == len(output)
        else a.reduce(Op.ADD, product, range(len(output), len(letters)))
    )


@reads("convolution", "dynamic_conv")
def convolution(scope: Scope, op: Any, x: Value, kernel: Value, amounts: Value | None = None) -> Value:
    """conv(x, w)  ->  transpose(CONVOLUTION(transpose(x), transpose(w))), with the features last."""
    n = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    if x.dtype is BY_NAME["float8_e8m0fnu"]:  # which has no zero to pad with
        x = a.convert(x, x.dtype.wide)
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
    arranged = [shape[d] for d in order]
    if amounts is not None:
        x = _padded_for(x, window, amounts, arranged[1:-1])
        window = window._replace(padding=((0, 0),) * len(ones), base_dilation=ones)
    result = emit(Op.CONVOLUTION, (x, kernel), dtype, arranged, Convolution(window, *groups))
    return a.broadcast_in(result, shape, order)


def _padded_for(x: Value, window: Sliding, amounts: Value, counts: list[int]) -> Value:
    """Dilates and pads a convolution's input, by amounts known at run time, to hold `counts` windows."""
    axes = zip(counts, window.strides, window.sizes, window.window_dilation, strict=True)
    spans = [max(0, (count - 1) * stride + (size - 1) * gap + 1) for count, stride, size, gap in axes]
    none = a.full((), 0, I64)
    lows = [none, *entries(a.at(amounts, 0)), none]
    gaps = [a.full((), gap - 1, I64) for gap in (1, *window.base_dilation, 1)]
    return pad_to(x, a.full((), 0, x.dtype), lows, gaps, (x.shape[0], *spans, x.shape[-1]))


@reads("fft")
def fft(scope: Scope, op: Any, x: Value) -> Value:
    return emit(Op.FFT, (x,), *scope.result(op), (choice(op, "fft_type"), integers(op, "fft_length")))


@reads("cholesky")
def cholesky(_scope: Scope, op: Any, x: Value) -> Value:
    return emit(Op.CHOLESKY, (x,), *x.type, flag(op, "lower"))


@reads("triangular_solve")
def triangular_solve(_scope: Scope, op: Any, matrix: Value, rhs: Value) -> Value:
    transpose = choice(op, "transpose_a")
    flags = flag(op, "left_side"), flag(op, "lower"), flag(op, "unit_diagonal")
    solve = Solve(*flags, transpose != "NO_TRANSPOSE", transpose == "ADJOINT")
    return emit(Op.TRIANGULAR_SOLVE, (matrix, rhs), *rhs.type, solve)
