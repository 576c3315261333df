"""A product as its kernel sees it, and the ways to tile it. All of this is plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from jax_tenon.codegen import EpilogueStep
from jax_tenon_rocm.chips import WAVE, Chip

FP4 = "float4_e2m1fn"
FACTOR_BITS = {
    "bfloat16": 16,
    "float16": 16,
    "float8_e4m3fn": 8,
    "float8_e5m2": 8,
    "float8_e4m3fnuz": 8,
    "float8_e5m2fnuz": 8,
    FP4: 4,
}
RESULT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

CHUNK = 16  # the bytes that a thread copies at once, of which a factor's rows must hold a whole number
ATOM = 16  # the side of an MFMA's totals
STAGES = 2
SCALE_LINES, SCALE_BLOCKS = 32, 8  # the MXFP4 scales that a wave loads at once
# Buffers have offsets of 32 bits. Each is based at its tile, so only a tile's rows must fit in this.
MAX_WINDOW_BYTES = 1 << 30


@dataclass(frozen=True)
class Factor:
    """A line is a row of the left factor, or a column of the right."""

    type: str
    lines: int
    depth: int
    depth_minor: bool  # whether each line is contiguous

    @property
    def bits(self) -> int:
        return FACTOR_BITS[self.type]

    @property
    def stored_shape(self) -> tuple[int, int]:
        """Of one matrix in memory, before padding: rows, and bytes in each."""
        outer, inner = (self.lines, self.depth) if self.depth_minor else (self.depth, self.lines)
        return outer, inner * self.bits // 8

    @property
    def pitch(self) -> int:
        return round_up(self.stored_shape[1], CHUNK)


@dataclass(frozen=True)
class Problem:
    kind: Literal["gemm", "grouped", "mxfp4"]
    matrices: int  # the batch, or the groups
    left: Factor
    right: Factor
    result_type: str
    epilogue: tuple[EpilogueStep, ...] = ()

    @property
    def pointers(self) -> int:
        loads = sum(step.op in ("row", "column", "element") for step in self.epilogue)
        return 3 + {"gemm": loads, "grouped": 1, "mxfp4": 2}[self.kind]


@dataclass(frozen=True)
class Tile:
    """What a group of threads computes, and how its waves share that out."""

    rows: int
    columns: int
    depth_bytes: int
    row_waves: int
    column_waves: int

    @property
    def threads(self) -> int:
        return self.row_waves * self.column_waves * WAVE

    @property
    def shared_bytes(self) -> int:
        return STAGES * (self.rows + self.columns) * self.depth_bytes

    def __str__(self) -> str:
        return (
            f"{self.rows}x{self.columns} tiles, {self.depth_bytes} bytes deep, "
            f"on {self.row_waves}x{self.column_waves} waves"
        )


_MAX_TOTALS = 256 * 256
# Of two that promise the same, the earlier is taken.
_TILES = (
    Tile(256, 256, 128, 2, 4),
    Tile(256, 256, 64, 2, 4),
    Tile(256, 128, 128, 4, 2),
    Tile(128, 256, 128, 2, 4),
    Tile(256, 128, 64, 4, 2),
    Tile(128, 256, 64, 2, 4),
    Tile(128, 128, 128, 2, 2),
    Tile(128, 128, 64, 2, 2),
    Tile(64, 128, 128, 2, 2),
    Tile(128, 64, 128, 2, 2),
    Tile(64, 64, 128, 2, 2),
    Tile(32, 128, 128, 1, 4),
    Tile(128, 32, 128, 4, 1),
    Tile(32, 64, 128, 1, 2),
    Tile(32, 32, 128, 1, 1),
)


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def tile_counts(problem: Problem, tile: Tile) -> tuple[int, int, int]:
    """Along the batch, the rows and the columns."""
    columns = math.ceil(problem.right.lines / tile.columns)
    if problem.kind == "grouped":
        # Each group may end in a part of a tile. So may the rows before all groups, and those after.
        return 1, problem.left.lines // tile.rows + problem.matrices + 2, columns
    return problem.matrices, math.ceil(problem.left.lines / tile.rows), columns


def candidates(problem: Problem, chip: Chip) -> list[Tile]:
    """The tiles that give the right result and should not spill, with the default first."""
    valid = [tile for tile in _TILES if _is_valid(problem, tile, chip)]
    return sorted(valid, key=lambda tile: _cost(problem, tile, chip))


def _is_valid(problem: Problem, tile: Tile, chip: Chip) -> bool:
    depth = tile.depth_bytes * 8 // problem.left.bits
    windows = [
        (lines if factor.depth_minor else depth) * factor.pitch
        for factor, lines in ((problem.left, tile.rows), (problem.right, tile.columns))
    ]
    windows.append(tile.rows * problem.right.lines * max(RESULT_BYTES.values()))
    return (
        tile.shared_bytes <= chip.shared_bytes
        and (chip.name == "gfx942" or tile.depth_bytes == 128)
        and (tile.rows * tile.columns < _MAX_TOTALS or _has_registers_to_spare(problem, chip))
        and max(windows) <= MAX_WINDOW_BYTES
        and math.prod(tile_counts(problem, tile)) * tile.threads < 1 << 32
    )


def _has_registers_to_spare(problem: Problem, chip: Chip) -> bool:
    """Transposing takes registers, and so do the long operands of gfx950's 8-bit MFMA."""
    if problem.left.bits == 8:
        return chip.name == "gfx942" and problem.left.depth_minor and problem.right.depth_minor
    return problem.left.depth_minor


def _cost(problem: Problem, tile: Tile, chip: Chip) -> float:
    """A guess at the time of the busiest compute unit: its tiles, by what each multiplies and loads."""
    batch, rows, columns = tile_counts(problem, tile)
    if problem.kind == "grouped":
        used = min(problem.matrices, problem.left.lines)
        rows = problem.left.lines // tile.rows + used // 2 if problem.left.lines > used * tile.rows else used
    rounds = math.ceil(batch * rows * columns / chip.units)
    return rounds * (tile.rows * tile.columns + 128 * (tile.rows + tile.columns))
