"""Emits a whole loop or branch of small kernels as one group's work, so that it never leaves the device."""

from __future__ import annotations

import math

from jax_tenon.compiler.graph.types import I32, I64, unsigned
from jax_tenon.compiler.llvm import memory
from jax_tenon.compiler.llvm.function import Variable
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops.block import Alias, Block, Branch, Item, Loop, Move
from jax_tenon.compiler.loops.expr import Array, Buffer
from jax_tenon.compiler.targets.gpu.kernel import Kernel, emit_groups
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.values import WIDEST_ACCESS_BYTES
from jax_tenon.compiler.targets.gpu.workgroup import Group

_MAX_ITEMS = 160
_MAX_GROUPS = 8  # of a kernel; one group gets through so many in less time than a launch takes
_MAX_WORK = 1 << 17
_MAX_MOVED_BYTES = 32 << 10
_LARGEST_SHARED_BUFFER = 4096
# A loop on the device comes up for air, so that Ctrl-C works and no watchdog takes it for a hang.
MAX_STEPS_PER_LAUNCH = 1 << 23
_BARRIER_STEPS = 64


def resident(item: Item, target: GpuTarget) -> Resident | None:
    """None if the item holds something that needs the host, or would gain from the whole device."""
    inner = [x for x in item.inner_items() if not isinstance(x, Alias)]
    if len(inner) > _MAX_ITEMS or not all(_is_small(x, target) for x in inner):
        return None
    # A branch cannot pause, so the host takes it, and a loop of unknown length inside it becomes outermost.
    if isinstance(item, Branch) and any(isinstance(x, Loop) and x.trips is None for x in inner):
        return None
    plan = Resident(item, target)
    # Only an outermost loop can pause. So if one turn is too long, the loops inside it must be outermost.
    is_bounded = plan.max_turns > 0
    return plan if is_bounded and len(plan.arguments) < target.most_arguments else None


def _turn_steps(item: Item, target: GpuTarget) -> int:
    """A loop inside it whose length is not known counts as one turn, and a branch as its longest side."""
    if isinstance(item, Kernel):
        return _BARRIER_STEPS + item.steps(target)
    blocks = [
        sum(_turn_steps(x, target) * (x.trips or 1 if isinstance(x, Loop) else 1) for x in block.items)
        for block in item.blocks
    ]
    return _BARRIER_STEPS + (sum(blocks) if isinstance(item, Loop) else max(blocks, default=0))


def _is_small(item: Item, target: GpuTarget) -> bool:
    if isinstance(item, Kernel):
        work = sum(stage.trips(x.axes) for stage in item.stages for x in stage.accesses)
        return item.threads is None and item.groups(target) <= _MAX_GROUPS and work <= _MAX_WORK
    return item.target.size <= _MAX_MOVED_BYTES if isinstance(item, Move) else isinstance(item, Loop | Branch)


class Resident:
    def __init__(self, item: Item, target: GpuTarget) -> None:
        self._item = item
        self.max_turns = MAX_STEPS_PER_LAUNCH // _turn_steps(item, target)  # of one launch
        kernels = [x for x in item.inner_items() if isinstance(x, Kernel)]
        used = dict.fromkeys(
            buffer for x in (item, *item.inner_items()) if not isinstance(x, Alias) for buffer in x.buffers()
        )
        self._written = {array.buffer.final for array in item.writes}
        outside = self._written.union(x.buffer.final for x in item.reads)
        outside.update(x for x in used if x.constant is not None)
        atomic = {buffer for x in kernels if x.uses_atomics for buffer in x.buffers()}
        room = target.shared_bytes - max([x.shared_bytes(target) for x in kernels], default=0)
        self._in_shared: list[Buffer] = []
        for buffer in sorted(used, key=lambda buffer: buffer.size):
            size = buffer.size + WIDEST_ACCESS_BYTES
            if 0 < buffer.size <= _LARGEST_SHARED_BUFFER and size <= room and buffer not in atomic:
                self._in_shared.append(buffer)
                room -= size
        self.arguments = [x for x in used if x in outside or x not in self._in_shared]

    def emit(self, group: Group, arguments: list[Value], turns: int | None, more: Value | None) -> None:
        """A loop makes at most `turns` turns, and then writes to `more` whether it may not have finished."""
        given = dict(zip(self.arguments, arguments, strict=True))
        pointers = given | {x: group.take(x.size) for x in self._in_shared}
        emitter = _Emitter(group, pointers, set(self._in_shared))
        for buffer in self._in_shared:
            if buffer in given:
                _copy(group, pointers[buffer], given[buffer], buffer.size)
        group.barrier()
        if isinstance(self._item, Loop):
            left = emitter.repeat(self._item, turns)
            if more is not None:
                with group.when(group.thread.eq(0)):
                    memory.store(more, left.eq(0))
        else:
            emitter.item(self._item)
        for buffer in self._in_shared:
            if buffer in self._written:
                _copy(group, given[buffer], pointers[buffer], buffer.size)


