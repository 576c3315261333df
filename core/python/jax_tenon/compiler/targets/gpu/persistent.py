"""The persistent kernel: one workgroup runs a whole loop or branch of small kernels in one launch."""

from __future__ import annotations

import math
from dataclasses import dataclass

from jax_tenon.compiler.graph.types import I32, I64, unsigned
from jax_tenon.compiler.llvm import memory
from jax_tenon.compiler.llvm.function import Variable
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops.block import Alias, Block, Branch, Item, Loop, Move
from jax_tenon.compiler.loops.expr import Array, Buffer
from jax_tenon.compiler.targets.gpu.kernel import Kernel, emit_workgroups
from jax_tenon.compiler.targets.gpu.schedule import KernelSchedule
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.values import MAX_ACCESS_BYTES
from jax_tenon.compiler.targets.gpu.workgroup import Workgroup

_MAX_ITEMS = 160
_MAX_WORKGROUPS = 8  # of a kernel; one workgroup gets through so many in less time than a launch takes
_MAX_WORK = 1 << 17
_MAX_MOVED_BYTES = 32 << 10
_MAX_SHARED_BUFFER_BYTES = 4096
# A loop returns to the host this often, so that Ctrl-C works and no watchdog takes it for a hang.
MAX_INSTRUCTIONS_PER_LAUNCH = 1 << 23
_BARRIER_INSTRUCTIONS = 64


@dataclass(frozen=True)
class PersistentSchedule(KernelSchedule):
    max_trips: int  # of a loop, in one launch
    in_shared_memory: tuple[Buffer, ...]
    arguments: tuple[Buffer, ...]


def plan_persistent(item: Item, target: GpuTarget) -> PersistentSchedule | None:
    """None if the item holds something that needs the host, or would gain from the whole device."""
    inner = [x for x in item.inner_items() if not isinstance(x, Alias)]
    if len(inner) > _MAX_ITEMS or not all(_is_small(x, target) for x in inner):
        return None
    # A branch cannot pause, so the host takes it, and a loop of unknown length inside it becomes outermost.
    if isinstance(item, Branch) and any(isinstance(x, Loop) and x.trips is None for x in inner):
        return None
    # Only an outermost loop can pause. So if one trip is too long, the loops inside it must be outermost.
    max_trips = MAX_INSTRUCTIONS_PER_LAUNCH // _instructions_per_trip(item, target)
    if max_trips == 0:
        return None
    used = list(dict.fromkeys(buffer for x in (item, *inner) for buffer in x.buffers()))
    in_shared = _promoted_to_shared(used, [x for x in inner if isinstance(x, Kernel)], target)
    outside = {array.buffer.final for array in (*item.reads, *item.writes)}
    arguments = tuple(x for x in used if x in outside or x.constant is not None or x not in in_shared)
    if len(arguments) >= target.most_arguments:
        return None
    return PersistentSchedule(target.threads, max_trips, in_shared, arguments)


def _instructions_per_trip(item: Item, target: GpuTarget) -> int:
    """A loop inside it whose length is not known counts as one trip, and a branch as its longest side."""
    if isinstance(item, Kernel):
        return _BARRIER_INSTRUCTIONS + item.instructions(target)
    blocks = [
        sum(
            _instructions_per_trip(x, target) * (x.trips or 1 if isinstance(x, Loop) else 1)
            for x in block.items
        )
        for block in item.blocks
    ]
    return _BARRIER_INSTRUCTIONS + (sum(blocks) if isinstance(item, Loop) else max(blocks, default=0))


def _is_small(item: Item, target: GpuTarget) -> bool:
    if isinstance(item, Kernel):
        work = sum(stage.trips(x.axes) for stage in item.stages for x in stage.accesses)
        has_same_size = item.schedule.workgroup_size == target.threads
        return has_same_size and item.workgroups(target) <= _MAX_WORKGROUPS and work <= _MAX_WORK
    return item.target.size <= _MAX_MOVED_BYTES if isinstance(item, Move) else isinstance(item, Loop | Branch)


def _promoted_to_shared(
    buffers: list[Buffer], kernels: list[Kernel], target: GpuTarget
) -> tuple[Buffer, ...]:
    """The smallest buffers that fit in the shared memory that the kernels leave, unless atomics use them."""
    atomic = {buffer for x in kernels if x.uses_atomics for buffer in x.buffers()}
    room = target.shared_bytes - max([x.shared_bytes(target) for x in kernels], default=0)
    promoted = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.size):
        size = buffer.size + MAX_ACCESS_BYTES
        if 0 < buffer.size <= _MAX_SHARED_BUFFER_BYTES and size <= room and buffer not in atomic:
            promoted.append(buffer)
            room -= size
    return tuple(promoted)


