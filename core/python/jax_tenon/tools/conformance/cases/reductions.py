"""Cases of the reductions, windows, sorting and batch normalisation."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from jax_tenon.tools.conformance.case import (
    Case,
    Tolerance,
    Type,
    apply,
    awkward_shape,
    combiner,
    covers,
    region,
    type_of,
)
from jax_tenon.tools.conformance.elements import BOOL, I32, Array, Element, Operands, edges, widened

_SUM = Tolerance(signed_zeros=False)


def _lowest(element: Element) -> Array:
    values = edges(element)
    if not element.has_zero:
        return element.array(2.0**-126)
    return np.array(values[np.nanargmin(widened(values))])


def _folds(x: Operands) -> Iterator[tuple[str, Array]]:
    """Combiners, with their identities, whose results do not depend on the order."""
    if x.element.kind != "c":
        yield "maximum", _lowest(x.element)
    if not x.element.is_tiny_float:
        yield "add", x.scalar(0)


def _comparator(direction: str, types: list[Type]) -> str:
    line = f"%q = stablehlo.compare {direction}, %p0, %p1 : ({types[0]}, {types[0]}) -> {Type(BOOL)}"
    return region([type for type in types for _ in range(2)], line, returned={"%q": Type(BOOL)})


@covers("reduce")
def _reduce(op: str, x: Operands) -> Iterator[Case]:
    for fold, identity in _folds(x):
        make, shape = x.whole if fold == "add" else x.mixed, awkward_shape(x)
        for operand, axes in (
            (make(13, 19), [int(x.integers((), 0, 1))]),
            (make(*shape), [*range(0, len(shape), 2)]),
        ):
            result = Type(x.element, [n for d, n in enumerate(operand.shape) if d not in axes])
            regions, tolerance = [combiner(fold, x.element)], _SUM if fold == "add" else Tolerance()
            yield apply(
                op, [operand, identity], [result], regions=regions, tolerance=tolerance, dimensions=axes
            )
    fold, identity = next(_folds(x))
    scalar, count = Type(x.element), Type(I32)
    both = region(
        [scalar, count] * 2,
        f"%q0 = stablehlo.{fold} %p0, %p2 : {scalar}",
        f"%q1 = stablehlo.xor %p1, %p3 : {count}",
        returned={"%q0": scalar, "%q1": count},
    )
    operands = [x.whole(3, 37), I32.array(x.integers((3, 37), 0, 1000)), identity, I32.array(0)]
    yield apply(
        op, operands, [Type(x.element, (3,)), Type(I32, (3,))], regions=[both], tolerance=_SUM, dimensions=[1]
    )


@covers("reduce_window")
def _reduce_window(op: str, x: Operands) -> Iterator[Case]:
    for fold, identity in _folds(x):
        for shape, result in (((5, 11), (4, 11)), ((1, 0), (0, 0)))[: 1 + (fold == "add")]:
            yield apply(
                op,
                [(x.whole if fold == "add" else x.mixed)(*shape), identity],
                [Type(x.element, result)],
                regions=[combiner(fold, x.element)],
                tolerance=_SUM,
                window_dimensions=[2, 3],
                window_strides=[1, 2],
                base_dilations=[1, 2],
                window_dilations=[2, 1],
                padding="dense<[[1, 0], [0, 2]]> : tensor<2x2xi64>",
            )


@covers("select_and_scatter", "biuf")
def _select_and_scatter(op: str, x: Operands) -> Iterator[Case]:
    *_, (fold, identity) = _folds(x)
    yield apply(
        op,
        [x.whole(5, 11), x.whole(5, 6), identity],
        [Type(x.element, (5, 11))],
        regions=[_comparator("GE", [Type(x.element)]), combiner(fold, x.element)],
        tolerance=_SUM,
        window_dimensions=[2, 3],
        window_strides=[1, 2],
        padding="dense<[[0, 1], [1, 1]]> : tensor<2x2xi64>",
    )


@covers("sort")
def _sort(op: str, x: Operands) -> Iterator[Case]:
    """A stable sort by keys with ties, and one that only carries the type along."""
    shape = awkward_shape(x, 1)
    forms = [([I32.array(x.integers(shape, -4, 4)), x.mixed(*shape)], 0, "GT")]
    if x.element.kind != "c":
        keys = x.mixed(2, 131)
        keys[np.isnan(widened(keys))] = x.scalar(1)  # LT does not order NaN
        forms.append(([keys, I32.array(np.indices(keys.shape)[1])], 1, "LT"))
    for operands, axis, direction in forms:
        regions = [_comparator(direction, [Type(type_of(y).element) for y in operands])]
        yield apply(
            op, operands, [*map(type_of, operands)], regions=regions, dimension=axis, is_stable="true"
        )


@covers("batch_norm_inference batch_norm_training batch_norm_grad", "f")
def _batch_norm(op: str, x: Operands) -> Iterator[Case]:
    if x.element.is_tiny_float:  # every step would round away most of its result
        return
    operand, gradient, scale, offset = x.ordinary(3, 5, 2), x.ordinary(3, 5, 2), x.ordinary(5), x.ordinary(5)
    wide, epsilon = widened(operand), 0.125
    mean, variance = x.element.array(wide.mean((0, 2))), x.element.array(wide.var((0, 2)))
    factor, shift, centre, spread = (widened(y)[:, None] for y in (scale, offset, mean, variance))
    normal = (wide - centre) / np.sqrt(spread + epsilon)
    if op == "batch_norm_grad":
        g = widened(gradient)
        total, along = g.sum((0, 2)), (g * normal).sum((0, 2))
        centred = g - (total[:, None] + normal * along[:, None]) / (operand.size // len(scale))
        operands = [operand, scale, mean, variance, gradient]
        expected = [factor * centred / np.sqrt(spread + epsilon), along, total]
    elif op == "batch_norm_training":
        operands, expected = (
            [operand, scale, offset],
            [normal * factor + shift, widened(mean), widened(variance)],
        )
    else:
        operands, expected = [operand, scale, offset, mean, variance], [normal * factor + shift]
    yield apply(
        op,
        operands,
        [Type(x.element, y.shape) for y in expected],
        expected=expected,
        tolerance=Tolerance(8 if x.element.bits == 16 else 32, normwise=True),
        epsilon=f"{epsilon} : f32",
        feature_index=1,
    )
