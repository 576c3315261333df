"""Reads one product, with the scales and biases around it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax_tenon_tpu.rewriting import values as v
from jax_tenon_tpu.rewriting.activations import ELEMENTWISE
from jax_tenon_tpu.rewriting.values import MismatchError, Op, Value

PRODUCTS = frozenset({"dot_general", "dot", "chlo.ragged_dot", "tenon.ragged_dot"})
_FLOATS = ("bf16", "f32")
_FP8 = "f8E4M3FN"
_RAGGED_NUMBERS = (
    *("lhs_batching", "rhs_batching", "lhs_contracting", "rhs_contracting"),
    *("lhs_ragged", "rhs_group"),
)
_ON_THE_WAY = ELEMENTWISE | {"reshape", "slice", "sdy.sharding_constraint", "func.call"}
# The kernel has none of these, but a user who wrote one should hear why nothing was fused.
_NEAR_MISSES = frozenset(
    {"transpose", "reverse", "power", "sine", "cosine", "floor", "ceil", "sign", "reduce_precision"}
    | {"optimization_barrier", "round_nearest_even", "round_nearest_afz"}
)
_MOST_OPS = 400


class Channels(NamedTuple):
    """A scale or a bias. In this shape it broadcasts to [out], or to [experts, out]."""

    value: Value
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Projection:
    """`result` is `(x @ weights * scales + biases)[..., columns]`."""

    product: Op
    weights: Value
    result: Value
    scales: tuple[Channels, ...] = ()
    biases: tuple[Channels, ...] = ()
    columns: tuple[int, int, int] | None = None
    ops: tuple[Op, ...] = ()  # from the product to the result
    is_out_in: bool = False  # the product takes the transpose of `weights`

    @property
    def x(self) -> Value:
        return self.product.operands[0]

    @property
    def group_sizes(self) -> Value | None:
        return self.product.operands[2] if len(self.product.operands) > 2 else None

    @property
    def is_precise(self) -> bool:
        """Whether it asks for more than the default precision. Products of bfloat16 are exact at any."""
        asked = (v.attribute(self.product, name) for name in ("precision_config", "composite_attributes"))
        is_unknown = v.kind(self.product) == "tenon.ragged_dot"
        return v.element(self.x) == "f32" and (is_unknown or any("HIGH" in str(each) for each in asked))


def upstream(value: Value, block: Any) -> list[Op]:
    """The ops of the block that lead to the value with no reduction, back to the nearest products."""
    seen: dict[Op, None] = {}
    waiting = [value]
    while waiting and len(seen) < _MOST_OPS:
        op = v.producer(waiting.pop())
        if op is None or op in seen or op.block != block:
            continue
        seen[op], name = None, v.kind(op)
        is_composite = op.name == "stablehlo.composite" and name not in PRODUCTS
        if name in _ON_THE_WAY or name in _NEAR_MISSES or is_composite:
            waiting += list(op.operands)[::-1]
    return list(seen)


def read_product(op: Op) -> Projection:
    sums_columns = _sums_columns(op)
    x, weights = op.operands[0], op.operands[1]
    if any(length <= 0 for operand in op.operands for length in v.shape(operand)):
        raise MismatchError("an operand is empty, or its shape is not static")
    if v.element(x) not in _FLOATS or v.element(op.result) not in _FLOATS:
        raise MismatchError(f"the kernel does not multiply {v.element(x)} into {v.element(op.result)}")
    if v.element(weights) not in (v.element(x), "bf16", _FP8):
        raise MismatchError(f"the kernel does not multiply {v.element(x)} by {v.element(weights)}")
    if v.attribute(op, "algorithm") is not None:
        raise MismatchError("a product names its algorithm")
    stored, is_out_in, scales = _as_stored(weights, sums_columns)
    return Projection(op, stored, op.result, scales, ops=(op,), is_out_in=is_out_in)


def _sums_columns(op: Op) -> bool:
    """Whether the product sums over the last axis of its weights, and not the one before."""
    left, right = (len(v.shape(x)) for x in list(op.operands)[:2])
    if v.kind(op) == "dot_general":
        numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        if numbers.lhs_batching_dimensions:
            raise MismatchError("a product has batched weights")
        summed = list(numbers.rhs_contracting_dimensions)
        is_plain = right == 2 and list(numbers.lhs_contracting_dimensions) == [left - 1]
    elif v.kind(op) == "dot":
        summed, is_plain = [0], right == 2
    else:
        ranks = left, right, len(v.shape(op.operands[2]))
        summed = (axes := _ragged_numbers(op))[3]
        is_plain = ranks == (2, 3, 1) and axes == [[], [], [1], summed, [0], [0]]
    if not is_plain:
        raise MismatchError("a product is transposed: it is not [..., in] by [in, out] or [out, in]")
    return summed == [right - 1]


def _ragged_numbers(op: Op) -> list[list[int]]:
    if op.name == "chlo.ragged_dot":
        text = str(op.attributes["ragged_dot_dimension_numbers"])
        named = dict(re.findall(r"(\w+)_dimensions = \[(.*?)\]", text))
        return [[int(axis) for axis in re.findall(r"\d+", named.get(name, ""))] for name in _RAGGED_NUMBERS]
    if op.name == "stablehlo.composite":
        listed = op.attributes["composite_attributes"]["ragged_dot_dimension_numbers"]
    else:
        listed = op.attributes["dimension_numbers"]
    return [[axes[i] for i in range(len(axes))] for axes in ir.ArrayAttr(listed)]


def _untransposed(value: Value, is_out_in: bool) -> tuple[Value, bool]:
    """The weights before any swaps of their last two axes, and whether those are [out, in]."""
    *experts, rows, columns = range(len(v.shape(value)))
    while (op := v.producer(value)) is not None and v.kind(op) == "transpose":
        if list(op.attributes["permutation"]) != [*experts, columns, rows]:
            break
        value, is_out_in = op.operands[0], not is_out_in
    return value, is_out_in


def _widened(value: Value, is_out_in: bool) -> tuple[Value, bool]:
    """Also sees through conversions between the types that hold every fp8 number."""
    value, is_out_in = _untransposed(value, is_out_in)
    op = v.producer(value)
    if (
        op is not None
        and v.element(value) in _FLOATS
        and v.kind(op) in ("convert", "sdy.sharding_constraint")
    ):
        return _widened(op.operands[0], is_out_in)
    return value, is_out_in


def _as_stored(weights: Value, is_out_in: bool) -> tuple[Value, bool, tuple[Channels, ...]]:
    """Sees through transposes, and through fp8 weights that are widened and perhaps scaled."""
    source, is_turned = _widened(weights, is_out_in)
    if v.element(source) == _FP8:
        return source, is_turned, ()
    if (op := v.producer(source)) is not None and v.kind(op) == "multiply":
        *experts, rows, columns = range(len(v.shape(source)))
        summed, out = (columns, rows) if is_turned else (rows, columns)
        for widened, factor in (list(op.operands), list(op.operands)[::-1]):
            (stored, order), (scale, axes) = _widened(widened, is_turned), v.unbroadcast(factor)
            if v.element(stored) == _FP8 and summed not in axes and axes == sorted(axes):
                kept = tuple(v.shape(source)[axis] if axis in axes else 1 for axis in (*experts, out))
                return stored, order, (Channels(scale, kept),)
    return *_untransposed(weights, is_out_in), ()


def with_epilogue(projection: Projection, *, is_last: bool) -> Projection:
    """Takes in the scales and then the biases that follow the product.

    What the activation can do is left to it. After the last product there is none, so that one
    also takes constants, and the rounding of its result.
    """
    best = current = projection
    while len(users := v.users(current.result)) == 1 and users[0].block == projection.product.block:
        op, name = users[0], v.kind(users[0])
        if name in ("multiply", "add") and not (name == "multiply" and current.biases):
            (other,) = (x for x in op.operands if x != current.result)
            source, axes = v.unbroadcast(other)
            if axes not in ([], [len(v.shape(other)) - 1]):
                break
            if any(v.kind(x) in PRODUCTS for x in upstream(other, op.block)):
                break  # with one token, the other branch has the shape of a scale
            channels = Channels(source, (v.shape(other)[-1] if axes else 1,))
            if name == "multiply":
                current = replace(current, scales=(*current.scales, channels))
            else:
                current = replace(current, biases=(*current.biases, channels))
            is_gain = is_last or v.splat(other) is None
        elif name == "convert" and v.element(op.result) in _FLOATS:
            is_gain = is_last and v.element(op.result) == "bf16"
        elif v.keeps_rows(op):
            is_gain = False
        else:
            break
        current = replace(current, result=op.result, ops=(*current.ops, op))
        best = current if is_gain else best
    return best


def split(projection: Projection, slices: list[Op]) -> list[Projection]:
    """Gate and up, where they are columns of one product."""
    parts = []
    for op in slices:
        ops, value = [op], op.operands[0]
        while value != projection.result:
            before = v.producer(value)
            if before is None or not (v.keeps_rows(before) or v.kind(before) == "convert"):
                raise MismatchError("`slice` between the products is not elementwise")
            if v.element(value) not in _FLOATS:
                raise MismatchError(f"the activation computes in {v.element(value)}")
            ops, value = [before, *ops], before.operands[0]
        if v.shape(op.result)[:-1] != v.shape(op.operands[0])[:-1]:
            raise MismatchError("`slice` between the products drops tokens")
        start, stop, step = (
            list(op.attributes[x])[-1] for x in ("start_indices", "limit_indices", "strides")
        )
        columns = start, stop, step
        parts.append(replace(projection, result=op.result, columns=columns, ops=(*projection.ops, *ops)))
    return parts
