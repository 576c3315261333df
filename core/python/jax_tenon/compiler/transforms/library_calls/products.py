"""Describes products and convolutions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from jax_tenon.api.kernel_library import Convolution, GroupedProduct, MatrixProduct
from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op, Pairs
from jax_tenon.compiler.graph.types import BF16, F16, F32
from jax_tenon.compiler.transforms.library_calls.describing import Described, Uses, source
from jax_tenon.compiler.transforms.library_calls.epilogues import with_epilogue

_MAX_DEPTH_ORDERS = 24


class _Factor(NamedTuple):
    value: Value
    transposed: bool
    copied_bytes: int


def _factor(x: Value, batch: list[int], rows: list[int], columns: list[int]) -> _Factor:
    plain = source(a.transpose(x, batch + rows + columns))
    if plain.op is not Op.VIEW:
        return _Factor(plain, False, 0)
    swapped = source(a.transpose(x, batch + columns + rows))
    if swapped.op is not Op.VIEW:
        return _Factor(swapped, True, 0)
    return _Factor(plain, False, x.size * x.dtype.size)


def _axes(pairs: Pairs, side: int) -> list[int]:
    return [pair[side] for pair in pairs]


def _extent(x: Value, axes: list[int]) -> int:
    return math.prod(x.shape[d] for d in axes)


def plain_product(value: Value) -> Described:
    (left, right), (batch, contracted) = value.operands, value.attribute
    rows, columns = a.free_axes(left, value.attribute, 0), a.free_axes(right, value.attribute, 1)
    # The contracted axes may be merged in any order, and some orders spare a copy.
    choices = (
        (
            _factor(left, _axes(batch, 0), rows, _axes(depth, 0)),
            _factor(right, _axes(batch, 1), _axes(depth, 1), columns),
        )
        for depth in itertools.islice(itertools.permutations(contracted), _MAX_DEPTH_ORDERS)
    )
    first, second = min(choices, key=lambda factors: sum(x.copied_bytes for x in factors))
    pattern = MatrixProduct(
        batch=_extent(left, _axes(batch, 0)),
        rows=_extent(left, rows),
        columns=_extent(right, columns),
        depth=_extent(left, _axes(contracted, 0)),
        left_type=left.dtype.name,
        right_type=right.dtype.name,
        result_type=value.dtype.name,
        left_transposed=first.transposed,
        right_transposed=second.transposed,
    )
    return Described(pattern, (first.value, second.value), 2 * value.size * pattern.depth)


def _in_eight_bits(product: Described) -> Described | None:
    """A product of fp8 numbers that were widened on the way, which loses nothing."""
    if any(x.op is not Op.CONVERT or x.dtype not in (F16, BF16, F32) for x in product.operands):
        return None
    left, right = (source(x.operands[0]) for x in product.operands)
    if not all(x.dtype.name.startswith(("float8_e4", "float8_e5")) for x in (left, right)):
        return None
    assert isinstance(product.pattern, MatrixProduct)
    pattern = replace(product.pattern, left_type=left.dtype.name, right_type=right.dtype.name)
    return Described(pattern, (left, right), product.flops)


def describe_product(value: Value, uses: Uses) -> Iterator[Described]:
    plain = plain_product(value)
    for bare in filter(None, (_in_eight_bits(plain), plain)):
        if fused := with_epilogue(bare, value, uses):
            yield fused
        yield bare


def describe_grouped_product(value: Value, _uses: Uses) -> Iterator[Described]:
    if value.attribute:  # the sum is split into groups, and not the rows
        return
    left, right, bounds = value.operands
    matrices = _factor(right, [0], [1], [2])
    pattern = GroupedProduct(
        groups=right.shape[0],
        rows=left.shape[0],
        columns=right.shape[2],
        depth=left.shape[1],
        left_type=left.dtype.name,
        right_type=right.dtype.name,
        result_type=value.dtype.name,
        right_transposed=matrices.transposed,
    )
    yield Described(pattern, (source(left), matrices.value, source(bounds)), 2 * value.size * pattern.depth)


def describe_convolution(value: Value, _uses: Uses) -> Iterator[Described]:
    (x, kernel), (window, feature_groups, batch_groups) = value.operands, value.attribute
    if batch_groups > 1:  # side by side, they are feature groups
        split = a.reshape(x, (batch_groups, value.shape[0], *x.shape[1:]))
        x = a.flatten(a.move_axis(split, 0, -2), x.rank - 1, x.rank + 1)
    pattern = Convolution(
        input_shape=x.shape,
        kernel_shape=kernel.shape,
        result_shape=value.shape,
        input_type=x.dtype.name,
        kernel_type=kernel.dtype.name,
        result_type=value.dtype.name,
        strides=tuple(window.strides),
        padding=tuple(window.padding),
        input_dilation=tuple(window.base_dilation),
        kernel_dilation=tuple(window.window_dilation),
        groups=feature_groups * batch_groups,
    )
    yield Described(pattern, (source(x), source(kernel)), 2 * value.size * math.prod(kernel.shape[:-1]))
