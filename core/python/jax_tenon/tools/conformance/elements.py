"""The element types, and operands for each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = Any
Shape: TypeAlias = Sequence[int]


@dataclass(frozen=True)
class Element:
    name: str
    dtype: Any
    kind: str  # b, i, u, f or c
    bits: int

    @property
    def mlir(self) -> str:
        return f"complex<f{self.bits // 2}>" if self.kind == "c" else self.name

    @property
    def is_inexact(self) -> bool:
        return self.kind in "fc"

    @property
    def is_tiny_float(self) -> bool:
        return self.kind == "f" and self.bits <= 8

    @property
    def has_zero(self) -> bool:
        return self.name != "f8E8M0FNU"

    @property
    def wide(self) -> Any:
        """A type of NumPy's own that holds every value."""
        return {"b": np.bool_, "i": np.int64, "u": np.uint64, "f": np.float64, "c": np.complex128}[self.kind]

    @property
    def limits(self) -> tuple[int, int]:
        low = -(1 << self.bits - 1) if self.kind == "i" else 0
        return low, low + (1 << self.bits) - 1

    def array(self, values: Any) -> Array:
        """Rounds floats, and wraps integers of any size."""
        if self.kind not in "iu":
            return np.asarray(values).astype(self.dtype)
        low = self.limits[0]
        wrapped = (np.asarray(values, object) - low) % (1 << self.bits) + low
        return np.asarray(wrapped, self.wide).astype(self.dtype)


def _element(name: str, library_name: str, bits: int) -> Element:
    dtype = np.dtype(getattr(ml_dtypes, library_name, library_name))
    return Element(name, dtype, "b" if name in ("i1", "bool") else name.removeprefix("b")[0], bits)


_FLOAT8S = ("E3M4", "E4M3", "E4M3FN", "E4M3FNUZ", "E4M3B11FNUZ", "E5M2", "E5M2FNUZ", "E8M0FNU")
ELEMENTS = {
    x.name: x
    for x in (
        _element("i1", "bool", 1),
        *(_element(f"i{bits}", f"int{bits}", bits) for bits in (2, 4, 8, 16, 32, 64)),
        *(_element(f"ui{bits}", f"uint{bits}", bits) for bits in (2, 4, 8, 16, 32, 64)),
        _element("f4E2M1FN", "float4_e2m1fn", 4),
        *(_element(f"f8{name}", f"float8_{name.lower()}", 8) for name in _FLOAT8S),
        _element("bf16", "bfloat16", 16),
        *(_element(f"f{bits}", f"float{bits}", bits) for bits in (16, 32, 64)),
        *(_element(f"c{bits}", f"complex{bits}", bits) for bits in (64, 128)),
    )
}
BOOL, I32, I64, F32 = (ELEMENTS[name] for name in ("i1", "i32", "i64", "f32"))
_BY_DTYPE = {x.dtype: x for x in ELEMENTS.values()}


def element_of(x: Array) -> Element:
    return _BY_DTYPE[x.dtype]


def part_of(element: Element) -> Element:
    return ELEMENTS[f"f{element.bits // 2}"] if element.kind == "c" else element


def widened(x: Array) -> Array:
    return np.asarray(x).astype(element_of(x).wide)


def edges(element: Element) -> Array:
    """The values at which an operation is most often wrong. None is subnormal as a float32 or float64."""
    if element.kind in "biu":
        (low, high), bits = element.limits, element.bits
        values = [
            0,
            1,
            2,
            3,
            7,
            -1,
            -2,
            -7,
            low,
            low + 1,
            high,
            high - 1,
            high // 3,
            bits - 1,
            bits,
            bits + 1,
        ]
        return element.array(sorted({x for x in values if low <= x <= high}))
    if element.kind == "c":
        parts = [0.0, -0.0, 1.5, -3.0, math.inf, math.nan]
        return element.array([complex(x, y) for x in parts for y in parts])
    info = ml_dtypes.finfo(element.dtype)
    least = max(float(info.smallest_subnormal), 2.0**-126) if element.bits < 64 else float(info.tiny)
    sizes = [
        0.0,
        least,
        0.3,
        0.5,
        1.0,
        1.0 + float(info.eps),
        1.5,
        2.5,
        3.0,
        100.0,
        float(info.max),
        math.inf,
    ]
    rounded = element.array([*sizes, *(-x for x in sizes), math.nan])
    _, firsts = np.unique([repr(x) for x in widened(rounded)], return_index=True)
    return rounded[np.sort(firsts)]


class Operands:
    """Seeded arrays of one element type."""

    def __init__(self, element: Element, seed: Sequence[int]) -> None:
        self.element = element
        self.random = np.random.default_rng(seed)

    def integers(self, shape: Shape, low: int, high: int) -> Array:
        return self.random.integers(low, high + 1, shape)

    def ordinary(self, *shape: int) -> Array:
        """Any integer, or a finite float of modest size."""
        element = self.element
        if not element.is_inexact:
            return self.random.integers(*element.limits, shape, element.wide, True).astype(element.dtype)
        real, imaginary = self.random.uniform(-4, 4, (2, *shape))
        return element.array(real + 1j * imaginary if element.kind == "c" else self._in_range(real))

    def mixed(self, *shape: int) -> Array:
        """Ordinary values with edge values among them."""
        x, special = self.ordinary(math.prod(shape)), edges(self.element)
        chosen = self.random.random(x.size) < 0.3
        x[chosen] = special[self.integers([chosen.sum()], 0, len(special) - 1)]
        return x.reshape(shape)

    def whole(self, *shape: int) -> Array:
        """Values from -2 to 2, whose short sums and products are exact in 16 bits."""
        if not self.element.is_inexact:
            return self.ordinary(*shape)
        real, imaginary = self.integers((2, *shape), -2, 2)
        return self.element.array(real + 1j * imaginary if self.element.kind == "c" else self._in_range(real))

    def scalar(self, value: int) -> Array:
        return self.element.array(value)

    def _in_range(self, x: Array) -> Array:
        return x if self.element.has_zero else np.abs(x) + 0.25
