"""The MLPs of many experts in one kernel, over rows that are sorted by expert.

A visit starts at its expert's first row, rounded down to a piece of 16 rows, and not at a multiple of the
tile. So an expert's weights are read once whenever its rows fit a tile, wherever they start.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_tenon_tpu.chips import Chip
from jax_tenon_tpu.kernels import grouped_visits as shared
from jax_tenon_tpu.kernels.grouped_visits import GroupedTiles, Visits, Walk
from jax_tenon_tpu.kernels.mlp import IN_OUT, Combine, Mlp, Order
from jax_tenon_tpu.kernels.products import scale_and_shift
from jax_tenon_tpu.kernels.tiles import LANES, SUBLANES, round_up


def grouped_tiles(x: Any, mlp: Mlp, *, chip: Chip, out_dtype: Any) -> list[GroupedTiles]:
    """The tiles that fit the chip's VMEM, the default first."""
    hidden, out = round_up(x.shape[1], LANES), round_up(mlp.down.values.shape[2], LANES)
    row_bytes = 2 * hidden * x.dtype.itemsize + out * (4 + jnp.dtype(out_dtype).itemsize)
    return shared.fitting_tiles(x, mlp, chip, row_bytes=row_bytes)


def grouped_traffic(
    x: Any,
    mlp: Mlp,
    combine: Combine | None = None,
    group_sizes: Any = None,
    *,
    chip: Chip,
    out_dtype: Any,
    tiles: GroupedTiles | None = None,
    grouped_rows: int | None = None,
) -> int | None:
    """The bytes of HBM that `grouped_mlp` moves, or None if it cannot take the shapes.

    The groups are taken to be even, and to hold `grouped_rows`, or else all rows.
    """
    del combine, group_sizes
    try:
        shared.check_experts(x, mlp, out_dtype)
    except ValueError:
        return None
    candidates = grouped_tiles(x, mlp, chip=chip, out_dtype=out_dtype)
    if not candidates:
        return None
    tiles = shared.choose_tiles(tiles, candidates, chip)
    (rows, hidden), (experts, width, out) = x.shape, mlp.down.values.shape
    grouped = grouped_rows or rows
    used = min(experts, grouped)
    visits = used * (1 if width <= tiles.width else math.ceil(grouped / used / tiles.rows))
    expert = sum(math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in jax.tree.leaves(mlp))
    row_in, row_out = hidden * x.dtype.itemsize, out * jnp.dtype(out_dtype).itemsize
    # The result is cleared first. Rows that do not fill their last piece are padded, and cut again.
    padding = 2 * (row_in + row_out) if rows % SUBLANES else 0
    return int(visits * expert + grouped * (row_in + row_out) + rows * (row_out + padding))


def grouped_mlp(
    x: jax.Array,
    mlp: Mlp,
    combine: Combine,
    group_sizes: jax.Array,
    *,
    chip: Chip,
    out_dtype: Any,
    tiles: GroupedTiles | None = None,
    order: Order = IN_OUT,
    interpret: Any = False,
) -> jax.Array:
    """Takes the next `group_sizes[e]` rows of `x` through expert `e`. Rows in no group give zero."""
    shared.check_experts(x, mlp, out_dtype)
    (rows, hidden), (experts, _, out) = x.shape, mlp.down.values.shape
    if group_sizes.shape != (experts,):
        raise ValueError(f"{experts} experts need {experts} group sizes, not the shape {group_sizes.shape}.")
    tiles = shared.choose_tiles(tiles, grouped_tiles(x, mlp, chip=chip, out_dtype=out_dtype), chip)

    starts, ends = _spans(group_sizes, rows)
    firsts = starts // SUBLANES * SUBLANES
    counts = jnp.where(ends > starts, ends - firsts, 0)
    visits, visit_count = shared.plan_visits(firsts, counts, tiles.rows, rows + experts * SUBLANES)
    walk = Walk.of(mlp, tiles, order)
    weights, blocks = walk.operands(mlp)
    padded = round_up(rows, SUBLANES)
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    operands = visits, starts, jnp.pad(x, ((0, padded - rows), (0, 0))), weights
    result: jax.Array = pl.pallas_call(
        functools.partial(_kernel, combine=combine, tiles=tiles, walk=walk),
        out_shape=jax.ShapeDtypeStruct((padded, out), out_dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(visit_count, walk.up.width_steps),
            in_specs=[in_hbm, blocks, in_hbm],
            out_specs=in_hbm,
            scratch_shapes=[
                pltpu.VMEM((2, tiles.rows, hidden), x.dtype),
                pltpu.VMEM((tiles.rows, out), jnp.float32),
                pltpu.VMEM((tiles.rows, out), out_dtype),
                pltpu.VMEM((SUBLANES, out), out_dtype),
                pltpu.SemaphoreType.DMA(()),
                pltpu.SemaphoreType.DMA(()),
            ],
        ),
        input_output_aliases={len(jax.tree.leaves(operands)): 0},
        compiler_params=shared.compiler_params(chip),
        interpret=interpret,
        name="tenon_grouped_mlp",
    )(*operands, jnp.zeros((padded, out), out_dtype))
    return result[:rows]


