"""Stages that read along one axis and write along another turn their tiles in shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from jax_tenon.compiler.graph.types import DType
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops.expr import Expr, Form
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.gpu.axes import far_to_near, nearest_axis, stride, volume
from jax_tenon.compiler.targets.gpu.kernel import StageKernel
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.values import counter_type
from jax_tenon.compiler.targets.gpu.workgroup import Group, divide

_SIDE = 32
_PITCH = _SIDE + 1  # puts a column's elements in different banks
_MIN_EXTENT = 12
_MIN_POINTS = 4096


@dataclass(eq=False)
class Transpose(StageKernel):
    batch: tuple[Axis, ...]
    read_along: Axis
    written_along: Axis
    turned: tuple[Expr, ...]  # the loads that go through shared memory

    def _tiles(self) -> list[int]:
        return [-(-axis.extent // _SIDE) for axis in (self.read_along, self.written_along)]

    def groups(self, target: GpuTarget) -> int:
        down, across = self._tiles()
        return volume(self.batch) * down * across

    def shared_bytes(self, target: GpuTarget) -> int:
        return sum(map(_tile_bytes, self.turned))

    def describe_schedule(self) -> str:
        return f"tiles of {_SIDE} by {_SIDE}, turned in shared memory"

    def emit(self, group: Group, number: Value) -> None:
        down, across = self._tiles()
        number, tile_column = divide(number, across)
        batch, tile_row = divide(number, down)
        tiles = [group.shared(x.dtype, (_SIDE, _PITCH)) for x in self.turned]

        @contextmanager
        def each_place(is_reading: bool) -> Iterator[Value]:
            with group.share_out(_SIDE * _SIDE, group.thread, group.target.threads) as element:
                row, column = divide(element, _SIDE)[:: -1 if is_reading else 1]
                i = tile_row.cast(self._counter) * _SIDE + row.cast(self._counter)
                j = tile_column.cast(self._counter) * _SIDE + column.cast(self._counter)
                with (
                    group.when((i < self.read_along.extent) & (j < self.written_along.extent)),
                    group.at([self.read_along], i),
                    group.at([self.written_along], j),
                ):
                    yield row * _PITCH + column

        with group.at(self.batch, batch):
            with each_place(is_reading=True) as place:
                for tile, value in zip(tiles, group.values(self.turned), strict=True):
                    group.write(tile, place, value)
            group.barrier()
            with each_place(is_reading=False) as place:
                for x, tile in zip(self.turned, tiles, strict=True):
                    group.evaluator.known[x] = group.read(tile, place)
                group.run(self.stage)

    @property
    def _counter(self) -> DType:
        return counter_type(max(self.read_along.extent, self.written_along.extent))


def _tile_bytes(load: Expr) -> int:
    return _SIDE * _PITCH * load.dtype.size


def transpose(stage: Stage, target: GpuTarget) -> Transpose | None:
    written_along = nearest_axis(stage.stores[0], stage.axes)
    if written_along is None or written_along.extent < _MIN_EXTENT or stage.points < _MIN_POINTS:
        return None
    if stage.fixed_axes or stage.predicate is not None or stage.updates or stage.reductions:
        return None
    turned: list[Expr] = []
    read_along = None
    for x in stage.accesses:
        axis = nearest_axis(x, stage.axes)
        if x.op is not Form.LOAD or axis is None or axis.extent < _MIN_EXTENT:
            continue
        is_crossed = written_along in x.axes and stride(x, written_along) >= _MIN_EXTENT
        fits = sum(map(_tile_bytes, [*turned, x])) <= target.shared_bytes // 2
        if is_crossed and fits and read_along in (None, axis):
            read_along = axis
            turned.append(x)
    if read_along is None:
        return None
    batch = far_to_near((x for x in stage.axes if x not in (read_along, written_along)), stage.stores[0])
    return Transpose(stage, batch, read_along, written_along, tuple(turned))
