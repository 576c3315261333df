"""Cuts a matmul into tiles for threads.

All tiles have one size, so that they share their code, and the last is a shift-inwards tail. A poor size
therefore repeats work, and a poor count leaves threads idle.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from jax_tenon.choices.options import choose
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.cpu.blocking import block_size, cut_into, size_options, tile_count
from jax_tenon.compiler.targets.cpu.matmul.schedule import MatmulSchedule
from jax_tenon.compiler.targets.cpu.matmul.skinny import MIN_SIDE, streams_along_k
from jax_tenon.compiler.targets.cpu.target import CpuTarget

_FETCH_COST = {"packed": 12, "in place": 2}  # of an operand's element, in multiply-adds
_MIN_GAIN = 1.03  # the estimate is no better than this


def matmul_cuts(stage: Stage, schedule: MatmulSchedule, target: CpuTarget, tasks: int) -> dict[Axis, int]:
    """The tile's size along each axis that is cut."""
    tiles, (n,), panel = _Tiles(stage, schedule, target, tasks), schedule.dims.n, schedule.registers[1]
    if schedule.rhs == "streamed":
        return tiles.skinny()
    cuts = tiles.usual()
    if stage.ragged is None and tile_count(tiles.batch_cuts) < tasks:
        best = min(tiles.others(), key=tiles.duration, default=cuts)
        cuts = best if tiles.duration(best) * _MIN_GAIN < tiles.duration(cuts) else cuts
    options = size_options(n.extent, panel, multiple=panel)
    if n in cuts and (size := choose("task columns", cuts[n], options)) != cuts[n]:
        return tiles.with_m_cut(tiles.batch_cuts | {n: size})
    return cuts


class _Tiles:
    def __init__(self, stage: Stage, schedule: MatmulSchedule, target: CpuTarget, tasks: int) -> None:
        self._stage, self._schedule, self._dims, self._tasks = stage, schedule, schedule.dims, tasks
        self._n, self._panel, self._block_n = schedule.dims.n[0], schedule.registers[1], schedule.block[1]
        self._threads, self._lanes = target.threads, target.lanes(schedule.dims.lhs.dtype)
        self.batch_cuts = cut_into(schedule.dims.batch, tasks)

    def skinny(self) -> dict[Axis, int]:
        """A cut across the rows of the rhs shortens each run of memory, so there are no more than needed."""
        n, wanted = (
            self._n.extent,
            self._tasks if streams_along_k(self._dims) else min(self._tasks, self._threads),
        )
        pieces = min(math.ceil(wanted / tile_count(self.batch_cuts)), max(self._threads, n // MIN_SIDE))
        return self.batch_cuts | {self._n: max(block_size(n, math.ceil(n / pieces), 16), MIN_SIDE)}

    def usual(self) -> dict[Axis, int]:
        """Tiles that differ in N share nothing that is packed, so N is cut before M."""
        (m, n, _), wanted = self._dims.sizes, -(-self._tasks // tile_count(self.batch_cuts))
        if wanted == 1 or n == 1:
            return self.with_m_cut(self.batch_cuts)
        narrowest = max(self._panel, min(self._block_n, m // 2, n))
        size = block_size(n, min(self._block_n, max(narrowest, -(-n // wanted))), self._panel)
        return self.with_m_cut(self.batch_cuts | {self._n: size})

    def with_m_cut(self, cuts: dict[Axis, int]) -> dict[Axis, int]:
        return cuts | self._m_cuts(tile_count(cuts)) if tile_count(cuts) < self._tasks else cuts

    def _m_cuts(self, tiles: int) -> dict[Axis, int]:
        """Those that make this many tiles a multiple of the threads."""
        axes, pieces = self._dims.m, self._threads // math.gcd(tiles, self._threads)
        if pieces == 1 or self._stage.serial.intersection(axes):
            return {}
        if len(axes) == 1 and self._stage.ragged is None:
            return {axes[0]: min(axes[0].extent, 2 * -(-axes[0].extent // (2 * pieces)))}
        return cut_into(axes, pieces, 2)

    def others(self) -> Iterator[dict[Axis, int]]:
        """N in whole vectors or whole panels, each with M whole or shared out."""
        n, panel = self._n.extent, self._panel
        fewest = -(-n // (self._block_n + panel - 1))
        counts = range(fewest, 2 * fewest + 2 * self._threads)
        sizes = {min(n, -(-n // (count * unit)) * unit) for count in counts for unit in (self._lanes, panel)}
        for size in sorted(sizes, reverse=True):
            if min(panel, n) <= size < self._block_n + panel:
                cuts = self.batch_cuts | {self._n: size}
                yield from (cuts, cuts | self._m_cuts(tile_count(cuts)))

    def duration(self, cuts: dict[Axis, int]) -> float:
        """Of the busiest thread, in multiply-adds for each step of K."""
        dims, lanes = self._dims, self._lanes
        batch, m, n = (
            math.prod(cuts.get(x, x.extent) for x in axes) for axes in (dims.batch, dims.m, dims.n)
        )
        # A last panel is computed in whole vectors, and one vector has too few accumulators to hide latency.
        rest = n % self._panel
        computed = n - rest + (rest and max(-(-rest // lanes), 1.5) * lanes)
        each = m * (computed + _FETCH_COST[self._schedule.lhs]) + n * _FETCH_COST[self._schedule.rhs]
        return -(-tile_count(cuts) // self._threads) * batch * each