def _spans(group_sizes: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """Where each group starts and ends. No sizes, however wrong, lead outside the rows."""
    sizes = jnp.clip(group_sizes, 0, min(rows, jnp.iinfo(group_sizes.dtype).max)).astype(jnp.int32)
    ends = lax.associative_scan(lambda a, b: jnp.minimum(a + b, rows), sizes)
    return jnp.pad(ends[:-1], (1, 0)), ends


def _piece(first: jax.Array | int, index: jax.Array) -> Any:
    return pl.ds(pl.multiple_of(first + index * SUBLANES, SUBLANES), SUBLANES)


def _kernel(
    visits: Visits,
    starts: Any,
    x_hbm: Any,
    mlp: Mlp,
    _zeros: Any,
    out_hbm: Any,
    x: Any,
    total: Any,
    out: Any,
    last_piece: Any,
    arrived: Any,
    written: Any,
    *,
    combine: Combine,
    tiles: GroupedTiles,
    walk: Walk,
) -> None:
    visit, step = pl.program_id(0), pl.program_id(1)
    is_last_visit = visit == pl.num_programs(0) - 1
    is_last_step = step == pl.num_programs(1) - 1
    count = visits.count[visit]

    def slot(of: jax.Array) -> jax.Array:
        return lax.rem(of, jnp.int32(2))

    def read(of: jax.Array, index: jax.Array) -> Any:
        source = x_hbm.at[_piece(visits.first[of], index)]
        return pltpu.make_async_copy(source, x.at[slot(of), _piece(0, index)], arrived)

    def write(of: jax.Array, index: jax.Array) -> Any:
        target = out_hbm.at[_piece(visits.first[of], index)]
        return pltpu.make_async_copy(out.at[_piece(0, index)], target, written)

    def start(copy: Any, of: jax.Array) -> None:
        shared.repeat(shared.pieces_of(visits.count[of], SUBLANES), lambda index: copy(of, index).start())

    def wait(copy: Any, of: jax.Array) -> None:
        shared.repeat(shared.pieces_of(visits.count[of], SUBLANES), lambda index: copy(of, index).wait())

    def clear(chunk: Any) -> None:
        total[chunk] = jnp.zeros((tiles.chunk, total.shape[1]), jnp.float32)

    def begin() -> None:
        pl.when(visit == 0)(lambda: start(read, visit))
        wait(read, visit)
        pl.when(~is_last_visit)(lambda: start(read, visit + 1))
        shared.for_chunks(count, tiles, clear)

    def accumulate(chunk: Any) -> None:
        total[chunk] += walk.down_product(x[slot(visit), chunk], mlp, combine, step)

    def finish_piece(index: jax.Array) -> None:
        value = scale_and_shift(total[_piece(0, index)], mlp.down)
        row = index * SUBLANES + lax.broadcasted_iota(jnp.int32, value.shape, 0)
        # The rows before this expert's are in the piece that the visit before wrote last.
        earlier = row < starts[visits.expert[visit]] - visits.first[visit]
        value = jnp.where(earlier, last_piece[...].astype(jnp.float32), jnp.where(row < count, value, 0))
        out[_piece(0, index)] = value.astype(out.dtype)

    def finish() -> None:
        pl.when(visit > 0)(lambda: wait(write, visit - 1))
        pieces = shared.pieces_of(count, SUBLANES)
        shared.repeat(pieces, finish_piece)
        last_piece[...] = out[_piece(0, pieces - 1)]
        start(write, visit)
        pl.when(is_last_visit)(lambda: wait(write, visit))

    pl.when(step == 0)(begin)
    shared.for_chunks(count, tiles, accumulate)
    pl.when(is_last_step)(finish)