def _copy(group: Group, target: Value, source: Value, size: int) -> None:
    word = unsigned(8 * math.gcd(size, 4))
    with group.share_out(size // word.size, group.thread, group.target.threads) as i:
        memory.store(memory.advance(target, i, word), memory.load(memory.advance(source, i, word), word))


class _Emitter:
    """Puts a barrier between two items only if one writes what the other uses."""

    def __init__(self, group: Group, pointers: dict[Buffer, Value], in_shared: set[Buffer]) -> None:
        self._group, self._pointers, self._in_shared = group, pointers, in_shared
        self._read: set[Buffer] = set()
        self._written: set[Buffer] = set()
        self._scratch = Buffer(0)  # stands for the shared memory that kernels take for themselves
        in_shared.add(self._scratch)

    def _use(self, read: set[Buffer], written: set[Buffer]) -> None:
        if self._written & (read | written) or self._read & written:
            self._settle()
        self._read |= read
        self._written |= written

    def _settle(self) -> None:
        if self._written - self._in_shared or self._read - self._in_shared:
            self._group.device_barrier()
        elif self._read or self._written:
            self._group.barrier()
        self._read, self._written = set(), set()

    def _decide(self, array: Array) -> Value:
        """Reads what all threads branch on. They have all read it before any goes on."""
        self._use({array.buffer.final}, set())
        value = memory.load(self._pointers[array.buffer.final], array.dtype)
        self._settle()
        return value

    def _block(self, block: Block) -> None:
        for item in block.items:
            self.item(item)

    def item(self, item: Item) -> None:
        group = self._group
        if isinstance(item, Move):
            source, target = item.buffers()
            self._use({source}, {target})
            _copy(group, self._pointers[target], self._pointers[source], target.size)
        elif isinstance(item, Loop):
            self.repeat(item, item.trips)
        elif isinstance(item, Branch):
            chosen = group.function.intrinsic("umin", self._decide(item.selector), len(item.blocks) - 1)
            for number, block in enumerate(item.blocks):
                with group.when(chosen.eq(number)):
                    self._block(block)
                    self._settle()
        elif isinstance(item, Kernel):
            read, written = ({x.buffer.final for x in arrays} for arrays in (item.reads, item.writes))
            self._use(read, written | {self._scratch} if item.shared_bytes(group.target) else written)
            pointers = [self._pointers[buffer] for buffer in item.buffers()]
            emit_groups(item, group, pointers, group.function.constant(0, I32), 1)

    def repeat(self, loop: Loop, turns: int | None) -> Value:
        """Returns how many of the turns are left."""
        f, (condition, body) = self._group.function, loop.blocks
        left = Variable(f.constant(1 if turns is None else turns, I64))
        self._settle()
        with f.forever() as go_on_if:
            if turns is not None:
                go_on_if(left.get() > 0)
            if loop.trips is None:
                self._block(condition)
                go_on_if(self._decide(condition.results[0]))
            if turns is not None:
                left.set(left.get() - 1)
            self._block(body)
            self._settle()
        return left.get()
