"""Structural hashing of kernels: those with equal fingerprints have the same code."""

from __future__ import annotations

import dataclasses
import hashlib
import marshal
import os
import struct
from collections.abc import Hashable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from jax_tenon.compiler.graph.types import DType
from jax_tenon.compiler.loops.block import Item
from jax_tenon.compiler.loops.expr import Array, Buffer, Expr, Lookup, post_order
from jax_tenon.compiler.loops.index import Axis, Compound, Index, by_serial

# Fields that are derived from others, or that only describe.
_IGNORED = frozenset({"origin", "fused", "nodes", "blocks", "updates", "choices", "cycles"})
_HINTS = frozenset({"repeats", "expects_runs", "cold_bytes", "hotness"})
_PLAIN = frozenset({int, bool, str, type(None)})
_NUMBERED = frozenset({Expr, Array, Axis})
_SEQUENCES = tuple, list
# A function equals only itself, and another process must not mistake its address.
_TOKENS: WeakKeyDictionary[object, bytes] = WeakKeyDictionary()


def fingerprint(kernel: Item) -> bytes:
    """It walks every field, so that one added later cannot be forgotten, and keys the kernel cache."""
    first: dict[Buffer, int] = {}
    sharing = [first.setdefault(array.buffer.final, len(first)) for array in kernel.reads + kernel.writes]
    walk = _Walk()
    # Version 2 writes equal values alike, whichever of them are one object.
    description: Any = walk.describe(kernel), walk.definitions, sharing
    return hashlib.sha256(marshal.dumps(description, 2)).digest()


def lasting_name(value: object) -> str:
    """A hash that is stable across processes, and keys the tuning records.

    It ignores the contents of constant arrays and the stages' hints. It depends on the names of
    classes and the order of their fields, so a change to either orphans the stored records.
    """
    walk = _Walk(lasting=True)
    text = repr((walk.describe(value), walk.definitions))
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


@cache
def _field_names(kind: type, lasting: bool) -> list[str]:
    ignored = _IGNORED | _HINTS if lasting else _IGNORED
    return [field.name for field in dataclasses.fields(kind) if field.name not in ignored]


class _Walk:
    """Arrays, axes and expressions are numbered in the order in which they are met."""

    def __init__(self, lasting: bool = False) -> None:
        self._lasting = lasting
        self.definitions: list[Hashable] = []
        self._numbers: dict[Any, tuple[int]] = {}
        self._indices: dict[Index, Hashable] = {}

    def _define(self, x: object, definition: Hashable) -> tuple[int]:
        self.definitions.append(definition)
        number = self._numbers[x] = (len(self.definitions),)
        return number

    def describe(self, x: Any) -> Hashable:
        kind: type = type(x)
        if kind in _PLAIN:
            return x  # type: ignore[no-any-return]
        if kind in _NUMBERED:
            return self._numbers.get(x) or self._number(x)
        if kind is Index:
            if (described := self._indices.get(x)) is None:
                described = self._indices[x] = x.offset, *[(self.describe(atom), c) for atom, c in x.terms]
            return described
        if isinstance(x, _SEQUENCES):
            return tuple([self.describe(y) for y in x]) if x else ()
        if kind is float:
            return struct.pack("d", x)  # 0.0 == -0.0
        if kind is dict:
            return tuple([(self.describe(key), self.describe(y)) for key, y in x.items()]) if x else ()
        if kind is frozenset:
            return tuple(sorted(map(self.describe, sorted(x, key=by_serial)), key=repr)) if x else ()
        if isinstance(x, Compound):
            return kind.__name__, self.describe(x.inner), x.number
        if kind is Lookup:
            return kind.__name__, self.describe(x.expr), x.high
        if kind is DType:
            return x if self._lasting else x.name  # type: ignore[no-any-return]
        if isinstance(x, (int, str)):  # an enum
            return x if self._lasting else x._value_  # type: ignore[union-attr]
        if callable(x):
            return x if self._lasting else _TOKENS.setdefault(x, os.urandom(16))
        names = _field_names(kind, self._lasting)
        return kind.__name__, tuple([self.describe(getattr(x, name)) for name in names])

    def _number(self, x: Expr | Array | Axis) -> tuple[int]:
        if type(x) is Axis:
            return self._define(x, (x.extent, x.is_lane))
        if type(x) is Array:
            contents: bool | bytes = x.elements is not None
            if x.is_foldable and not self._lasting:
                assert x.elements is not None
                contents = x.elements.tobytes()
            return self._define(x, (self.describe(x.dtype), x.shape, x.strides, contents))
        assert isinstance(x, Expr)
        numbers = self._numbers
        for y in post_order([x], numbers):
            operands = tuple(map(numbers.__getitem__, y.operands))
            op, dtype = (y.op, y.dtype) if self._lasting else (y.op._value_, y.dtype.name)
            self._define(y, (op, dtype, operands, y.detail is None or self.describe(y.detail)))
        return numbers[x]
