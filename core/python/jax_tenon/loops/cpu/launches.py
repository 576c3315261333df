"""Wraps kernels, sorts and small loops as functions that the CPU driver can launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_tenon.graph.types import I64
from jax_tenon.llvm import memory
from jax_tenon.llvm.function import Function
from jax_tenon.llvm.library import Library
from jax_tenon.llvm.values import POINTER, Value
from jax_tenon.loops.block import Branch, Call, Item, Loop, Sort
from jax_tenon.loops.cpu.context import Context
from jax_tenon.loops.cpu.kernel import Kernel
from jax_tenon.loops.cpu.native import NativeLoop, inner_items
from jax_tenon.loops.cpu.sorting import emit_sort, sort_tasks
from jax_tenon.loops.cpu.target import CpuTarget
from jax_tenon.loops.expr import Array, Buffer

_LARGEST_NATIVE_LOOP = 2000  # items; LLVM's time grows faster than a function's length
_MOST_INLINED_POINTS = 64


class Entry(NamedTuple):
    symbol: str
    buffers: list[Buffer]
    tasks: int
    workers: int


def _tasks(item: Item, target: CpuTarget) -> int:
    return (
        item.task.extent
        if isinstance(item, Kernel)
        else sort_tasks(item, target)
        if isinstance(item, Sort)
        else 1
    )


def runs_natively(item: Item, target: CpuTarget) -> bool:
    """Whether a loop holds nothing that needs the core's executor or would gain from threads."""
    inner = list(inner_items(item))
    serial = all(not isinstance(x, Call) and min(_tasks(x, target), target.threads) == 1 for x in inner)
    return isinstance(item, Loop | Branch) and serial and len(inner) <= _LARGEST_NATIVE_LOOP


class Launcher:
    """An entry is `void entry(void* const* arguments, int64 task, int64 worker, const int32* stop)`."""

    def __init__(self, target: CpuTarget, library: Library) -> None:
        self._target, self._library = target, library

    def entry(self, item: Item) -> Entry:
        if isinstance(item, Loop | Branch):
            return self._native_entry(item)
        arrays = [*item.reads, *item.writes]

        def body(f: Function, arguments: list[Value], scratch: Value) -> int:
            return self._emit(item, f, dict(zip(arrays, arguments, strict=True)), f.parameters[1], scratch)

        return self._entry([array.buffer.final for array in arrays], _tasks(item, self._target), body)

    def _entry(
        self, buffers: Sequence[Buffer], tasks: int, body: Callable[[Function, list[Value], Value], int]
    ) -> Entry:
        f = self._library.function([POINTER, I64, I64, POINTER])
        table, _, worker, _ = f.parameters
        arguments = [memory.load(memory.advance(table, i, POINTER), POINTER) for i in range(len(buffers))]
        scratch_bytes = body(f, arguments, Value(f, POINTER, 1, "%scratch", 0))
        workers = min(tasks, self._target.threads)
        if scratch_bytes:  # the last argument has a part for each worker
            f.prepend(f"%slot = getelementptr ptr, {table}, i64 {len(buffers)}\n%all = load ptr, ptr %slot")
            f.prepend(f"%scratch = getelementptr [{scratch_bytes} x i8], ptr %all, {worker}")
            buffers = [*buffers, Buffer(scratch_bytes * workers, "scratch")]
        else:
            f.prepend("%scratch = getelementptr i8, ptr null, i64 0")
        return Entry(self._library.add(f), list(buffers), tasks, workers)

    def _emit(
        self, item: Item, f: Function, pointers: dict[Array, Value], task: Value, scratch: Value
    ) -> int:
        context = Context(f, pointers, scratch, self._target, self._library)
        if isinstance(item, Kernel):
            item.emit(context, task)
        else:
            assert isinstance(item, Sort)
            emit_sort(context, item, task)
        return context.scratch_bytes

    def _native_entry(self, loop: Item) -> Entry:
        native = NativeLoop(loop)

        def body(f: Function, arguments: list[Value], scratch: Value) -> int:
            needs = [0]
            native.emit(
                f,
                arguments,
                f.parameters[3],
                lambda item, pointers: needs.append(self._call(item, f, pointers, scratch)),
            )
            return max(needs)

        return self._entry(native.arguments, 1, body)

    def _call(self, item: Item, caller: Function, pointers: dict[Array, Value], scratch: Value) -> int:
        """Straight code goes in line, where it can use registers. Anything else is shared between its users."""
        if isinstance(item, Kernel) and item.schedule is not None and item.schedule.is_straight:
            if item.members[0].stage.points <= _MOST_INLINED_POINTS:
                return self._emit(item, caller, pointers, caller.constant(0, I64), scratch)
        f = self._library.function([POINTER] * (len(pointers) + 1))
        own, tasks = dict(zip(pointers, f.parameters, strict=False)), _tasks(item, self._target)
        if tasks == 1:
            needed = self._emit(item, f, own, f.constant(0, I64), f.parameters[-1])
        else:
            with f.loop(0, tasks) as task:
                needed = self._emit(item, f, own, task, f.parameters[-1])
        caller.call(self._library.add(f), *pointers.values(), scratch)
        return needed
