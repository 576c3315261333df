"""Emits expressions for one thread: scalars, 32-bit indices, and vectorised loads and stores."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from jax_tenon.compiler.graph.types import BOOL, I32, I64, DType
from jax_tenon.compiler.llvm import memory
from jax_tenon.compiler.llvm.values import SHARED_POINTER, Value
from jax_tenon.compiler.loops.expr import Access, Array, Expr
from jax_tenon.compiler.loops.index import Index
from jax_tenon.compiler.loops.values import Evaluator

MAX_ACCESS_BYTES = 16
_MAX_ACCESS_LANES = 8


def counter_type(limit: int) -> DType:
    """Leaves room for a last step past the limit."""
    return I32 if limit < 1 << 30 else I64


def max_access_lanes(dtype: DType) -> int:
    return min(_MAX_ACCESS_LANES, MAX_ACCESS_BYTES // dtype.size)


class ThreadEvaluator(Evaluator):
    def _counter_type(self, limit: int) -> DType:
        return counter_type(limit)

    def index(self, index: Index) -> Value:
        dtype = I32 if index.reach < 1 << 31 else I64
        terms = (self._atom(atom).cast(dtype) * coefficient for atom, coefficient in index.terms)
        total = self.function.constant(0, dtype)
        for term in sorted(terms, key=lambda value: value.depth):
            total = total + term
        return total + index.offset

    def address(self, array: Array, offset: Index) -> Value:
        varying = memory.advance(self.pointers[array], self.index(offset - offset.offset), array.dtype)
        return memory.advance(varying, offset.offset, array.dtype)

    def load_vector(self, array: Array, offset: Index, count: int) -> Value:
        steady = array not in self.changing and self.pointers[array].dtype is not SHARED_POINTER
        address = self.address(array, offset)
        return memory.load(address, array.dtype, count, steady=steady, alignment=_alignment(array, offset))

    def _load(self, access: Access) -> Value:
        return self.load_vector(access.array, _clamped_offset(access), 1)

    def _load_interleaved(self, loads: list[Expr]) -> None:
        for run, start in _vector_accesses([x for x in loads if all(y in self.known for y in x.inputs)]):
            vector = self.load_vector(run[0].access.array, start, len(run))
            self.known.update((x, vector.lane(i)) for i, x in enumerate(run))

    def store(self, stores: Sequence[Expr], values: Sequence[Value]) -> None:
        pending = dict(zip(stores, values, strict=True))
        self.values([x for store in stores for x in store.inputs[1:]])
        for run, start in _vector_accesses(stores):
            array, vector = run[0].access.array, memory.assemble([pending.pop(x) for x in run])
            memory.store(self.address(array, start), vector, _alignment(array, start))
        for x, value in pending.items():
            memory.store(self.address(x.access.array, x.access.offset), value)


def _clamped_offset(access: Access) -> Index:
    """Clamps a load that may fall outside its array."""
    _, (offset,), checks = access.flattened()
    for index, size, stride in checks or ():
        offset += (index.clamp(size - 1) - index) * stride
    return offset


def _alignment(array: Array, offset: Index) -> int:
    elements = math.gcd(offset.offset, *(coefficient for _, coefficient in offset.terms))
    return math.gcd(elements * array.dtype.size, MAX_ACCESS_BYTES)


def _vector_accesses(accesses: Sequence[Expr]) -> Iterator[tuple[list[Expr], Index]]:
    """Accesses to consecutive elements, in runs that are aligned to their length."""
    families: dict[tuple[Array, Index], dict[int, Expr]] = {}
    for x in accesses if len(accesses) > 1 else ():
        if x.dtype is not BOOL:
            offset = _clamped_offset(x.access)
            families.setdefault((x.access.array, offset - offset.offset), {})[offset.offset] = x
    for (array, varying), members in families.items():
        for start in sorted(members):
            count = min(max_access_lanes(array.dtype), _alignment(array, varying + start) // array.dtype.size)
            while count > 1 and not all(start + i in members for i in range(count)):
                count //= 2
            if count > 1:
                yield [members.pop(start + i) for i in range(count)], varying + start
