"""The base of all GPU kernels: what to compute, with a frozen schedule that says how."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from jax_tenon.compiler.graph.ops import TRANSCENDENTAL
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops.block import Item
from jax_tenon.compiler.loops.expr import Array, Form
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.gpu.schedule import KernelSchedule
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.workgroup import Workgroup

_TRANSCENDENTAL_INSTRUCTIONS = 20


@dataclass(eq=False)
class Kernel(Item):
    uses_atomics: ClassVar[bool] = False
    schedule: KernelSchedule

    def workgroups(self, target: GpuTarget) -> int:
        raise NotImplementedError

    def shared_bytes(self, target: GpuTarget) -> int:
        """An upper bound on the shared memory (LDS) that `emit` allocates."""
        return 0

    def instructions(self, target: GpuTarget) -> int:
        """About how many instructions the busiest thread runs, if one workgroup does all the work."""
        raise NotImplementedError

    def emit(self, workgroup: Workgroup, number: Value) -> None:
        """Emits the work of one workgroup. All its threads enter and leave together."""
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

    def active_threads(self, target: GpuTarget) -> int:
        """Of one workgroup."""
        return min(self.stage.points, target.threads)

    def instructions(self, target: GpuTarget) -> int:
        work = sum(
            self.stage.trips(x.axes.union(x.reduction.axes) if x.op is Form.REDUCE else x.axes)
            * (_TRANSCENDENTAL_INSTRUCTIONS if x.op in TRANSCENDENTAL else 1)
            for x in self.stage.nodes
        )
        return max(len(self.stage.nodes), work // self.active_threads(target))

    def may_overwrite(self, written: Array, read: Array) -> bool:
        return self.stage.may_overwrite(written, read)


def with_workgroup_size(target: GpuTarget, threads: int) -> GpuTarget:
    return next((other for other in target.other_sizes if other.threads == threads), target)


def workgroups_for(rows: int, threads_per_row: int, target: GpuTarget) -> int:
    return -(-rows * threads_per_row // target.threads)


def emit_workgroups(
    kernel: Kernel, workgroup: Workgroup, pointers: list[Value], first: Value, launched: int
) -> None:
    """Emits the kernel for `launched` workgroups, with a grid-stride loop if it has work for more."""
    target = workgroup.target
    workgroup.evaluator.pointers.update(zip((*kernel.reads, *kernel.writes), pointers, strict=True))
    workgroup.evaluator.changing = kernel.writes
    count = kernel.workgroups(target)
    with (
        workgroup.function.section(),
        workgroup.shared_scope(),
        workgroup.strided_loop(count, first, launched) as number,
    ):
        kernel.emit(workgroup, number)
        if count > launched and kernel.shared_bytes(target):
            workgroup.barrier()
