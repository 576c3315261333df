"""The elementwise kernel: a thread for each point or short vector, with coalesced accesses."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jax_tenon.choices.options import choose
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops.contraction import points
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.gpu.axes import (
    VECTOR_WIDTHS,
    coalesced_order,
    dominant_access,
    vectorise,
    widest_vector,
)
from jax_tenon.compiler.targets.gpu.kernel import StageKernel, workgroups_for
from jax_tenon.compiler.targets.gpu.schedule import KernelSchedule
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.workgroup import Workgroup

_MAX_VECTORISED_NODES = 320


@dataclass(frozen=True)
class PointwiseSchedule(KernelSchedule):
    parallel_axes: tuple[Axis, ...]  # each thread loops over the other axes, and the reductions
    vector_width: int = 1  # consecutive points of the last parallel axis that one thread takes


@dataclass(eq=False)
class Pointwise(StageKernel):
    schedule: PointwiseSchedule

    @property
    def _threads(self) -> int:
        return points(self.schedule.parallel_axes) // self.schedule.vector_width

    def workgroups(self, target: GpuTarget) -> int:
        return workgroups_for(self._threads, 1, target)

    def active_threads(self, target: GpuTarget) -> int:
        return min(self._threads, target.threads)

    def describe_schedule(self) -> str:
        width = self.schedule.vector_width
        return "a thread for each " + ("point" if width == 1 else f"{width} points")

    def emit(self, workgroup: Workgroup, number: Value) -> None:
        stage, (axes, copies) = self.stage, vectorise(self.schedule.parallel_axes, self.schedule.vector_width)
        serial = tuple(axis for axis in stage.axes if axis not in self.schedule.parallel_axes)
        if self.schedule.vector_width > 1:
            stage = replace(stage, stores=tuple(x for copy in copies for x in copy(stage.stores)))
        point, _, is_active = workgroup.assign_rows(number, 1, points(axes))
        with workgroup.when(is_active), workgroup.at(axes, point):
            workgroup.run(stage, serial)


def plan_pointwise(stage: Stage, target: GpuTarget) -> Pointwise:
    parallel = coalesced_order(
        (x for x in stage.axes if x not in stage.serial), dominant_access(stage.stores)
    )
    if stage.serial or stage.predicate is not None:
        return Pointwise(PointwiseSchedule(target.threads, parallel), stage)
    widest = widest_vector(parallel, stage.stores, _MAX_VECTORISED_NODES // len(stage.nodes))
    widths = [width for width in VECTOR_WIDTHS if width <= widest]
    # The widest vectors that still leave enough threads to saturate the device.
    default = max(
        width for width in widths if width == 1 or width * target.saturating_threads <= stage.points
    )
    width = choose("points for each thread", default, widths)
    return Pointwise(PointwiseSchedule(target.threads, parallel, width), stage)
