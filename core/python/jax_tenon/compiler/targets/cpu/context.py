"""The state of a kernel's emission: its function, its arrays' addresses and its worker's scratch memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from jax_tenon.choices.options import choosing
from jax_tenon.compiler.graph.types import I64, U8
from jax_tenon.compiler.llvm import memory
from jax_tenon.compiler.llvm.function import Function
from jax_tenon.compiler.llvm.library import Library
from jax_tenon.compiler.llvm.values import POINTER, Value
from jax_tenon.compiler.loops.block import Hotness
from jax_tenon.compiler.loops.expr import Access, Array, Expr, Form, post_order
from jax_tenon.compiler.loops.index import Axis, Index, row_major
from jax_tenon.compiler.loops.nest import emit_nest
from jax_tenon.compiler.loops.normalise import normalise
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.values import CACHE_LINE, Evaluator
from jax_tenon.compiler.targets.cpu.cost import CostModel
from jax_tenon.compiler.targets.cpu.target import CpuTarget
from jax_tenon.compiler.targets.cpu.vectorise import choose_schedule

if TYPE_CHECKING:
    from jax_tenon.compiler.targets.cpu.matmul.pack_cache import PackLayout

MAX_KEPT_BYTES = 576 << 10


def nest_of(axes: Sequence[Axis], stores: Sequence[Expr], predicate: Expr | None = None) -> Stage:
    return Stage(tuple(axis for axis in axes if axis.extent > 1), tuple(stores), predicate)


def flat(array: Array, offset: Index) -> Access:
    return Access(array, (offset,), ())


class Context:
    def __init__(
        self,
        function: Function,
        pointers: dict[Array, Value],
        scratch: Value,
        target: CpuTarget,
        library: Library,
    ) -> None:
        self.function, self.target, self.library = function, target, library
        self.evaluator = Evaluator(function, pointers)
        self.hotness = Hotness.HOT  # of the stage that is being emitted
        self.inputs: set[Array] = set()  # arrays that do not change while the kernel runs
        self.tile_counters: Sequence[Axis] = ()  # of a task's loop over several tiles, fastest last
        self.pack_cache: tuple[PackLayout, Value] | None = None
        # What is kept from tile to tile lies below this point of the worker's memory, and the rest above.
        self._scratch = Value(function, POINTER, 1, "%" + function.fresh(), scratch.depth)
        self._base, self._kept, self._peak = scratch, 0, 0
        self._is_used = False
        self._taken: dict[object, range] = {}

    def finish(self) -> int:
        """Returns the bytes that one worker needs."""
        if self._is_used:
            self.function.prepend(f"{self._scratch.text} = getelementptr i8, {self._base}, i64 {self._kept}")
        return self._kept + self._peak

    def take(self, size: int, owner: object = None) -> Value:
        """Scratch memory, until the end of the enclosing `frame` or its release."""
        size, start = -(-size // CACHE_LINE) * CACHE_LINE, 0
        for taken in sorted(self._taken.values(), key=lambda taken: taken.start):
            if start + size > taken.start:
                start = max(start, taken.stop)
        self._taken[owner or object()] = range(start, start + size)
        self._is_used, self._peak = True, max(self._peak, start + size)
        return memory.advance(self._scratch, start, U8)

    def local(self, array: Array) -> Array:
        self.evaluator.pointers[array] = self.take(array.bytes, array)
        return array

    def is_local(self, array: Array) -> bool:
        return array in self._taken

    def filling(self, array: Array, source: Expr, varying: frozenset[Axis]) -> Iterator[None]:
        """Gives the array memory, and yields where to fill it from `source`, which varies with those loops.

        If successive tiles would fill it alike, it is kept, and filled only when it changes.
        """
        loaded = {x.access.array for x in post_order([source]) if x.op is Form.LOAD}
        counters = [axis for axis in self.tile_counters if axis in varying]
        repeats = self.tile_counters and self.tile_counters[-1] not in counters and varying <= {*counters}
        if not repeats or not loaded <= self.inputs or self._kept + array.bytes > MAX_KEPT_BYTES:
            self.local(array)
            yield
            return
        f, evaluator, self._is_used = self.function, self.evaluator, True
        self._kept += -(-array.bytes // CACHE_LINE) * CACHE_LINE
        evaluator.pointers[array] = memory.advance(self._scratch, -self._kept, U8)
        filled_for = f.allocate("i64")
        f.prepend(f"store i64 -1, {filled_for}")
        key = evaluator.index(
            row_major([axis.index for axis in counters], [axis.extent for axis in counters])
        )
        with f.when(memory.load(filled_for, I64).ne(key)):
            memory.store(filled_for, key)
            yield

    def release(self, array: Array) -> None:
        del self._taken[array]

    @contextmanager
    def frame(self) -> Iterator[None]:
        taken = dict(self._taken)
        yield
        self._taken = taken

    def nest(self, stage: Stage, may_repeat: bool, prefetch_bytes: Mapping[Array, int] | None = None) -> None:
        """Emits a helper nest, such as packing or an epilogue. It has the default schedule, never tuned."""
        stage.hotness = min(stage.hotness, self.hotness)
        with choosing(None):
            schedule = choose_schedule(CostModel(stage := normalise(stage), self.target))
        if prefetch_bytes:
            schedule = replace(schedule, prefetch_bytes=prefetch_bytes)
        emit_nest(self.evaluator, stage, schedule, may_repeat)
