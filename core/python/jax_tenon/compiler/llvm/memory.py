"""Loads and stores. Offsets count elements, and a bool takes a byte."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from jax_tenon.compiler.graph.types import BOOL, I32, I64, U8, DType
from jax_tenon.compiler.llvm.function import Function
from jax_tenon.compiler.llvm.values import POINTER, Value, type_suffix, type_text


def advance(pointer: Value, offset: Value | int, dtype: DType) -> Value:
    """The address of an element, or with a vector of offsets a vector of addresses."""
    f = pointer.function
    element = type_text(U8 if dtype is BOOL else dtype)
    if isinstance(offset, Value):
        if offset.number == 0 and offset.lanes == 1:
            return pointer
        text = f"getelementptr {element}, {pointer.type} {pointer.text}, {offset.type} {offset.text}"
        return f.pure(text, pointer.dtype, max(offset.lanes, pointer.lanes), max(pointer.depth, offset.depth))
    if offset == 0:
        return pointer
    text = f"getelementptr {element}, {pointer.type} {pointer.text}, i64 {offset}"
    return f.pure(text, pointer.dtype, pointer.lanes, pointer.depth)


def load(
    pointer: Value,
    dtype: DType,
    lanes: int = 1,
    *,
    mask: Value | None = None,
    steady: bool = False,
    alignment: int = 0,
) -> Value:
    """Loads from one address, or gathers from a vector of them. Lanes outside `mask` are zero.

    A steady load may be shared and hoisted: its memory does not change within the section.
    """
    f, stored = pointer.function, U8 if dtype is BOOL else dtype
    lanes = max(lanes, pointer.lanes)
    depth = pointer.depth
    if mask is None and pointer.lanes == 1:
        alignment = alignment or (1 if f.machine.is_x86 else stored.size)  # see `runtime/lending.h`
        text = f"load {type_text(stored, lanes)}, {pointer.type} {pointer.text}, align {alignment}"
    else:
        mask = f.constant(True, BOOL, lanes) if mask is None else mask
        depth = max(depth, mask.depth)
        kind = "load" if pointer.lanes == 1 else "gather"
        name = f"llvm.masked.{kind}.{type_suffix(stored, lanes)}.{type_suffix(POINTER, pointer.lanes)}"
        arguments = pointer, f.constant(stored.size, I32), mask, f.constant(0, stored, lanes)
        text = f.declare(name, type_text(stored, lanes), arguments)
    value = f.pure(text, stored, lanes, depth) if steady else f.effect(text, stored, lanes)
    return value.ne(0) if dtype is BOOL else value


def gather(base: Value, offsets: Value, dtype: DType, *, steady: bool = False) -> Value:
    """Loads an element for each lane of `offsets`."""
    if base.function.machine.has_quick_gather:
        return load(advance(base, offsets, dtype), dtype, steady=steady)
    singles = (advance(base, offsets.lane(i).cast(I64), dtype) for i in range(offsets.lanes))
    return assemble([load(address, dtype, steady=steady) for address in singles])


def assemble(scalars: Sequence[Value]) -> Value:
    f, dtype, lanes = scalars[0].function, scalars[0].dtype, len(scalars)
    vector, depth = f"{type_text(dtype, lanes)} poison", 0
    for position, x in enumerate(scalars):
        depth = max(depth, x.depth)
        result = f.pure(f"insertelement {vector}, {x}, i32 {position}", dtype, lanes, depth)
        vector = repr(result)
    return result


def store(pointer: Value, value: Value, alignment: int = 0, *, mask: Value | None = None) -> None:
    """Stores to one address, or scatters to a vector of them, lowest lane first."""
    f = pointer.function
    value = value.cast(U8) if value.dtype is BOOL else value
    if mask is not None:
        name = f"llvm.masked.store.{type_suffix(value.dtype, value.lanes)}.p0"
        f.call(name, value, pointer, f.constant(value.dtype.size, I32), mask)
        return
    if pointer.lanes == 1 and value.lanes == 3 and value.dtype.size == 1 and not f.machine.is_x86:
        # LLVM 22 aborts for AArch64 when one store takes three bytes truncated from int64.
        store(pointer, value.shuffle([0, 1]))
        store(advance(pointer, 2, U8), value.lane(2))
        return
    if pointer.lanes == 1:
        f.line(f"store {value}, {pointer}, align {alignment or value.dtype.size}")
        return
    name = f"llvm.masked.scatter.{type_suffix(value.dtype, value.lanes)}.{type_suffix(POINTER, value.lanes)}"
    f.call(name, value, pointer, f.constant(value.dtype.size, I32), f.constant(True, BOOL, value.lanes))


def record(f: Function, fields: Sequence[Value | int]) -> Value:
    """A structure of pointers and int64 on the stack."""
    start = f.allocate(f"[{len(fields)} x i64]")
    for number, field in enumerate(fields):
        store(advance(start, number, I64), f.constant(field, I64) if isinstance(field, int) else field)
    return start


def table(f: Function, words: Sequence[int]) -> Value:
    """A constant array of int64."""
    elements = ", ".join([f"i64 {word}" for word in words])
    symbol = "table_" + hashlib.blake2b(elements.encode(), digest_size=12).hexdigest()
    f.module.definitions[symbol] = f"@{symbol} = internal constant [{len(words)} x i64] [{elements}]"
    return Value(f, POINTER, 1, f"@{symbol}", 0)


def copy(target: Value, source: Value, size: Value | int) -> None:
    f = target.function
    size = size if isinstance(size, Value) else f.constant(size, I64)
    f.call("llvm.memcpy.p0.p0.i64", target, source, size, f.constant(False, BOOL))


def prefetch(pointer: Value, level: int = 1) -> None:
    """Asks for a line that will be read soon, in the cache of this level. Any address is safe."""
    f = pointer.function
    f.call("llvm.prefetch.p0", pointer, *(f.constant(n, I32) for n in (0, 4 - level, 1)))
