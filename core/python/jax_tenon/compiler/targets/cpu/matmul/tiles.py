"""Cuts a matrix product into tiles for threads.

All tiles have one size, so that they share their code, and the last overlaps the one before. A poor size
therefore repeats work, and a poor count leaves threads idle.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from jax_tenon.choices.options import choose
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.cpu.blocking import block_size, cut_into, size_options, tile_count
from jax_tenon.compiler.targets.cpu.matmul.contraction import ContractionDims, MatmulSchedule, schedule_matmul
from jax_tenon.compiler.targets.cpu.target import CpuTarget

# Fetching an element of a factor takes as long as this many multiply-adds.
_PACKING_COST = 12
_READING_COST = 2
_MIN_GAIN = 1.03  # the estimate is no better than this


def matmul_cuts(stage: Stage, roles: ContractionDims, target: CpuTarget, tasks: int) -> dict[Axis, int]:
    tiles = _Tiles(stage, roles, target, schedule_matmul(stage, roles, target), tasks)
    cuts = tiles.usual()
    if stage.ragged is None and tile_count(tiles.batch_cuts) < tasks:
        best = min(tiles.others(), key=tiles.duration, default=cuts)
        cuts = best if tiles.duration(best) * _MIN_GAIN < tiles.duration(cuts) else cuts
    if roles.column in cuts:
        panel = tiles.schedule.register_columns
        options = size_options(roles.column.extent, panel, multiple=panel)
        if (size := choose("task columns", cuts[roles.column], options)) != cuts[roles.column]:
            return tiles.with_columns(size)
    return cuts


@dataclass
class _Tiles:
    stage: Stage
    roles: ContractionDims
    target: CpuTarget
    schedule: MatmulSchedule
    tasks: int

    @property
    def batch_cuts(self) -> dict[Axis, int]:
        return cut_into(self.roles.batch, self.tasks)

    def usual(self) -> dict[Axis, int]:
        """Tiles with different columns share nothing that is packed, so those are cut before rows."""
        rows, columns, _ = self.roles.sizes
        if tile_count(self.batch_cuts) >= self.tasks or columns == 1:
            return self._with_rows(self.batch_cuts)
        panel, width = self.schedule.register_columns, self.schedule.columns
        wanted = -(-self.tasks // tile_count(self.batch_cuts))
        narrowest = max(panel, min(width, rows // 2, columns))
        return self.with_columns(
            block_size(columns, min(width, max(narrowest, -(-columns // wanted))), panel)
        )

    def with_columns(self, size: int) -> dict[Axis, int]:
        return self._with_rows(self.batch_cuts | {self.roles.column: size})

    def _with_rows(self, cuts: dict[Axis, int]) -> dict[Axis, int]:
        tiles, threads = tile_count(cuts), self.target.threads
        if tiles < self.tasks and (tiles % threads or tiles < 2):
            return cuts | self._row_cuts(threads // math.gcd(tiles, threads))
        return cuts

    def _row_cuts(self, pieces: int) -> dict[Axis, int]:
        axes = self.roles.rows
        if pieces == 1 or self.stage.serial.intersection(axes):
            return {}
        if len(axes) == 1 and self.stage.ragged is None:
            return {axes[0]: min(axes[0].extent, 2 * -(-axes[0].extent // (2 * pieces)))}
        return cut_into(axes, pieces, 2)

    def others(self) -> Iterator[dict[Axis, int]]:
        """Columns in whole vectors or whole panels, each with the rows whole or shared out."""
        columns, lanes = self.roles.column.extent, self.target.lanes(self.roles.left.dtype)
        threads, panel = self.target.threads, self.schedule.register_columns
        fewest = -(-columns // (self.schedule.columns + panel - 1))
        counts = range(fewest, 2 * fewest + 2 * threads)
        sizes = {min(columns, -(-columns // (n * unit)) * unit) for n in counts for unit in (lanes, panel)}
        for size in sorted(sizes, reverse=True):
            if min(panel, columns) <= size < self.schedule.columns + panel:
                cuts = self.batch_cuts | {self.roles.column: size}
                for pieces in 1, threads // math.gcd(tile_count(cuts), threads):
                    yield cuts | self._row_cuts(pieces)

    def duration(self, cuts: dict[Axis, int]) -> float:
        """Of the busiest thread, in multiply-adds for each step of the depth."""
        roles, schedule = self.roles, self.schedule
        batch, rows, columns = (
            math.prod(cuts.get(axis, axis.extent) for axis in axes)
            for axes in (roles.batch, roles.rows, [roles.column])
        )
        lanes, rest = self.target.lanes(roles.left.dtype), columns % schedule.register_columns
        # A last panel is computed in whole vectors, and one vector has too few totals to hide latency.
        computed = columns - rest + (rest and max(-(-rest // lanes), 1.5) * lanes)
        left, right = (
            _PACKING_COST if x else _READING_COST for x in (schedule.packs_left, schedule.packs_right)
        )
        rounds = -(-tile_count(cuts) // self.target.threads)
        return rounds * batch * (rows * (computed + left) + columns * right)
