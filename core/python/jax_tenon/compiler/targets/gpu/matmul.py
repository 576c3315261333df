"""The tiled matmul (GEMM). Convolutions, as implicit GEMMs, and ragged matmuls differ only in their indices.

A workgroup makes one tile of the result. Its threads compute tiles of the lhs and rhs into shared memory,
and each subgroup multiplies its part. The accumulators leave through shared memory, so that the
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
from jax_tenon.compiler.loops.contraction import ContractionDims, points
from jax_tenon.compiler.loops.expr import Access, Array, Expr
from jax_tenon.compiler.loops.index import Axis, Index
from jax_tenon.compiler.targets.gpu.axes import contiguous_axis, dominant_access, vectorise, widest_vector
from jax_tenon.compiler.targets.gpu.dot_instructions import DotInstruction, Fragment
from jax_tenon.compiler.targets.gpu.kernel import StageKernel
from jax_tenon.compiler.targets.gpu.schedule import KernelSchedule
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.values import MAX_ACCESS_BYTES, counter_type
from jax_tenon.compiler.targets.gpu.workgroup import Workgroup, divide, smin

_MAX_UNROLLED_STEPS = 4


@dataclass(frozen=True)
class Tile:
    """What one workgroup multiplies in one step of the K loop."""

    m: int
    n: int
    k: int
    subgroups_m: int  # subgroups along M; the rest lie along N

    def __str__(self) -> str:
        return f"M={self.m} N={self.n} K={self.k} subgroups_m={self.subgroups_m}"

    def shared_bytes(self, instruction: DotInstruction, target: GpuTarget) -> int:
        size, padding = instruction.dtype.size, MAX_ACCESS_BYTES
        operands = sum(n * self.k * size + max(n, self.k) * padding for n in (self.m, self.n))
        band = self.subgroups_m * instruction.shape(target)[0] * self.n
        return max(operands, band * instruction.accumulator_type.size)


@dataclass(frozen=True)
class MatmulSchedule(KernelSchedule):
    dims: ContractionDims  # with the axes in loop order. The parts of a split-K matmul are a batch axis
    tile: Tile
    instruction: DotInstruction


@dataclass(eq=False)
class Matmul(StageKernel):
    schedule: MatmulSchedule

    @property
    def tile_counts(self) -> tuple[int, int]:
        (m, n, _), tile = self.schedule.dims.sizes, self.schedule.tile
        return -(-m // tile.m), -(-n // tile.n)

    def workgroups(self, target: GpuTarget) -> int:
        down, across = self.tile_counts
        return points(self.schedule.dims.batch) * down * across

    def shared_bytes(self, target: GpuTarget) -> int:
        return self.schedule.tile.shared_bytes(self.schedule.instruction, target)

    def describe_schedule(self) -> str:
        tile, matrix = self.schedule.tile, self.schedule.instruction.matrix
        means = f"matrix instructions on {matrix.operand_type}" if matrix else "multiply-adds"
        return f"a matmul in tiles of {tile.m} by {tile.n} by {tile.k}, by {means}"

    def emit(self, workgroup: Workgroup, number: Value) -> None:
        dims, tile = self.schedule.dims, self.schedule.tile
        (m, n, k), (down, across) = dims.sizes, self.tile_counts
        number, tile_column = divide(number, across)
        batch, tile_row = divide(number, down)
        row = tile_row.cast(counter_type(m)) * tile.m
        column = tile_column.cast(counter_type(n)) * tile.n
        is_active = workgroup.function.constant(True, BOOL)
        begin = workgroup.function.constant(0, counter_type(k))
        end = begin.like(k)
        with workgroup.at(dims.batch, batch):
            if self.stage.ragged is not None:
                low, high = workgroup.values(self.stage.ragged[1:])
                if self.stage.predicate is None:  # ragged along K, and otherwise along M
                    begin, end = low.cast(begin.dtype), high.cast(begin.dtype)
                else:
                    low, high = low.cast(row.dtype), high.cast(row.dtype)
                    is_active = (low < high) & (low < row + tile.m) & (row < high)
            with workgroup.when(is_active):
                _ResultTile(self, workgroup, row, column).emit(begin, end)


class _OperandTile:
    """A tile of the lhs or rhs in shared memory, laid out so that each lane's fragment is one load."""

    def __init__(
        self,
        matmul: Matmul,
        workgroup: Workgroup,
        source: Expr,
        outer: tuple[Axis, ...],
        size: int,
        fragment: Fragment,
    ) -> None:
        self._group, self._source, self._outer, self._k_axes = (
            workgroup,
            source,
            outer,
            matmul.schedule.dims.k,
        )
        self._size, self._tile_k, self._fragment = size, matmul.schedule.tile.k, fragment
        self._is_ragged = matmul.stage.ragged is not None and matmul.stage.predicate is None
        lines, length = (size, self._tile_k) if fragment.along_k else (self._tile_k, size)
        self._pitch = length + MAX_ACCESS_BYTES // source.dtype.size  # padded against bank conflicts
        self._tile = workgroup.shared_array(source.dtype, (lines * self._pitch,))

    def _offset(self, outer: Index, k: Index) -> Index:
        return outer * self._pitch + k if self._fragment.along_k else k * self._pitch + outer

    def load_fragment(self, outer: Index, k: Index) -> Value:
        offset = self._offset(outer + self._fragment.outer, k + self._fragment.k)
        return self._group.evaluator.load_vector(self._tile, offset, self._fragment.length)

    def fetch(self, thread: Index, first: Value, start: Value, end: Value) -> list[_Fetched]:
        """Loads this thread's part of the tile at `first` along M or N, and `start` along K."""
        workgroup, threads = self._group, self._group.target.threads
        access = dominant_access([self._source])
        k_is_contiguous = access is not None and contiguous_axis(access, access.axes) in self._k_axes
        near, near_size = (self._k_axes, self._tile_k) if k_is_contiguous else (self._outer, self._size)
        limit = min(near_size, self._size * self._tile_k // threads)
        length = 1 if k_is_contiguous and self._is_ragged else widest_vector(near, [self._source], limit)
        vector_axes, copies = vectorise(near, length)
        elements = [x for copy in copies for x in copy([self._source])]
        outer_axes, k_axes = (self._outer, vector_axes) if k_is_contiguous else (vector_axes, self._k_axes)
        count, fetched = self._size * self._tile_k // length, []
        for base in range(0, count, threads):
            far, vector = ((thread + base) % count).divmod(near_size // length)
            outer, k = (far, vector * length) if k_is_contiguous else (vector * length, far)
            line = first + workgroup.evaluator.index(outer).cast(first.dtype)
            step = start + workgroup.evaluator.index(k).cast(start.dtype)
            with (
                workgroup.at(outer_axes, _clamped_vector(line, self._outer, outer_axes)),
                workgroup.at(k_axes, _clamped_vector(step, self._k_axes, k_axes)),
            ):
                values = workgroup.values(elements)
            offsets = [
                self._offset(outer, k + i) if k_is_contiguous else self._offset(outer + i, k)
                for i in range(length)
            ]
            is_whole = end.number is not None and end.number % self._tile_k == 0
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
    inside: Value | None  # false past the end of K, where they count as zero


def _clamped_vector(position: Value, axes: tuple[Axis, ...], vector_axes: tuple[Axis, ...]) -> Value:
    """The number of the vector that holds the position, clamped to the last."""
    return smin(divide(position, points(axes) // points(vector_axes))[0], points(vector_axes) - 1)


class _ResultTile:
    """The accumulators of one workgroup, its K loop and its epilogue."""

    def __init__(self, matmul: Matmul, workgroup: Workgroup, row: Value, column: Value) -> None:
        self._matmul, self._group, self._row, self._column = matmul, workgroup, row, column
        self._dims, self._tile = matmul.schedule.dims, matmul.schedule.tile
        self._instruction = matmul.schedule.instruction
        target, tile, instruction = workgroup.target, self._tile, self._instruction
        self._thread = Axis(target.threads)
        subgroup, self._lane = self._thread.index.divmod(target.subgroup)
        m, n, self._instruction_k = instruction.shape(target)
        subgroups_n = target.threads // target.subgroup // tile.subgroups_m
        # The subgroups together cover a band of rows, and then the next.
        self._band = tile.subgroups_m * m
        self._first_row = subgroup // subgroups_n * m
        self._columns = [subgroup % subgroups_n * n + j for j in range(0, tile.n, subgroups_n * n)]
        widths = instruction.accumulator_widths(target)
        zeros = [workgroup.function.constant(0, instruction.accumulator_type, width) for width in widths]
        self._accumulators = [
            [[Accumulator(Op.ADD, zero) for zero in zeros] for _ in self._columns]
            for _ in range(tile.m // self._band)
        ]

    def emit(self, begin: Value, end: Value) -> None:
        workgroup = self._group
        with workgroup.at([self._thread], workgroup.thread):
            with workgroup.shared_scope():
                self._k_loop(begin, end)
            self._epilogue()

    def _k_loop(self, begin: Value, end: Value) -> None:
        """Software pipelining: each iteration fetches the next tiles before it multiplies the last."""
        workgroup, dims, tile = self._group, self._dims, self._tile
        fragments = self._instruction.fragments(self._lane, workgroup.target)
        lhs = _OperandTile(self._matmul, workgroup, dims.lhs, dims.m, tile.m, fragments[0])
        rhs = _OperandTile(self._matmul, workgroup, dims.rhs, dims.n, tile.n, fragments[1])
        trips = -(-points(dims.k) // tile.k) + 1
        blocks = self._instruction.blocks(points(dims.k), tile.k, workgroup.target)
        accumulators = [x for band in self._accumulators for block in band for x in block]
        with blocked_loop(accumulators, blocks, begin, end + tile.k, tile.k, trips) as start:
            fetched = [
                (operand, operand.fetch(self._thread.index, first, start, end))
                for operand, first in ((lhs, self._row), (rhs, self._column))
            ]
            with workgroup.when(start > begin):
                for k in self._k_steps():
                    self._multiply(lhs, rhs, k)
            workgroup.barrier()
            with workgroup.when(start < end):
                for operand, elements in fetched:
                    operand.put(elements)
            workgroup.barrier()

    def _k_steps(self) -> Iterator[Index]:
        count = self._tile.k // self._instruction_k
        unrolled = min(count, _MAX_UNROLLED_STEPS if self._instruction.matrix else 1)
        counter = Axis(count // unrolled)
        with self._group.evaluator.loop(counter):
            yield from ((counter.index * unrolled + i) * self._instruction_k for i in range(unrolled))

    def _multiply(self, lhs: _OperandTile, rhs: _OperandTile, k: Index) -> None:
        rhs_fragments = [rhs.load_fragment(column, k) for column in self._columns]
        for band, blocks in enumerate(self._accumulators):
            lhs_fragment = lhs.load_fragment(self._first_row + band * self._band, k)
            for rhs_fragment, block in zip(rhs_fragments, blocks, strict=True):
                sums = self._instruction.emit(lhs_fragment, rhs_fragment, [x.get() for x in block])
                for accumulator, value in zip(block, sums, strict=True):
                    accumulator.set(value, self._instruction.terms)

    def _epilogue(self) -> None:
        stage, workgroup, dims, tile = self._matmul.stage, self._group, self._dims, self._tile
        assert stage.matmul is not None
        band = workgroup.shared_array(self._instruction.accumulator_type, (self._band * tile.n,))
        with workgroup.function.loop(workgroup.function.constant(0, I32), tile.m, self._band) as first:
            self._store_band(band)
            workgroup.barrier()
            with workgroup.strided_loop(band.size, workgroup.thread, workgroup.target.threads) as place:
                down, across = divide(place, tile.n)
                row = self._row + (first + down).cast(self._row.dtype)
                column = self._column + across.cast(self._column.dtype)
                with (
                    workgroup.when((row < points(dims.m)) & (column < points(dims.n))),
                    workgroup.at(dims.m, row),
                    workgroup.at(dims.n, column),
                ):
                    workgroup.evaluator.known[stage.matmul] = workgroup.read(band, place)
                    workgroup.run(stage)
            workgroup.barrier()

    def _store_band(self, band: Array) -> None:
        """Stores the first band of accumulators and shifts the rest up, as a loop cannot index registers."""
        workgroup, width = self._group, self._tile.n
        places = self._instruction.accumulator_layout(self._lane, workgroup.target)
        unknown = e.constant(0, band.dtype)
        for first_column, block in zip(self._columns, self._accumulators[0], strict=True):
            offsets = ((self._first_row + row) * width + first_column + column for row, column in places)
            values = [vector.lane(i) for vector in (x.get() for x in block) for i in range(vector.lanes)]
            workgroup.evaluator.store([e.store(Access(band, (x,), ()), unknown) for x in offsets], values)
        bands = [[x for block in blocks for x in block] for blocks in self._accumulators]
        for earlier, later in pairwise(bands):
            for accumulator, source in zip(earlier, later, strict=True):
                accumulator.set(source.get(), terms=0)
