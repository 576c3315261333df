"""Cases of the products, convolutions, transforms and solvers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_tenon.tools.conformance.case import Case, Tolerance, Type, apply, covers, type_of
from jax_tenon.tools.conformance.elements import ELEMENTS, F32, I32, I64, Array, Element, Operands, widened
from jax_tenon.tools.conformance.numpy_lax import lax

_SUM = Tolerance(signed_zeros=False)
_SOLVED = Tolerance(64, normwise=True)


def _accumulator(element: Element) -> Element:
    return F32 if element.is_tiny_float else element


def _einsum(formula: str, result: Element, *operands: Array) -> Array:
    if result.kind in "iu":  # in Python's integers, which do not overflow
        return widened(result.array(np.einsum(formula, *(widened(x).astype(object) for x in operands))))
    return np.einsum(formula, *map(widened, operands))


def _dot_numbers(formula: str) -> str:
    left, right, kept = formula.replace("->", ",").split(",")
    batch, summed = ([c for c in left if c in right and (c in kept) == is_kept] for is_kept in (True, False))
    fields = (
        f"{side}_{role}_dimensions = {[names.index(c) for c in letters]}"
        for role, letters in (("batching", batch), ("contracting", summed))
        for side, names in (("lhs", left), ("rhs", right))
    )
    return f"#stablehlo.dot<{', '.join(fields)}>"


@covers("dot_general")
def _dot_general(op: str, x: Operands) -> Iterator[Case]:
    result = _accumulator(x.element)
    wider = (
        I32
        if x.element.kind == "i" and x.element.bits < 32
        else F32
        if x.element.name.endswith("f16")
        else result
    )
    depth = int(x.random.choice([0, 1]))
    products = [
        ("ik,kj->ij", (29, 31), (31, 37), wider),
        ("kbil,ljbk->bij", (3, 2, 5, 2), (2, 7, 2, 3), result),
        ("k,k->", (depth,), (depth,), result),
    ]
    if x.element.name in ("f32", "bf16", "f16"):  # a library often claims only what its tiles cover
        products += [("ik,kj->ij", (16, 64), (64, 32), result), ("ik,jk->ij", (16, 64), (32, 64), result)]
    for formula, left, right, element in products:
        operands = [x.whole(*left), x.whole(*right)]
        expected = _einsum(formula, element, *operands)
        yield apply(
            op,
            operands,
            [Type(element, expected.shape)],
            expected=[expected],
            tolerance=_SUM,
            dot_dimension_numbers=_dot_numbers(formula),
        )
    if x.element.is_inexact and x.element.bits >= 32:  # whole numbers would hide a narrowed product
        operands = [x.ordinary(29, 31), x.ordinary(31, 37)]
        yield apply(
            op,
            operands,
            [Type(result, (29, 37))],
            expected=[_einsum("ik,kj->ij", result, *operands)],
            tolerance=_SOLVED,
            dot_dimension_numbers=_dot_numbers("ik,kj->ij"),
            precision_config="[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]",
        )


@covers("dot einsum unary_einsum")
def _older_product(op: str, x: Operands) -> Iterator[Case]:
    formula = "ij->ji" if op == "unary_einsum" else "ik,kj->ij"
    operands = [x.whole(3, 5), x.whole(5, 7)][: formula.count(",") + 1]
    result = x.element if op == "unary_einsum" else _accumulator(x.element)
    expected = _einsum(formula, result, *operands)
    attributes: dict[str, Any] = {} if op == "dot" else {"einsum_config": f'"{formula}"'}
    yield apply(
        op, operands, [Type(result, expected.shape)], expected=[expected], tolerance=_SUM, **attributes
    )


def _orders(layout: str) -> list[list[int]]:
    """For each array of a convolution: its batch or output axis, its feature or input axis, and the rest."""
    arrays = (names.split(", ") for names in re.findall(r"\[(.*?)\]", layout))
    return [[names.index(name) for name in "bofi01" if name in names] for names in arrays]


@covers("convolution dynamic_conv")
def _convolution(op: str, x: Operands) -> Iterator[Case]:
    plain = {"window_strides": [1, 2], "lhs_dilation": [1, 1], "rhs_dilation": [1, 1]}
    dilated = {"window_strides": [2], "lhs_dilation": [2], "rhs_dilation": [3]}
    forms: list[tuple[Any, ...]] = [
        (
            "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]",
            (1, 3, 7, 4),
            (2, 3, 2, 2),
            (1, 3, 3, 2),
            [[1, 0], [0, 1]],
            plain,
            2,
            1,
        ),
        ("[f, b, 0]x[o, i, 0]->[0, f, b]", (3, 2, 5), (4, 3, 2), (4, 4, 1), [[-1, 2]], dilated, 1, 2),
    ]
    for layout, left, right, shape, padding, window, feature_groups, batch_groups in forms[
        : 1 + (op == "convolution")
    ]:
        padded: dict[str, Any] = (
            {"padding": f"dense<{padding}> : tensor<{len(padding)}x2xi64>"}
            if op == "convolution"
            else {"constants": [I64.array(padding)]}
        )
        operands, expected = [x.whole(*left), x.whole(*right)], None
        if x.element.is_tiny_float:  # some versions of the interpreter add in the operands' type
            strides, spacing, dilation = window.values()
            geometry = strides, padding, spacing, dilation, _orders(layout), feature_groups, batch_groups
            expected = [lax.conv_general_dilated(*map(widened, operands), *geometry)]
        yield apply(
            op,
            operands,
            [Type(_accumulator(x.element), shape)],
            expected=expected,
            tolerance=_SUM,
            dimension_numbers=f"#stablehlo.conv<{layout}>",
            feature_group_count=feature_groups,
            batch_group_count=batch_groups,
            **window,
            **padded,
        )


@covers("fft", "fc")
def _fft(op: str, x: Operands) -> Iterator[Case]:
    if x.element.bits < 32:
        return
    for shape, rank in (((3, 16), 1), ((67,), 1), ((2, 6, 5), 2), ((3, 1, 4), 3), ((0, 4), 1)):
        operand, lengths, axes = x.ordinary(*shape), shape[-rank:], tuple(range(-rank, 0))
        wide = widened(operand)
        if x.element.kind == "c":
            forms = [
                ("FFT", operand, np.fft.fftn(wide, axes=axes)),
                ("IFFT", operand, np.fft.ifftn(wide, axes=axes)),
            ]
        else:
            spectrum = ELEMENTS[f"c{2 * x.element.bits}"].array(np.fft.rfftn(wide, axes=axes))
            forms = [
                ("RFFT", operand, widened(spectrum)),
                ("IRFFT", spectrum, np.fft.irfftn(widened(spectrum), lengths, axes)),
            ]
        for kind, source, expected in forms:
            result = type_of(spectrum) if kind == "RFFT" else Type(x.element, expected.shape)
            yield apply(
                op,
                [source],
                [result],
                expected=[expected],
                tolerance=_SOLVED,
                fft_type=f"#stablehlo<fft_type {kind}>",
                fft_length=lengths,
            )


def _adjoint(x: Array) -> Array:
    return np.conj(np.swapaxes(x, -1, -2))


def _dominant(x: Operands, *shape: int) -> Array:
    """Matrices so well conditioned that every sound method gives nearly the same answer."""
    return widened(x.ordinary(*shape)) / (8 * max(shape[-1], 1)) + np.eye(shape[-1])


def _solver_tolerance(element: Element) -> Tolerance:
    return Tolerance(8, normwise=True) if element.bits == 16 else _SOLVED


@covers("cholesky", "fc")
def _cholesky(op: str, x: Operands) -> Iterator[Case]:
    for shape, lower in (
        (((2, 7, 7), True), ((37, 37), False), ((0, 0), True)) if x.element.bits >= 16 else ()
    ):
        root = _dominant(x, *shape)
        operand = x.element.array(root @ _adjoint(root))
        factor = np.linalg.cholesky(widened(operand))
        other_half = np.broadcast_to(~np.tri(shape[-1], dtype=bool), shape)
        expected = np.ma.array(factor, mask=other_half)
        expected = expected if lower else _adjoint(expected)
        yield apply(
            op,
            [operand],
            [type_of(operand)],
            expected=[expected],
            tolerance=_solver_tolerance(x.element),
            lower=str(lower).lower(),
        )


@covers("triangular_solve", "fc")
def _triangular_solve(op: str, x: Operands) -> Iterator[Case]:
    for transpose, size in (
        (("NO_TRANSPOSE", 37), ("TRANSPOSE", 7), ("ADJOINT", 5)) if x.element.bits >= 16 else ()
    ):
        left, lower, unit = map(bool, x.integers((3,), 0, 1))
        matrix = x.element.array(_dominant(x, 2, size, size) * 1.25)
        sides = x.ordinary(2, size, 3) if left else x.ordinary(2, 3, size)
        used = (np.tril if lower else np.triu)(widened(matrix))
        used = np.where(np.eye(size, dtype=bool) & unit, 1, used)
        used = {"TRANSPOSE": np.swapaxes(used, -1, -2), "ADJOINT": _adjoint(used)}.get(transpose, used)
        inverse = np.linalg.inv(used)
        yield apply(
            op,
            [matrix, sides],
            [type_of(sides)],
            expected=[inverse @ widened(sides) if left else widened(sides) @ inverse],
            tolerance=_solver_tolerance(x.element),
            left_side=str(left).lower(),
            lower=str(lower).lower(),
            unit_diagonal=str(unit).lower(),
            transpose_a=f"#stablehlo<transpose {transpose}>",
        )
