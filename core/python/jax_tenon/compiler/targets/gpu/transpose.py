"""A stage that reads along one axis and writes along another transposes tiles in shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from jax_tenon.compiler.graph.types import DType
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops.contraction import points
from jax_tenon.compiler.loops.expr import Expr, Form
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.gpu.axes import coalesced_order, contiguous_axis, stride
from jax_tenon.compiler.targets.gpu.kernel import StageKernel
from jax_tenon.compiler.targets.gpu.schedule import KernelSchedule
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.values import counter_type
from jax_tenon.compiler.targets.gpu.workgroup import Workgroup, divide

_TILE = 32
_PITCH = _TILE + 1  # padding against bank conflicts
_MIN_EXTENT = 12
_MIN_POINTS = 4096


@dataclass(frozen=True)
class TransposeSchedule(KernelSchedule):
    batch_axes: tuple[Axis, ...]
    read_along: Axis
    written_along: Axis
    staged_loads: tuple[Expr, ...]  # those that go through shared memory


@dataclass(eq=False)
class Transpose(StageKernel):
    schedule: TransposeSchedule

    def _tiles(self) -> list[int]:
        return [-(-axis.extent // _TILE) for axis in (self.schedule.read_along, self.schedule.written_along)]

    def workgroups(self, target: GpuTarget) -> int:
        down, across = self._tiles()
        return points(self.schedule.batch_axes) * down * across

    def shared_bytes(self, target: GpuTarget) -> int:
        return sum(map(_tile_bytes, self.schedule.staged_loads))

    def describe_schedule(self) -> str:
        return f"tiles of {_TILE} by {_TILE}, transposed in shared memory"

    def emit(self, workgroup: Workgroup, number: Value) -> None:
        down, across = self._tiles()
        number, tile_column = divide(number, across)
        batch, tile_row = divide(number, down)
        tiles = [workgroup.shared_array(x.dtype, (_TILE, _PITCH)) for x in self.schedule.staged_loads]

        @contextmanager
        def each_place(is_reading: bool) -> Iterator[Value]:
            with workgroup.strided_loop(_TILE * _TILE, workgroup.thread, workgroup.target.threads) as element:
                row, column = divide(element, _TILE)[:: -1 if is_reading else 1]
                i = tile_row.cast(self._counter) * _TILE + row.cast(self._counter)
                j = tile_column.cast(self._counter) * _TILE + column.cast(self._counter)
                with (
                    workgroup.when(
                        (i < self.schedule.read_along.extent) & (j < self.schedule.written_along.extent)
                    ),
                    workgroup.at([self.schedule.read_along], i),
                    workgroup.at([self.schedule.written_along], j),
                ):
                    yield row * _PITCH + column

        with workgroup.at(self.schedule.batch_axes, batch):
            with each_place(is_reading=True) as place:
                for tile, value in zip(tiles, workgroup.values(self.schedule.staged_loads), strict=True):
                    workgroup.write(tile, place, value)
            workgroup.barrier()
            with each_place(is_reading=False) as place:
                for x, tile in zip(self.schedule.staged_loads, tiles, strict=True):
                    workgroup.evaluator.known[x] = workgroup.read(tile, place)
                workgroup.run(self.stage)

    @property
    def _counter(self) -> DType:
        return counter_type(max(self.schedule.read_along.extent, self.schedule.written_along.extent))


def _tile_bytes(load: Expr) -> int:
    return _TILE * _PITCH * load.dtype.size


def plan_transpose(stage: Stage, target: GpuTarget) -> Transpose | None:
    written_along = contiguous_axis(stage.stores[0], stage.axes)
    if written_along is None or written_along.extent < _MIN_EXTENT or stage.points < _MIN_POINTS:
        return None
    if stage.fixed_axes or stage.predicate is not None or stage.updates or stage.reductions:
        return None
    staged: list[Expr] = []
    read_along = None
    for x in stage.accesses:
        axis = contiguous_axis(x, stage.axes)
        if x.op is not Form.LOAD or axis is None or axis.extent < _MIN_EXTENT:
            continue
        is_crossed = written_along in x.axes and stride(x, written_along) >= _MIN_EXTENT
        fits = sum(map(_tile_bytes, [*staged, x])) <= target.shared_bytes // 2
        if is_crossed and fits and read_along in (None, axis):
            read_along = axis
            staged.append(x)
    if read_along is None:
        return None
    batch = coalesced_order((x for x in stage.axes if x not in (read_along, written_along)), stage.stores[0])
    return Transpose(
        TransposeSchedule(target.threads, batch, read_along, written_along, tuple(staged)), stage
    )
