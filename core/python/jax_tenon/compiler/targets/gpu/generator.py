"""The code generator for GPUs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from jax_tenon.api.kernel_library import KernelLibrary
from jax_tenon.compiler.graph.rewrite import chain
from jax_tenon.compiler.loops.block import Block, Item, Loop
from jax_tenon.compiler.loops.expr import Buffer
from jax_tenon.compiler.loops.fingerprint import fingerprint
from jax_tenon.compiler.targets.generator import CodeGenerator, launch_of
from jax_tenon.compiler.targets.gpu.kernel import Kernel, emit_groups, with_threads
from jax_tenon.compiler.targets.gpu.modules import Modules
from jax_tenon.compiler.targets.gpu.planning import make_kernels
from jax_tenon.compiler.targets.gpu.resident import Resident, resident
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.transforms.accuracy import PRIVATISED
from jax_tenon.compiler.transforms.decompose.linalg import WITHOUT_LAPACK
from jax_tenon.executable.program import Launch, Repeat, Step, While

_MAX_GROUPS = 1 << 22  # some drivers count all a launch's threads in 32 bits


class GpuCodeGenerator(CodeGenerator):
    rules = chain(WITHOUT_LAPACK, PRIVATISED)

    def __init__(self, target: GpuTarget, libraries: Sequence[KernelLibrary] = ()) -> None:
        self.lanes, self.libraries = target.subgroup, libraries
        self._target = target
        self._modules = {x.threads: Modules(x) for x in (*target.other_sizes, target)}
        self._symbols: dict[Hashable, str] = {}  # by fingerprint, since layers repeat
        self._in_counted_loops: set[Item] = set()

    def make_kernels(self, block: Block) -> None:
        make_kernels(block, self._target)
        counted = (item for item in block.walk() if isinstance(item, Loop) and item.trips is not None)
        self._in_counted_loops = {inner for loop in counted for inner in loop.blocks[1].items}

    def launch(self, item: Item, slot_of: Callable[[Buffer], int]) -> Step | None:
        if isinstance(item, Kernel):
            return self._launch_kernel(item, slot_of)
        plan = resident(item, self._target)
        return None if plan is None else self._launch_resident(item, plan, slot_of)

    def objects(self) -> tuple[bytes, ...]:
        return tuple(x for modules in self._modules.values() for x in modules.objects())

    def _launch_kernel(self, kernel: Kernel, slot_of: Callable[[Buffer], int]) -> Launch:
        target = with_threads(self._target, kernel.threads)
        buffers, groups = kernel.buffers(), min(kernel.groups(target), _MAX_GROUPS)
        key = fingerprint(kernel)
        if key not in self._symbols:
            self._symbols[key] = self._modules[target.threads].define(
                len(buffers),
                lambda group, pointers: emit_groups(kernel, group, pointers, group.number, groups),
            )
        return launch_of(kernel, self._symbols[key], list(map(slot_of, buffers)), groups, target.threads)

    def _launch_resident(self, item: Item, plan: Resident, slot_of: Callable[[Buffer], int]) -> Step:
        slots = list(map(slot_of, plan.arguments))

        def launch(turns: int | None, *more: int) -> Launch:
            symbol = self._modules[self._target.threads].define(
                len(slots) + len(more),
                lambda group, at: plan.emit(group, at[: len(slots)], turns, at[-1] if more else None),
            )
            return launch_of(item, symbol, [*slots, *more], 1, self._target.threads, turns)

        if not isinstance(item, Loop):
            return launch(None)
        most = plan.max_turns
        if item.trips is None:
            if item in self._in_counted_loops:  # where the host must not wait
                return launch(None)
            more = slot_of(Buffer(1, "whether to go on"))
            return While((launch(most, more),), more, ())
        if item.trips <= most:
            return launch(item.trips)
        count, rest = divmod(item.trips, most)
        return Repeat(1, (Repeat(count, (launch(most),)), *([launch(rest)] if rest else [])))
