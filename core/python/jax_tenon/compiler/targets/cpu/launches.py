"""Wraps kernels, sorts and small loops as functions that the CPU driver can launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from textwrap import indent

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import I64
from jax_tenon.compiler.llvm import memory
from jax_tenon.compiler.llvm.function import Function
from jax_tenon.compiler.llvm.kernel_cache import Emitted
from jax_tenon.compiler.llvm.library import Library
from jax_tenon.compiler.llvm.values import POINTER, Value
from jax_tenon.compiler.loops.block import Branch, Call, Hotness, Item, Loop, ParallelLoop
from jax_tenon.compiler.loops.expr import Buffer
from jax_tenon.compiler.loops.fingerprint import fingerprint
from jax_tenon.compiler.targets.cpu.context import Context
from jax_tenon.compiler.targets.cpu.emission import emit_kernel
from jax_tenon.compiler.targets.cpu.kernel import Kernel
from jax_tenon.compiler.targets.cpu.matmul.pack_cache import PackLayout, cache_argument, steady_reads
from jax_tenon.compiler.targets.cpu.native import MAX_NATIVE_LOOP, NativeLoop
from jax_tenon.compiler.targets.cpu.outlining import is_inlined
from jax_tenon.compiler.targets.cpu.planning import KernelSchedule, plan_kernel
from jax_tenon.compiler.targets.cpu.prebuilt import Prebuilt
from jax_tenon.compiler.targets.cpu.routine_calls import RoutineCall
from jax_tenon.compiler.targets.cpu.strided.kernels import StridedKernel
from jax_tenon.compiler.targets.cpu.strided.row_functions import row_kernel
from jax_tenon.compiler.targets.cpu.target import CpuTarget
from jax_tenon.support.lazy import lazy
from jax_tenon.support.structs import NamedTuple

matmul_launch = lazy("compiler.targets.cpu.lone_matmuls:matmul_launch")
plan_small_dot = lazy("compiler.targets.cpu.lone_matmuls:plan_small_dot")


class Entry(NamedTuple):
    symbol: str
    buffers: list[Buffer]
    tasks: int
    workers: int


def runs_natively(item: Item, target: CpuTarget) -> bool:
    """Whether a loop holds nothing that needs the core's executor or would gain from threads."""
    if isinstance(item, ParallelLoop):
        return True
    inner = list(item.inner_items())
    threaded = target.threads > 1 and any(_tasks(x) > 1 for x in inner)
    return (
        not threaded
        and len(inner) <= MAX_NATIVE_LOOP
        and not any(isinstance(x, Call | ParallelLoop) for x in inner)
    )


def _tasks(item: Item) -> int:
    if isinstance(item, RoutineCall):
        return item.tasks
    return item.grid.task.extent if isinstance(item, Kernel) else 1


def _is_lone_dot(kernel: Kernel) -> bool:
    if len(kernel.members) > 1 or kernel.partials:
        return False
    stage = kernel.stages[0]
    return stage.matmul is not None or any(x.operands[-1].op is Op.MUL for x in stage.reductions)


def _key(kernel: Kernel) -> bytes:
    return fingerprint(kernel) + repr(steady_reads(kernel)).encode()


def _is_worth_optimising(item: Item) -> bool:
    if isinstance(item, RoutineCall):  # its entry only passes arguments on
        return False
    return item.hotness > Hotness.NEGLIGIBLE


