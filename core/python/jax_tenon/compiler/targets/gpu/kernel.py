"""What every GPU kernel has. Its fields are its whole schedule."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from jax_tenon.compiler.graph.ops import TRANSCENDENTAL
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops.block import Item
from jax_tenon.compiler.loops.expr import Array, Form
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.workgroup import Group

_TRANSCENDENTAL_STEPS = 20


@dataclass(eq=False)
class Kernel(Item):
    uses_atomics: ClassVar[bool] = False
    threads: int | None = field(default=None, kw_only=True)  # in a group, if not the target's own number

    def groups(self, target: GpuTarget) -> int:
        raise NotImplementedError

    def shared_bytes(self, target: GpuTarget) -> int:
        """At least as many as `emit` takes."""
        return 0

    def steps(self, target: GpuTarget) -> int:
        """About how many instructions the busiest thread runs, if one group does all the work."""
        raise NotImplementedError

    def emit(self, group: Group, number: Value) -> None:
        """Emits the work of one group. All its threads enter and leave together."""
        raise NotImplementedError


@dataclass(eq=False)
class StageKernel(Kernel):
    stage: Stage

    def __post_init__(self) -> None:
        stage = self.stage
        self.reads, self.writes, self.updates = stage.reads, stage.writes, stage.updates
        self.origin, self.fused = stage.origin, stage.fused

    @property
    def stages(self) -> list[Stage]:
        return [self.stage]

    def busy_threads(self, target: GpuTarget) -> int:
        """Of one group."""
        return min(self.stage.points, target.threads)

    def steps(self, target: GpuTarget) -> int:
        work = sum(
            self.stage.trips(x.axes.union(x.reduction.axes) if x.op is Form.REDUCE else x.axes)
            * (_TRANSCENDENTAL_STEPS if x.op in TRANSCENDENTAL else 1)
            for x in self.stage.nodes
        )
        return max(len(self.stage.nodes), work // self.busy_threads(target))

    def may_overwrite(self, written: Array, read: Array) -> bool:
        return self.stage.may_overwrite(written, read)


def with_threads(target: GpuTarget, threads: int | None) -> GpuTarget:
    return next((other for other in target.other_sizes if other.threads == threads), target)


def groups_for(teams: int, size: int, target: GpuTarget) -> int:
    return -(-teams * size // target.threads)


def emit_groups(kernel: Kernel, group: Group, pointers: list[Value], first: Value, launched: int) -> None:
    """Emits the kernel for `launched` groups, which go round again if the kernel has work for more."""
    target = group.target
    group.evaluator.pointers.update(zip((*kernel.reads, *kernel.writes), pointers, strict=True))
    group.evaluator.changing = kernel.writes
    count = kernel.groups(target)
    with group.function.section(), group.frame(), group.share_out(count, first, launched) as number:
        kernel.emit(group, number)
        if count > launched and kernel.shared_bytes(target):
            group.barrier()
