"""What a kernel has to hand while it is being emitted."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from jax_tenon.compiler.graph.types import I64, U8
from jax_tenon.compiler.llvm import memory
from jax_tenon.compiler.llvm.function import Function
from jax_tenon.compiler.llvm.library import Library
from jax_tenon.compiler.llvm.values import POINTER, Value
from jax_tenon.compiler.loops.expr import Array, Expr, Form, post_order
from jax_tenon.compiler.loops.index import Axis, row_major
from jax_tenon.compiler.loops.nest import emit_nest
from jax_tenon.compiler.loops.normalise import normalise
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.values import Evaluator
from jax_tenon.compiler.targets.cpu.cost import CostModel
from jax_tenon.compiler.targets.cpu.target import CpuTarget
from jax_tenon.compiler.targets.cpu.vectorise import choose_schedule

_ALIGNMENT = 64
_MAX_KEPT_BYTES = 576 << 10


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
        self.inputs: set[Array] = set()  # arrays that do not change while the kernel runs
        self.tile_counters: list[Axis] = []  # of a task's loop over several tiles, fastest last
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
        """Memory of this worker's own, until the end of the enclosing `frame` or its release."""
        size, start = -(-size // _ALIGNMENT) * _ALIGNMENT, 0
        for taken in sorted(self._taken.values(), key=lambda taken: taken.start):
            if start + size > taken.start:
                start = max(start, taken.stop)
        self._taken[owner or object()] = range(start, start + size)
        self._is_used, self._peak = True, max(self._peak, start + size)
        return memory.advance(self._scratch, start, U8)

    def local(self, array: Array) -> Array:
        self.evaluator.pointers[array] = self.take(array.bytes, array)
        return array

    def filling(self, array: Array, source: Expr, varying: frozenset[Axis]) -> Iterator[None]:
        """Gives the array memory, and yields where to fill it from `source`, which varies with those loops.

        If successive tiles would fill it alike, it is kept, and filled only when it changes.
        """
        loaded = {x.access.array for x in post_order([source]) if x.op is Form.LOAD}
        counters = [axis for axis in self.tile_counters if axis in varying]
        repeats = self.tile_counters and self.tile_counters[-1] not in counters and varying <= {*counters}
        if not repeats or not loaded <= self.inputs or self._kept + array.bytes > _MAX_KEPT_BYTES:
            self.local(array)
            yield
            return
        f, evaluator, self._is_used = self.function, self.evaluator, True
        self._kept += -(-array.bytes // _ALIGNMENT) * _ALIGNMENT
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

    def nest(self, stage: Stage, may_repeat: bool) -> None:
        stage = normalise(stage)
        emit_nest(self.evaluator, stage, choose_schedule(CostModel(stage, self.target)), may_repeat)
