"""A thread for each point, with neighbouring threads on neighbouring elements."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jax_tenon.choices.options import choose
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.gpu.axes import RUNS, busiest, far_to_near, in_runs, run_length, volume
from jax_tenon.compiler.targets.gpu.kernel import StageKernel, groups_for
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.workgroup import Group

_MAX_RUN_NODES = 320


@dataclass(eq=False)
class Pointwise(StageKernel):
    parallel: tuple[Axis, ...]  # each thread runs the other axes, and the reductions, by itself
    run: int = 1  # neighbours along the last parallel axis that one thread takes

    def groups(self, target: GpuTarget) -> int:
        return groups_for(volume(self.parallel) // self.run, 1, target)

    def busy_threads(self, target: GpuTarget) -> int:
        return min(volume(self.parallel) // self.run, target.threads)

    def describe_schedule(self) -> str:
        return "a thread for each " + ("point" if self.run == 1 else f"{self.run} points")

    def emit(self, group: Group, number: Value) -> None:
        stage, (axes, copies) = self.stage, in_runs(self.parallel, self.run)
        own = tuple(axis for axis in stage.axes if axis not in self.parallel)
        if self.run > 1:
            stage = replace(stage, stores=tuple(x for copy in copies for x in copy(stage.stores)))
        point, _, has_work = group.team(number, 1, volume(axes))
        with group.when(has_work), group.at(axes, point):
            group.run(stage, own)


def pointwise(stage: Stage, target: GpuTarget) -> Pointwise:
    parallel = far_to_near((x for x in stage.axes if x not in stage.serial), busiest(stage.stores))
    if stage.serial or stage.predicate is not None:
        return Pointwise(stage, parallel)
    longest = run_length(parallel, stage.stores, _MAX_RUN_NODES // len(stage.nodes))
    runs = [run for run in RUNS if run <= longest]
    busy = max(run for run in runs if run == 1 or run * target.busy_threads <= stage.points)
    return Pointwise(stage, parallel, choose("points for each thread", busy, runs))
