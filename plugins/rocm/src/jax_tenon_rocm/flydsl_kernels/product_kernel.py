"""The kernel of plain, grouped and MXFP4 products. They differ in how a group of threads finds its tile."""

from __future__ import annotations

import math

import flydsl.expr as fx

from jax_tenon_rocm.chips import WAVE
from jax_tenon_rocm.flydsl_kernels.multiply import Multiplier
from jax_tenon_rocm.flydsl_kernels.plan import Problem, Tile, tile_counts
from jax_tenon_rocm.flydsl_kernels.results import write_results
from jax_tenon_rocm.flydsl_kernels.scales import Scales
from jax_tenon_rocm.flydsl_kernels.staging import Region, Staging
from jax_tenon_rocm.flydsl_kernels.tracing import Value, uniform, when

_DIES = 8  # each has its own L2, and they take groups in turn
_WIDEST_BAND = 8


def write(problem: Problem, tile: Tile, chip_name: str, left: Value, right: Value, *others: Value) -> None:
    matrix, row_tile, column_tile = _my_tile(problem, tile)
    all_tiles = math.ceil(problem.left.depth * problem.left.bits / 8 / tile.depth_bytes)
    depth_tiles = fx.Int32(all_tiles)
    first_row, end_row, right_matrix = row_tile * tile.rows, fx.Int32(problem.left.lines), matrix
    if problem.kind == "grouped":
        right_matrix, first_row, end_row = _my_group(problem, tile, others[0], row_tile)
        in_group = (right_matrix >= 0) & (right_matrix < problem.matrices)
        depth_tiles = in_group.select(depth_tiles, fx.Int32(0))
    rows = Region(left, matrix, first_row, end_row, depth_tiles)
    columns = Region(right, right_matrix, column_tile * tile.columns, problem.right.lines, depth_tiles)
    with when(first_row < end_row):
        wave = uniform(fx.Int32(fx.thread_idx.x) // WAVE)
        row_wave, column_wave = wave // tile.column_waves, wave % tile.column_waves
        sides = (
            Staging(problem.left, rows, tile, tile.rows, tile.row_waves, row_wave, chip_name),
            Staging(problem.right, columns, tile, tile.columns, tile.column_waves, column_wave, chip_name),
        )
        scales: tuple[Scales, ...] = ()
        if problem.kind == "mxfp4":
            scales = (
                Scales(problem.left, rows, sides[0], others[0]),
                Scales(problem.right, columns, sides[1], others[1]),
            )
        multiplier = Multiplier(problem, tile, chip_name, sides, scales)
        multiplier.run(all_tiles)
        write_results(problem, tile, sides, (rows, columns), multiplier.totals, others)


def _my_tile(problem: Problem, tile: Tile) -> tuple[Value, Value, Value]:
    """Each die gets a run of tiles, down a band of columns, so that its L2 serves both factors."""
    batch, rows, columns = tile_counts(problem, tile)
    share, spare = divmod(batch * rows * columns, _DIES)
    group = fx.Int32(fx.block_idx.x)
    index = group % _DIES * share + fx.min(group % _DIES, fx.Int32(spare)) + group // _DIES
    band = max(width for width in range(1, _WIDEST_BAND + 1) if columns % width == 0)
    shape = (band, rows, columns // band, batch)
    matrix, row, column = (
        fx.Int32(fx.get_scalar(fx.crd2idx(index, fx.make_layout(shape, strides))))
        for strides in ((0, 0, 0, 1), (0, 1, 0, 0), (1, 0, band, 0))
    )
    return matrix, row, column


def _my_group(problem: Problem, tile: Tile, bounds: Value, slot: Value) -> tuple[Value, Value, Value]:
    """The group, the tile's first row, and the group's end. A slot that is not needed gets no rows.

    The rows before all groups count as group -1, and those after as one more. The tiles of group g
    take the slots from start // tile.rows + g + 1 on, which leaves room for them all.
    """
    groups, words = problem.matrices, fx.recast_iter(fx.Int32, bounds)

    def start(group: Value) -> Value:
        bound = uniform(words[fx.max(fx.min(group, fx.Int32(groups)), fx.Int32(0))])
        return (group < 0).select(fx.Int32(0), (group > groups).select(fx.Int32(problem.left.lines), bound))

    def first_slot(group: Value) -> Value:
        return start(group) // tile.rows + group + 1

    group = fx.Int32(-1)
    for bit in reversed(range((groups + 1).bit_length())):
        later = fx.min(group + (1 << bit), fx.Int32(groups))
        group = (first_slot(later) <= slot).select(later, group)
    return group, start(group) + (slot - first_slot(group)) * tile.rows, start(group + 1)