def emit_persistent(
    item: Item, schedule: PersistentSchedule, trips: int | None, workgroup: Workgroup, parameters: list[Value]
) -> None:
    """A loop makes at most `trips` trips. A parameter after the arguments gets whether it used them all."""
    given = dict(zip(schedule.arguments, parameters))
    in_shared, written = schedule.in_shared_memory, {array.buffer.final for array in item.writes}
    pointers = given | {x: workgroup.allocate_shared(x.size) for x in in_shared}
    emitter = _Emitter(workgroup, pointers, set(in_shared))
    for buffer in in_shared:
        if buffer in given:
            _copy(workgroup, pointers[buffer], given[buffer], buffer.size)
    workgroup.barrier()
    if isinstance(item, Loop):
        left = emitter.repeat(item, trips)
        if len(parameters) > len(given):
            with workgroup.when(workgroup.thread.eq(0)):
                memory.store(parameters[-1], left.eq(0))
    else:
        emitter.item(item)
    for buffer in in_shared:
        if buffer in written:
            _copy(workgroup, given[buffer], pointers[buffer], buffer.size)


def _copy(workgroup: Workgroup, target: Value, source: Value, size: int) -> None:
    word = unsigned(8 * math.gcd(size, 4))
    with workgroup.strided_loop(size // word.size, workgroup.thread, workgroup.target.threads) as i:
        memory.store(memory.advance(target, i, word), memory.load(memory.advance(source, i, word), word))


class _Emitter:
    """Puts a barrier between two items only if one writes what the other uses."""

    def __init__(self, workgroup: Workgroup, pointers: dict[Buffer, Value], in_shared: set[Buffer]) -> None:
        self._group, self._pointers, self._in_shared = workgroup, pointers, in_shared
        self._read: set[Buffer] = set()
        self._written: set[Buffer] = set()
        self._scratch = Buffer(0)  # stands for the shared memory that kernels take for themselves
        in_shared.add(self._scratch)

    def _use(self, read: set[Buffer], written: set[Buffer]) -> None:
        if self._written & (read | written) or self._read & written:
            self._synchronise()
        self._read |= read
        self._written |= written

    def _synchronise(self) -> None:
        if self._written - self._in_shared or self._read - self._in_shared:
            self._group.device_barrier()
        elif self._read or self._written:
            self._group.barrier()
        self._read, self._written = set(), set()

    def _load_condition(self, array: Array) -> Value:
        """Loads a uniform condition, with a barrier after it so that no thread overwrites it too soon."""
        self._use({array.buffer.final}, set())
        value = memory.load(self._pointers[array.buffer.final], array.dtype)
        self._synchronise()
        return value

    def _block(self, block: Block) -> None:
        for item in block.items:
            self.item(item)

    def item(self, item: Item) -> None:
        workgroup = self._group
        if isinstance(item, Move):
            source, target = item.buffers()
            self._use({source}, {target})
            _copy(workgroup, self._pointers[target], self._pointers[source], target.size)
        elif isinstance(item, Loop):
            self.repeat(item, item.trips)
        elif isinstance(item, Branch):
            chosen = workgroup.function.intrinsic(
                "umin", self._load_condition(item.selector), len(item.blocks) - 1
            )
            for number, block in enumerate(item.blocks):
                with workgroup.when(chosen.eq(number)):
                    self._block(block)
                    self._synchronise()
        elif isinstance(item, Kernel):
            read, written = ({x.buffer.final for x in arrays} for arrays in (item.reads, item.writes))
            self._use(read, written | {self._scratch} if item.shared_bytes(workgroup.target) else written)
            pointers = [self._pointers[buffer] for buffer in item.buffers()]
            emit_workgroups(item, workgroup, pointers, workgroup.function.constant(0, I32), 1)

    def repeat(self, loop: Loop, trips: int | None) -> Value:
        """Returns how many of the trips are left."""
        f, (condition, body) = self._group.function, loop.blocks
        left = Variable(f.constant(1 if trips is None else trips, I64))
        self._synchronise()
        with f.forever() as go_on_if:
            if trips is not None:
                go_on_if(left.get() > 0)
            if loop.trips is None:
                self._block(condition)
                go_on_if(self._load_condition(condition.results[0]))
            if trips is not None:
                left.set(left.get() - 1)
            self._block(body)
            self._synchronise()
        return left.get()
