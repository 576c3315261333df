"""Takes a factor's tiles from memory, through two stages of LDS, to the registers of an MFMA.

LDS holds an image of a tile as it lies in memory, with its chunks swizzled so that no read meets a
bank conflict. Writes to LDS are linear, as a direct load needs, so the loads apply the swizzle.
Everything is counted in bytes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import flydsl.expr as fx

from jax_tenon_rocm.chips import WAVE
from jax_tenon_rocm.flydsl_kernels.plan import ATOM, CHUNK, STAGES, Factor, Tile
from jax_tenon_rocm.flydsl_kernels.tracing import OUTSIDE, Value, buffer, opaque, registers, shared, uniform

STEP = 64  # the depth that a wave reads at once: a chunk for each of the four lanes that share a line
_QUARTERS = WAVE // ATOM


@dataclass(frozen=True)
class Region:
    """The part of a factor that a group of threads reads."""

    pointer: Value
    matrix: Value
    first_line: Value
    end_line: Value
    depth_tiles: Value  # from which on nothing is loaded


class Staging:
    def __init__(
        self, factor: Factor, region: Region, tile: Tile, lines: int, waves: int, wave: Value, chip_name: str
    ) -> None:
        self._factor, self._region, self._threads = factor, region, tile.threads
        self._size = max(factor.bits // 8, 1)
        self._stage_bytes = lines * tile.depth_bytes
        self._shape = (
            (lines, tile.depth_bytes)
            if factor.depth_minor
            else (tile.depth_bytes // self._size, lines * self._size)
        )
        self._waves, self._wave = waves, wave
        self.direct = chip_name == "gfx950"  # it loads whole chunks into LDS, and can transpose as it reads
        self.fragments = lines // waves // ATOM
        # Then a lane reads neighbouring lines at once, and gives one to each fragment.
        self.interleaved = not factor.depth_minor and not self.direct
        self.copies = self._stage_bytes // (tile.threads * CHUNK)
        self._thread = fx.Int32(fx.thread_idx.x)
        self._first_thread = uniform(self._thread // WAVE) * WAVE
        self._lds = shared(fx.Int8, STAGES * self._stage_bytes)
        self._held = [] if self.direct else [registers(CHUNK // 4, fx.Int32) for _ in range(self.copies)]
        self._run = self._read_layout()[0]
        self._starts = self._partition()

    def line(self, fragment: int, place: Value) -> Value:
        """Within the tile, the line that is at a place, from 0 to 15, in a fragment of this wave."""
        within = place * self.fragments + fragment if self.interleaved else fragment * ATOM + place
        return self._wave * (self.fragments * ATOM) + within

    def _swizzle(self) -> tuple[int, int, int]:
        """How many bits of an address are flipped, the lowest of them, and how far up their sources are."""
        banks = 8 if self.direct else 7  # all are logarithms of bytes
        width = self._shape[1].bit_length() - 1
        piece = 4 if self._factor.depth_minor else 3 + self._size
        return 0 if self.interleaved else min(banks, width) - piece, piece, max(banks, width) - piece

    def _swizzled(self, layout: Value) -> Value:
        swizzle = self._swizzle()
        return (
            fx.make_composed_layout(fx.static(fx.SwizzleType.get(*swizzle)), layout) if swizzle[0] else layout
        )

    def _rows(self, pitch: int) -> tuple[Value, Value]:
        """The shape and strides of the image's rows. Their order is its own inverse."""
        rows = self._shape[0]
        if self._factor.depth_minor or self.interleaved:
            return rows, pitch
        run = 8 // self._size  # the rows of two quarters' transposing reads must be neighbours
        return (run, 2, 2, rows // (4 * run)), (pitch, 2 * run * pitch, run * pitch, 4 * run * pitch)

    def _window(self, depth_tile: Value) -> tuple[Value, Value]:
        """A buffer that starts at the tile and ends with its last row, and the tile's first column."""
        factor, region, (rows, width) = self._factor, self._region, self._shape
        if factor.depth_minor:
            row, column = region.first_line, depth_tile * width
            size = fx.min(region.end_line - row, fx.Int32(rows)) * factor.pitch  # `fetch` masks the columns
        else:
            row, column = depth_tile * rows, region.first_line * self._size
            present = fx.min(factor.depth - row, fx.Int32(rows)) if factor.depth % rows else rows
            size = present * factor.pitch - column
        start = fx.Int64(region.matrix) * factor.stored_shape[0] + fx.Int64(row)
        size = (depth_tile < region.depth_tiles).select(size, fx.Int32(0))
        return buffer(region.pointer, fx.Int8, start * factor.pitch + fx.Int64(column), size), column

    def fetch(self, depth_tile: Value, stage: int) -> None:
        """Starts the loads of a tile. What is beyond the factor's depth arrives as zero."""
        window, first_column = self._window(depth_tile)
        pitch, width = self._factor.pitch, self._shape[1]
        rows, row_strides = self._rows(pitch)
        chunks = self._swizzled(fx.make_layout((self._threads, self.copies), (CHUNK, self._threads * CHUNK)))
        in_memory = fx.make_layout((width, rows), (1, row_strides))
        chunk = fx.make_layout(CHUNK, 1)
        for copy in range(self.copies):
            place = fx.get_scalar(fx.crd2idx((self._thread, copy), chunks))
            offset = fx.get_scalar(fx.crd2idx(place, in_memory))
            if self._factor.depth_minor and pitch % width:
                offset = (place % width < pitch - first_column).select(offset, fx.Int32(OUTSIDE))
            source = fx.make_view(window + offset, chunk)
            if self.direct:
                target = self._chunk(stage, copy, self._first_thread)
                fx.copy(fx.make_copy_atom(fx.rocdl.cdna4.BufferLoadAsyncLDS128b(), fx.Int8), source, target)
            else:
                self._held[copy].store(_read(fx.rocdl.BufferCopy128b(), source, CHUNK).bitcast(fx.Int32))

    def commit(self, stage: int) -> None:
        """Writes to LDS what was fetched into registers."""
        for copy, held in enumerate(self._held):
            self._chunk(stage, copy, self._thread).store(held.load().bitcast(fx.Int8))

    def _chunk(self, stage: int, copy: int, thread: Value) -> Value:
        strides = (1, CHUNK, self._threads * CHUNK, self._stage_bytes)
        layout = fx.make_layout((CHUNK, self._threads, self.copies, STAGES), strides)
        return fx.make_view(self._lds, layout)[None, thread, copy, stage]

    def _read_layout(self) -> tuple[int, int, int, Value]:
        """The bytes of a read, the reads of a step, the step's rows, and which thread reads what."""
        size, fragments, (rows, _) = self._size, self.fragments, self._shape
        if self._factor.depth_minor:
            shape = ((ATOM, _QUARTERS, self._waves), (CHUNK, fragments))
            strides: Value = ((1, CHUNK * rows, fragments * ATOM), (rows, ATOM))
            return CHUNK, fragments, rows, fx.make_layout(shape, strides)
        rows, share = STEP // size, CHUNK // size
        span = fragments * ATOM * size * rows
        if self.interleaved:
            run = fragments * size
            shape = ((ATOM, _QUARTERS, self._waves), (run, share))
            return run, share, rows, fx.make_layout(shape, ((run * rows, share, span), (rows, 1)))
        # Sixteen lanes read a block of 16 lines in pieces of 8 bytes, and each gets one line of it.
        blocks = ((2 * size, share // 2, _QUARTERS, self._waves), (8, 2, fragments))
        strides = ((8 * rows, 1, share, span), (rows, share // 2, ATOM * size * rows))
        return 8, 2 * fragments, rows, fx.make_layout(blocks, strides)

    def _partition(self) -> list[list[Value]]:
        """For each step, where this thread's reads start in the first stage."""
        width, depth_minor = self._shape[1], self._factor.depth_minor
        run, reads, step_rows, thread_values = self._read_layout()
        rows, row_strides = self._rows(width)
        image = fx.make_view(self._lds, fx.make_layout((rows, width), (row_strides, 1)))
        tile = fx.make_tile(step_rows, STEP if depth_minor else width)
        copy = fx.make_tiled_copy(fx.make_copy_atom(fx.UniversalCopy(8 * run), fx.Int8), thread_values, tile)
        mine = copy.get_slice(self._thread % WAVE + self._wave * WAVE).partition_S(image)
        base = fx.Int32(fx.ptrtoint(self._lds))
        first = fx.Int32(fx.ptrtoint(mine.iter)) - base
        swizzled = self._swizzled(fx.make_layout(self._stage_bytes, 1))
        bits, lowest, shift = self._swizzle()
        involved = ((1 << bits) - 1 << lowest) * (1 + (1 << shift))

        # Reads share a register unless they differ in the swizzle's bits. The rest is a constant.
        @cache
        def register(offset: int) -> Value:
            address = opaque(base + fx.get_scalar(fx.crd2idx(first + offset, swizzled)))
            return fx.inttoptr(fx.PointerType.get(fx.Int8.ir_type, fx.AddressSpace.Shared, run), address)

        def start(step: int, index: int) -> Value:
            where = ((0, index), 0, step) if depth_minor else ((0, index), step, 0)
            offset = fx.crd2idx(where, mine.layout).to_py_value()
            return register(offset & involved) + (offset & ~involved)

        steps = width // STEP if depth_minor else self._shape[0] // step_rows
        return [[start(step, index) for index in range(reads)] for step in range(steps)]

    @property
    def reads(self) -> int:
        """The LDS instructions of a step."""
        paired = self.interleaved and self._run < CHUNK  # by LLVM
        return len(self._starts[0]) // (2 if paired else 1)

    def read(self, stage: int, step: int) -> list[Value]:
        """For each fragment, the four words of this lane's line."""
        depth_minor, run = self._factor.depth_minor, self._run
        operation = fx.UniversalCopy(8 * run)
        if not depth_minor and self.direct:
            operation = fx.rocdl.cdna4.LDSReadTrans(8 * self._size, 64)
        pieces = [
            _read(operation, fx.make_view(start + stage * self._stage_bytes, fx.make_layout(run, 1)), run)
            for start in self._starts[step]
        ]
        if depth_minor:
            return [piece.bitcast(fx.Int32) for piece in pieces]
        if self.direct:
            words = [piece.bitcast(fx.Int32) for piece in pieces]
            return [
                low.shuffle(high, [0, 1, 2, 3]) for low, high in zip(words[::2], words[1::2], strict=True)
            ]
        elements = [piece.bitcast(fx.Int16) if self._size == 2 else piece for piece in pieces]
        return [
            fx.Vector.from_elements([row[fragment] for row in elements]).bitcast(fx.Int32)
            for fragment in range(self.fragments)
        ]


def _read(operation: Value, source: Value, size: int) -> Value:
    target = registers(size, fx.Int8)
    fx.copy(fx.make_copy_atom(operation, fx.Int8), source, target)
    return target.load()
