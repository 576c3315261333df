"""Recognises constants and causal masks, however a program spells them. No mask is ever built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import BOOL, DType
from jax_tenon.compiler.transforms.library_calls.positions import (
    Counter,
    Element,
    Sum,
    digits,
    extent,
    number,
    weighted,
)

_MAX_VISITS = 200
_EXACT: dict[Op, Callable[..., Any]] = {
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.NOT: np.invert,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.SELECT: np.where,
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
}
_OF_FLOATS: dict[Op, Callable[..., Any]] = {
    Op.NEG: np.negative,
    Op.DIV: np.divide,
    Op.SQRT: np.sqrt,
    Op.RSQRT: lambda x: 1 / np.sqrt(x.astype(np.float64)),
    Op.POW: np.power,
}


class Diagonal(NamedTuple):
    """Where the key's number is at most the number that `queries` spell, plus `offset`."""

    queries: tuple[Counter, ...]
    offset: int

    def equals(self, other: Diagonal) -> bool:
        return self.offset == other.offset and digits(self.queries) == digits(other.queries)


class Sides(NamedTuple):
    """An array that is `values[0]` up to a diagonal and `values[1]` beyond. With none, they are equal."""

    values: np.ndarray
    diagonal: Diagonal | None = None


def sides(element: Element, keys: Sequence[Counter]) -> Sides | None:
    with np.errstate(all="ignore"):
        found = _Reader(keys).read(element)
    return found if isinstance(found, Sides) else None


def uniform(element: Element) -> float | None:
    """The number that the element is, wherever it is."""
    found = sides(element, ())
    return None if found is None or found.diagonal else float(found.values[0])


class _Reader:
    def __init__(self, keys: Sequence[Counter]) -> None:
        self._keys, self._visits = keys, 0

    def read(self, element: Element) -> Sides | Sum | None:
        value = element.value
        self._visits += 1
        if self._visits > _MAX_VISITS or not (value.dtype.bits >= 8 or value.dtype is BOOL):
            return None
        if (moved := element.unmoved()) is not None:
            return self.read(moved)
        if value.dtype.is_complex:
            return None
        if value.op is Op.IOTA:
            return _if_held(element.position[value.attribute], value.dtype)
        if value.op is Op.CONSTANT:
            return self._literal(element)
        if value.op is not Op.CONVERT and value.op not in _EXACT and value.op not in _OF_FLOATS:
            return None
        operands = []
        for n in range(len(value.operands)):
            if (operand := self.read(element.operand(n))) is None:
                return None
            operands.append(operand)
        flat = [x for x in operands if isinstance(x, Sides)]
        if len(flat) == len(operands):
            return _on_each_side(value.op, flat, value.dtype)
        sums = [x for x in map(_as_sum, operands) if x is not None]
        return self._on_sums(value.op, sums, value.dtype) if len(sums) == len(operands) else None

    def _on_sums(self, op: Op, sums: list[Sum], dtype: DType) -> Sides | Sum | None:
        if op is Op.CONVERT:
            return _if_held(sums[0], dtype)
        if op in (Op.ADD, Op.SUB):
            return _if_held(weighted(zip(sums, (1, 1 if op is Op.ADD else -1), strict=True)), dtype)
        if op in (Op.LE, Op.LT):
            slack = weighted(zip(sums, (-1, 1), strict=True), -(op is Op.LT))  # it holds unless negative
            for holds, margin in ((True, slack), (False, weighted([(slack, -1)], -1))):
                last_key = weighted([(margin, 1), (number(self._keys), 1)])
                queries = sorted(last_key.steps, key=last_key.steps.__getitem__, reverse=True)
                if last_key.steps == number(queries).steps and not set(queries) & set(digits(self._keys)):
                    return Sides(np.array([holds, not holds]), Diagonal(tuple(queries), last_key.offset))
        return None

    def _literal(self, element: Element) -> Sides | Sum | None:
        array, flat = element.value.literal.array, element.flat
        if array.ndim == 0:
            return Sides(np.stack([array, array]))
        steps, keys = flat.steps, digits(self._keys)
        others = sorted((d for d in steps if d not in keys), key=steps.__getitem__, reverse=True)
        axes = [*others, *keys]
        strides = [steps.get(d, 0) * array.itemsize for d in axes]
        start = array.reshape(-1)[flat.offset :].view(f"u{array.itemsize}")
        bits = np.lib.stride_tricks.as_strided(start, [d.size for d in axes], strides, writeable=False)
        for n in reversed(range(len(axes))):
            first = bits[(slice(None),) * n + (slice(1),)]
            if strides[n] == 0 or (bits == first).all():
                bits = first.squeeze(n)
                del axes[n]
        table = bits.view(array.dtype)
        if not axes:
            return Sides(np.stack([table, table]))
        if keys and axes[-len(keys) :] == keys and (found := _triangle(bits, axes[: -len(keys)])):
            return found._replace(values=found.values.view(array.dtype))
        if element.value.dtype.is_integer:  # such as NumPy's arange
            lowest = int(table.flat[0])
            if table.ravel().tolist() == list(range(lowest, lowest + table.size)):
                return number(axes)._replace(offset=lowest)
        return None


def _triangle(bits: np.ndarray, queries: list[Counter]) -> Sides | None:
    rows = bits.reshape(extent(queries), -1)
    near, far = rows[0, 0], rows[0, -1]
    offset = int((rows[0] == near).sum()) - 1
    if all(
        (row[: n + 1] == near).all() and (row[n + 1 :] == far).all() for n, row in enumerate(rows, offset)
    ):
        return Sides(np.array([near, far]), Diagonal(tuple(queries), offset))
    return None


def _if_held(total: Sum, dtype: DType) -> Sum | None:
    """The sum, if the type holds every value of it exactly."""
    if dtype.is_float:
        highest = 2 ** (ml_dtypes.finfo(dtype.numpy).nmant + 1) if dtype.bits >= 16 else -1
        lowest = -highest
    else:
        lowest, highest = dtype.limits
    return total if lowest <= total.span[0] and total.span[1] <= highest else None


def _as_sum(x: Sides | Sum) -> Sum | None:
    if isinstance(x, Sum):
        return x
    whole = x.diagonal is None and float(x.values[0]).is_integer()
    return Sum((), int(x.values[0])) if whole else None


def _on_each_side(op: Op, operands: list[Sides], dtype: DType) -> Sides | None:
    diagonals = [x.diagonal for x in operands if x.diagonal]
    if not all(diagonal.equals(diagonals[0]) for diagonal in diagonals):
        return None
    values = [x.values for x in operands]
    if op is Op.CONVERT:
        if dtype.bits < 16 if dtype.is_float else dtype.is_integer and values[0].dtype.kind not in "biu":
            return None  # NumPy has its own ways with what is out of range
        result = values[0]
    elif op in _EXACT and not (dtype is BOOL and op is Op.SUB):
        result = _EXACT[op](*values)
    elif dtype.is_float:
        result = _OF_FLOATS[op](*values)
    else:
        return None
    return Sides(result.astype(dtype.numpy), diagonals[0] if diagonals else None)
