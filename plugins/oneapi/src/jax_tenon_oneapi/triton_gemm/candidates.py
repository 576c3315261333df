"""The first stage: the ways to tile a product, with the most promising first."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from jax_tenon.codegen import MatrixProduct
from jax_tenon_oneapi.triton_gemm.chip import Chip

SUBGROUP = 16
SMALLEST_TILE = 16
ELEMENT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}

_TILE_SIDES = (16, 32, 64, 128, 256)
_MAX_WARPS = 32
# Float32 totals for each warp, and whether it has 256 registers or 128. A register holds 16 totals.
_REGISTER_PLANS = ((2048, True), (1024, False), (1024, True), (512, False), (256, False))
# The depth of a tile, and how many tiles are fetched ahead. Only block loads can be fetched ahead.
_DEPTH_PLANS = {True: ((32, 2), (32, 3), (64, 2)), False: ((32, 1), (16, 1))}


@dataclass(frozen=True)
class Candidate:
    tile_rows: int
    tile_columns: int
    tile_depth: int
    warps: int
    stages: int
    block_loads: bool
    large_registers: bool

    def __str__(self) -> str:
        return (
            f"{self.tile_rows}x{self.tile_columns}x{self.tile_depth} tiles, {self.warps} warps, "
            f"{self.stages} stages, {'2D block' if self.block_loads else 'plain'} loads, "
            f"{256 if self.large_registers else 128} registers"
        )


def generate_candidates(product: MatrixProduct, chip: Chip) -> list[Candidate]:
    plain = _ranked(product, chip, block_loads=False)
    if not allows_block_loads(product):
        return plain
    # Block loads should win. One plain candidate comes early in case a driver mishandles them all.
    blocked = _ranked(product, chip, block_loads=True)
    return blocked[:2] + plain[:1] + blocked[2:] + plain[1:]


def allows_block_loads(product: MatrixProduct) -> bool:
    """The hardware's rules for a 2D block's matrix. Breaking one gives wrong values, and no error."""

    def fits(rows: int, columns: int, type_name: str, transposed: bool = False) -> bool:
        height, width = (columns, rows) if transposed else (rows, columns)
        pitch = width * ELEMENT_BYTES[type_name]
        starts_aligned = product.batch == 1 or height * pitch % 64 == 0
        return starts_aligned and pitch % 16 == 0 and 64 <= pitch <= 1 << 24 and height <= 1 << 24

    return (
        fits(product.rows, product.depth, product.left_type, product.left_transposed)
        and fits(product.depth, product.columns, product.right_type, product.right_transposed)
        and fits(product.rows, product.columns, product.result_type)
    )


def tile_count(product: MatrixProduct, rows: int, columns: int) -> int:
    """For one matrix of the batch."""
    return math.ceil(product.rows / rows) * math.ceil(product.columns / columns)


def _ranked(product: MatrixProduct, chip: Chip, block_loads: bool) -> list[Candidate]:
    def sides(extent: int) -> list[int]:
        return [side for side in _TILE_SIDES if side == SMALLEST_TILE or side < 2 * extent]

    def promise(tile: tuple[int, int]) -> float:
        """Products for each element loaded, times the share of the device that does useful work."""
        rows, columns = tile
        waves = math.ceil(product.batch * tile_count(product, rows, columns) / chip.units)
        useful = product.batch * product.rows * product.columns / (waves * chip.units * rows * columns)
        return useful * rows * columns / (rows + columns)

    tiles = sorted(itertools.product(sides(product.rows), sides(product.columns)), key=promise, reverse=True)
    most_warps = min(_MAX_WARPS, chip.threads // SUBGROUP)
    ranked = []
    for tile_rank, (rows, columns) in enumerate(tiles):
        # Plain loads need registers for addresses and masks, which the most totals leave no room for.
        plans = [
            (warps, large)
            for totals, large in (_REGISTER_PLANS if block_loads else _REGISTER_PLANS[2:])
            if 1 <= (warps := rows * columns // totals) <= most_warps
        ]
        for plan_rank, (warps, large) in enumerate(plans):
            for depth_rank, (depth, stages) in enumerate(_DEPTH_PLANS[block_loads]):
                candidate = Candidate(rows, columns, depth, warps, stages, block_loads, large)
                ranked.append((tile_rank + plan_rank + depth_rank, candidate))
    # By the sum of the ranks, so that even a short search varies every choice.
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])]
