"""What a kernel has to hand while it is being emitted."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from jax_tenon.graph.types import U8
from jax_tenon.llvm import memory
from jax_tenon.llvm.function import Function
from jax_tenon.llvm.library import Library
from jax_tenon.llvm.values import Value
from jax_tenon.loops.cpu.cost import CostModel
from jax_tenon.loops.cpu.scheduler import choose_schedule
from jax_tenon.loops.cpu.target import CpuTarget
from jax_tenon.loops.expr import Array
from jax_tenon.loops.nest import emit_nest
from jax_tenon.loops.normalise import normalise
from jax_tenon.loops.stage import Stage
from jax_tenon.loops.values import Evaluator

_ALIGNMENT = 64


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
        self.scratch_bytes = 0  # the most that one worker needs
        self._scratch, self._taken = scratch, 0

    def take(self, size: int) -> Value:
        """Memory of this worker's own, until the end of the enclosing `frame`."""
        pointer = memory.advance(self._scratch, self._taken, U8)
        self._taken += -(-size // _ALIGNMENT) * _ALIGNMENT
        self.scratch_bytes = max(self.scratch_bytes, self._taken)
        return pointer

    def local(self, array: Array) -> Array:
        self.evaluator.pointers[array] = self.take(array.bytes)
        return array

    @contextmanager
    def frame(self) -> Iterator[None]:
        taken = self._taken
        yield
        self._taken = taken

    def nest(self, stage: Stage, may_repeat: bool) -> None:
        stage = normalise(stage)
        emit_nest(self.evaluator, stage, choose_schedule(CostModel(stage, self.target)), may_repeat)
