"""A tiled matrix product. Convolutions and grouped products are this too, with other indices.

A group makes one tile of the result. Its threads compute tiles of both factors into shared memory,
and each sub-group multiplies its part. The totals leave through shared memory, so that the
epilogue is emitted once and its stores are coalesced.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import BOOL, I32
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.accumulators import Accumulator, blocked_loop
from jax_tenon.compiler.loops.expr import Access, Array, Expr
from jax_tenon.compiler.loops.index import Axis, Index
from jax_tenon.compiler.targets.gpu.axes import busiest, in_runs, nearest_axis, run_length, volume
from jax_tenon.compiler.targets.gpu.dot_instructions import Multiplier, Share
from jax_tenon.compiler.targets.gpu.kernel import StageKernel
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.values import WIDEST_ACCESS_BYTES, counter_type
from jax_tenon.compiler.targets.gpu.workgroup import Group, divide, least

_MAX_UNROLLED_STEPS = 4


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    subgroups_down: int  # the rest stand side by side

    def shared_bytes(self, multiplier: Multiplier, target: GpuTarget) -> int:
        size, gap = multiplier.dtype.size, WIDEST_ACCESS_BYTES
        factors = sum(n * self.depth * size + max(n, self.depth) * gap for n in (self.rows, self.columns))
        band = self.subgroups_down * multiplier.shape(target)[0] * self.columns
        return max(factors, band * multiplier.total_type.size)


@dataclass(eq=False)
class Product(StageKernel):
    left: Expr
    right: Expr
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    multiplier: Multiplier
    tiles: Tiles

    @property
    def tile_counts(self) -> tuple[int, int]:
        return -(-volume(self.rows) // self.tiles.rows), -(-volume(self.columns) // self.tiles.columns)

    def groups(self, target: GpuTarget) -> int:
        down, across = self.tile_counts
        return volume(self.batch) * down * across

    def shared_bytes(self, target: GpuTarget) -> int:
        return self.tiles.shared_bytes(self.multiplier, target)

    def describe_schedule(self) -> str:
        instruction = self.multiplier.instruction
        means = f"matrix instructions on {instruction.operand_type}" if instruction else "multiply-adds"
        return f"a product in tiles of {' by '.join(map(str, self.tiles[:3]))}, by {means}"

    def emit(self, group: Group, number: Value) -> None:
        down, across = self.tile_counts
        number, tile_column = divide(number, across)
        batch, tile_row = divide(number, down)
        row = tile_row.cast(counter_type(volume(self.rows))) * self.tiles.rows
        column = tile_column.cast(counter_type(volume(self.columns))) * self.tiles.columns
        has_work = group.function.constant(True, BOOL)
        begin = group.function.constant(0, counter_type(volume(self.depth)))
        end = begin.like(volume(self.depth))
        with group.at(self.batch, batch):
            if self.stage.ragged is not None:
                low, high = group.values(self.stage.ragged[1:])
                if self.stage.predicate is None:
                    begin, end = low.cast(begin.dtype), high.cast(begin.dtype)
                else:
                    low, high = low.cast(row.dtype), high.cast(row.dtype)
                    has_work = (low < high) & (low < row + self.tiles.rows) & (row < high)
            with group.when(has_work):
                _Tile(self, group, row, column).emit(begin, end)


class _Factor:
    """One factor's tile in shared memory, laid out so that each lane's share is one load."""

    def __init__(
        self, product: Product, group: Group, source: Expr, outer: tuple[Axis, ...], size: int, share: Share
    ) -> None:
        self._group, self._source, self._outer, self._depth = group, source, outer, product.depth
        self._size, self._step, self._share = size, product.tiles.depth, share
        self._is_ragged = product.stage.ragged is not None and product.stage.predicate is None
        # The gap after each line puts the lines in different banks.
        lines, length = (size, self._step) if share.along_depth else (self._step, size)
        self._pitch = length + WIDEST_ACCESS_BYTES // source.dtype.size
        self._tile = group.shared(source.dtype, (lines * self._pitch,))

    def _offset(self, outer: Index, depth: Index) -> Index:
        return outer * self._pitch + depth if self._share.along_depth else depth * self._pitch + outer

    def share(self, outer: Index, depth: Index) -> Value:
        offset = self._offset(outer + self._share.outer, depth + self._share.depth)
        return self._group.evaluator.load_run(self._tile, offset, self._share.length)

    def fetch(self, thread: Index, first: Value, start: Value, end: Value) -> list[_Fetched]:
        """This thread's elements of the tile whose first row or column, and step of the depth, are given."""
        group, threads = self._group, self._group.target.threads
        access = busiest([self._source])
        by_depth = access is not None and nearest_axis(access, access.axes) in self._depth
        near, near_size = (self._depth, self._step) if by_depth else (self._outer, self._size)
        most = min(near_size, self._size * self._step // threads)
        length = 1 if by_depth and self._is_ragged else run_length(near, [self._source], most)
        runs, copies = in_runs(near, length)
        elements = [x for copy in copies for x in copy([self._source])]
        outer_axes, depth_axes = (self._outer, runs) if by_depth else (runs, self._depth)
        count, fetched = self._size * self._step // length, []
        for turn in range(0, count, threads):
            far, run = ((thread + turn) % count).divmod(near_size // length)
            outer, depth = (far, run * length) if by_depth else (run * length, far)
            line = first + group.evaluator.index(outer).cast(first.dtype)
            step = start + group.evaluator.index(depth).cast(start.dtype)
            with (
                group.at(outer_axes, _safe_point(line, self._outer, outer_axes)),
                group.at(depth_axes, _safe_point(step, self._depth, depth_axes)),
            ):
                values = group.values(elements)
            offsets = [
                self._offset(outer, depth + i) if by_depth else self._offset(outer + i, depth)
                for i in range(length)
            ]
            is_whole = end.number is not None and end.number % self._step == 0
            fetched.append(_Fetched(values, offsets, None if is_whole else step < end))
        return fetched

    def put(self, fetched: list[_Fetched]) -> None:
        for values, offsets, inside in fetched:
            unknown = e.constant(0, self._tile.dtype)
            stores = [e.store(Access(self._tile, (offset,), ()), unknown) for offset in offsets]
            self._group.evaluator.store(
                stores, [x if inside is None else inside.select(x, 0) for x in values]
            )


class _Fetched(NamedTuple):
    values: list[Value]
    offsets: list[Index]
    inside: Value | None  # past the end of the depth they count as zero


def _safe_point(position: Value, axes: tuple[Axis, ...], runs: tuple[Axis, ...]) -> Value:
    """The run that holds the position, or the last if it is past the end."""
    return least(divide(position, volume(axes) // volume(runs))[0], volume(runs) - 1)


class _Tile:
    def __init__(self, product: Product, group: Group, row: Value, column: Value) -> None:
        self._product, self._group, self._row, self._column = product, group, row, column
        target, tiles, multiplier = group.target, product.tiles, product.multiplier
        self._thread = Axis(target.threads)
        subgroup, self._lane = self._thread.index.divmod(target.subgroup)
        rows, columns, self._unit_depth = multiplier.shape(target)
        across = target.threads // target.subgroup // tiles.subgroups_down
        # The sub-groups together cover a band of rows, and then the next.
        self._band = tiles.subgroups_down * rows
        self._first_row = subgroup // across * rows
        self._columns = [subgroup % across * columns + j for j in range(0, tiles.columns, across * columns)]
        zeros = [group.function.constant(0, multiplier.total_type, n) for n in multiplier.total_lanes(target)]
        self._totals = [
            [[Accumulator(Op.ADD, zero) for zero in zeros] for _ in self._columns]
            for _ in range(tiles.rows // self._band)
        ]

    def emit(self, begin: Value, end: Value) -> None:
        group = self._group
        with group.at([self._thread], group.thread):
            with group.frame():
                self._accumulate(begin, end)
            self._finish()

    def _accumulate(self, begin: Value, end: Value) -> None:
        """Each turn fetches the next tiles before it multiplies the last, which hides the wait for them."""
        product, group, tiles = self._product, self._group, self._product.tiles
        shares = product.multiplier.shares(self._lane, group.target)
        left = _Factor(product, group, product.left, product.rows, tiles.rows, shares[0])
        right = _Factor(product, group, product.right, product.columns, tiles.columns, shares[1])
        trips = -(-volume(product.depth) // tiles.depth) + 1
        blocks = product.multiplier.blocks(volume(product.depth), tiles.depth, group.target)
        accumulators = [total for band in self._totals for totals in band for total in totals]
        with blocked_loop(accumulators, blocks, begin, end + tiles.depth, tiles.depth, trips) as start:
            fetched = [
                (factor, factor.fetch(self._thread.index, first, start, end))
                for factor, first in ((left, self._row), (right, self._column))
            ]
            with group.when(start > begin):
                for depth in self._steps():
                    self._multiply(left, right, depth)
            group.barrier()
            with group.when(start < end):
                for factor, elements in fetched:
                    factor.put(elements)
            group.barrier()

    def _steps(self) -> Iterator[Index]:
        count = self._product.tiles.depth // self._unit_depth
        unrolled = min(count, _MAX_UNROLLED_STEPS if self._product.multiplier.instruction else 1)
        counter = Axis(count // unrolled)
        with self._group.evaluator.loop(counter):
            yield from ((counter.index * unrolled + i) * self._unit_depth for i in range(unrolled))

    def _multiply(self, left: _Factor, right: _Factor, depth: Index) -> None:
        rights = [right.share(column, depth) for column in self._columns]
        for band, blocks in enumerate(self._totals):
            share = left.share(self._first_row + band * self._band, depth)
            for other, totals in zip(rights, blocks, strict=True):
                sums = self._product.multiplier.multiply(share, other, [x.get() for x in totals])
                for total, value in zip(totals, sums, strict=True):
                    total.set(value, self._product.multiplier.terms)

    def _finish(self) -> None:
        product, group, f, width = (
            self._product,
            self._group,
            self._group.function,
            self._product.tiles.columns,
        )
        band = group.shared(product.multiplier.total_type, (self._band * width,))
        with f.loop(f.constant(0, I32), product.tiles.rows, self._band) as first:
            self._hand_over(band)
            group.barrier()
            with group.share_out(band.size, group.thread, group.target.threads) as place:
                down, across = divide(place, width)
                row = self._row + (first + down).cast(self._row.dtype)
                column = self._column + across.cast(self._column.dtype)
                with (
                    group.when((row < volume(product.rows)) & (column < volume(product.columns))),
                    group.at(product.rows, row),
                    group.at(product.columns, column),
                ):
                    assert product.stage.matmul is not None
                    group.evaluator.known[product.stage.matmul] = group.read(band, place)
                    group.run(product.stage)
            group.barrier()

    def _hand_over(self, band: Array) -> None:
        """Writes the first band of totals, and moves the others up, since a loop cannot index registers."""
        group, width = self._group, self._product.tiles.columns
        places = self._product.multiplier.total_places(self._lane, group.target)
        unknown = e.constant(0, band.dtype)
        for first_column, totals in zip(self._columns, self._totals[0], strict=True):
            offsets = ((self._first_row + row) * width + first_column + column for row, column in places)
            values = [vector.lane(i) for vector in (x.get() for x in totals) for i in range(vector.lanes)]
            group.evaluator.store([e.store(Access(band, (x,), ()), unknown) for x in offsets], values)
        flat = [[total for totals in blocks for total in totals] for blocks in self._totals]
        for earlier, later in pairwise(flat):
            for total, source in zip(earlier, later, strict=True):
                total.set(source.get(), terms=0)