class Launcher:
    """An entry is `void entry(void* const* arguments, int64 task, int64 worker, const int32* stop)`."""

    def __init__(self, target: CpuTarget, library: Library) -> None:
        self._target, self._library = target, library
        self._matmuls: dict[bytes, Prebuilt | None] = {}  # by fingerprint
        self._planned: dict[Kernel, KernelSchedule] = {}  # and still to be emitted
        self.schedules: list[tuple[Kernel, KernelSchedule]] = []

    def describe_schedules(self) -> str:
        return "".join(f"{x.origin.name}\n{indent(str(schedule), '  ')}\n" for x, schedule in self.schedules)

    def entry(self, item: Kernel | StridedKernel | RoutineCall | Loop | Branch) -> Entry:
        if prebuilt := self._prebuilt(item):
            buffers, tasks, item.cycles = prebuilt.buffers(), prebuilt.tasks, prebuilt.cycles
            symbol = prebuilt.entry or f"{self._target.runtime}_kernel_{prebuilt.name}"
            scratch_bytes = prebuilt.scratch_bytes
            if prebuilt.packs and isinstance(item, Kernel):
                buffers.append(cache_argument(item, *prebuilt.packs))
        elif isinstance(item, Kernel):
            buffers, tasks = [array.buffer.final for array in item.arrays], item.grid.task.extent
            symbol, scratch_bytes, *_ = emitted = self._once(item, b"entry", self._define_kernel)
            if steady_reads(item):
                buffers.append(cache_argument(item, emitted.packed_bytes, emitted.packed_reads))
        elif isinstance(item, RoutineCall):
            buffers, tasks = [array.buffer.final for array in item.arrays], item.tasks
            symbol, scratch_bytes = self._define_entry(item, len(buffers), partial(self._emit_routine, item))
        else:
            loop = NativeLoop(item)
            buffers, tasks = loop.arguments, (isinstance(item, ParallelLoop) and item.trips) or 1
            symbol, scratch_bytes = self._define_entry(item, len(buffers), partial(self._emit_loop, loop))
        workers = min(tasks, self._target.threads)
        scratch = [Buffer(scratch_bytes * workers, "scratch")] if scratch_bytes else []
        return Entry(symbol, buffers + scratch, tasks, workers)

    def _once(self, kernel: Kernel, kind: bytes, define: Callable[[Kernel], Emitted]) -> Emitted:
        """Layers repeat, and so do the kernels of an edited program."""
        emitted = self._library.kernel(kind + _key(kernel), partial(define, kernel))
        kernel.cycles = emitted.cycles
        return emitted

    def _define_kernel(self, kernel: Kernel) -> Emitted:
        layout, count = PackLayout(kernel), len(kernel.arrays)

        def body(f: Function, arguments: list[Value], scratch: Value) -> int:
            cache = (layout, arguments[count]) if len(arguments) > count else None
            return self._emit(kernel, arguments[:count], f.parameters[1], scratch, cache)

        symbol, scratch_bytes = self._define_entry(kernel, count + bool(steady_reads(kernel)), body)
        return Emitted(symbol, scratch_bytes, kernel.cycles, layout.bytes, layout.sources)

    def _prebuilt(self, item: Item) -> Prebuilt | None:
        if isinstance(item, StridedKernel):
            if (launch := item.launch()).name:
                return launch
            return launch._replace(entry=row_kernel(item.stage, item.match.nest, self._target, self._library))
        if isinstance(item, Kernel) and self._target.has_prebuilt and _is_lone_dot(item):
            return self._matmul(item)
        return None

    def _matmul(self, kernel: Kernel) -> Prebuilt | None:
        if kernel.stages[0].matmul is None:
            schedule = plan_small_dot(kernel, self._target)
            small: Prebuilt | None = schedule and matmul_launch(kernel, schedule, self._target, self._library)
            return small
        if (key := _key(kernel)) not in self._matmuls:
            schedule = self._planned[kernel] = plan_kernel(kernel, self._target)
            self._matmuls[key] = matmul_launch(kernel, schedule, self._target, self._library)
            if self._matmuls[key]:
                self.schedules.append((kernel, self._planned.pop(kernel)))
        found = self._matmuls[key]
        return found and found._replace(arrays=kernel.arrays)

    def _define_entry(
        self, item: Item, count: int, body: Callable[[Function, list[Value], Value], int]
    ) -> tuple[str, int]:
        f = self._library.function([POINTER, I64, I64, POINTER])
        table, _, worker, _ = f.parameters
        arguments = [memory.load(memory.advance(table, i, POINTER), POINTER) for i in range(count)]
        scratch_bytes = body(f, arguments, Value(f, POINTER, 1, "%scratch", 0))
        text = "%scratch = getelementptr i8, ptr null, i64 0"
        if scratch_bytes:  # one more argument has a part for each worker
            text = f"%slot = getelementptr ptr, {table}, i64 {count}\n%all = load ptr, ptr %slot\n"
            text += f"%scratch = getelementptr [{scratch_bytes} x i8], ptr %all, {worker}"
        f.prepend(text, first=True)
        return self._library.add(f, _is_worth_optimising(item)), scratch_bytes

    def _emit(
        self,
        kernel: Kernel,
        pointers: Sequence[Value],
        task: Value,
        scratch: Value,
        cache: tuple[PackLayout, Value] | None = None,
    ) -> int:
        places = dict(zip(kernel.arrays, pointers, strict=True))
        context = Context(task.function, places, scratch, self._target, self._library)
        context.pack_cache = cache
        schedule = self._planned.pop(kernel, None) or plan_kernel(kernel, self._target)
        self.schedules.append((kernel, schedule))
        kernel.cycles = schedule.cycles
        emit_kernel(context, kernel, schedule, task)
        return context.finish()

    def _emit_routine(self, call: RoutineCall, f: Function, arguments: list[Value], _: Value) -> int:
        call.emit(arguments, f.parameters[1], self._target)
        return 0

    def _emit_loop(self, loop: NativeLoop, f: Function, arguments: list[Value], scratch: Value) -> int:
        return loop.emit(arguments, scratch, self._library, self._call)

    def _call(self, kernel: Kernel | RoutineCall, pointers: list[Value], scratch: Value) -> int:
        if isinstance(kernel, RoutineCall):
            kernel.emit(pointers, None, self._target)
            return 0
        caller = scratch.function
        if is_inlined(kernel):
            return self._emit(kernel, pointers, caller.constant(0, I64), scratch)
        symbol, needed, *_ = self._once(kernel, b"callee", self._define_callee)
        caller.call(symbol, *pointers, scratch)
        return needed

    def _define_callee(self, kernel: Kernel) -> Emitted:
        f = self._library.function([POINTER] * (len(kernel.arrays) + 1))
        tasks = kernel.grid.task.extent
        with f.loop(0, tasks) if tasks > 1 else nullcontext(f.constant(0, I64)) as task:
            needed = self._emit(kernel, f.parameters[:-1], task, f.parameters[-1])
        return Emitted(self._library.add(f, _is_worth_optimising(kernel)), needed, kernel.cycles)
