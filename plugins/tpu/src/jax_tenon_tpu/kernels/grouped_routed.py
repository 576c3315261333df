"""One device's experts in one kernel, from tokens to their weighted sum.

A visit gathers its expert's tokens by DMA, and adds its weighted results to those tokens' rows of the sum.
So HBM never holds a row for each pair of token and expert. DMA can address a single row only if its elements
have 32 bits, so the tokens travel as float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_tenon_tpu.chips import Chip
from jax_tenon_tpu.kernels import grouped_visits as shared
from jax_tenon_tpu.kernels.grouped_resident import resident_mlp
from jax_tenon_tpu.kernels.grouped_visits import GroupedTiles, Visits, Walk
from jax_tenon_tpu.kernels.mlp import Combine, Mlp
from jax_tenon_tpu.kernels.products import scale_and_shift
from jax_tenon_tpu.kernels.tiles import LANES, round_up


def routed_tiles(x: Any, mlp: Mlp, *, chip: Chip) -> list[GroupedTiles]:
    """The tiles that fit the chip's VMEM, the default first. None fit operands that the kernel refuses."""
    try:
        shared.check_experts(x, mlp, jnp.float32)
    except ValueError:
        return []
    hidden, out = round_up(x.shape[1], LANES), round_up(mlp.down.values.shape[2], LANES)
    row_bytes = hidden * (4 + x.dtype.itemsize) + 8 * out + 4 * LANES
    return shared.fitting_tiles(x, mlp, chip, row_bytes=row_bytes)


def routed_mlp(
    x: jax.Array,
    mlp: Mlp,
    combine: Combine,
    choices: jax.Array,
    routing_weights: jax.Array,
    *,
    chip: Chip,
    tiles: GroupedTiles | None = None,
    interpret: Any = False,
) -> jax.Array:
    """For each token, the sum over k of `routing_weights[t, k] * expert[choices[t, k]](x[t])`.

    It is summed in float32 and has the type of `x`. A choice that is not one of these experts adds nothing.
    """
    shared.check_experts(x, mlp, jnp.float32)
    tiles = shared.choose_tiles(tiles, routed_tiles(x, mlp, chip=chip), chip)
    if len(x) <= tiles.chunk:
        routing = choices, routing_weights
        return resident_mlp(x, mlp, combine, *routing, chip=chip, tiles=tiles, interpret=interpret)
    (tokens, hidden), (experts, _, out) = x.shape, mlp.down.values.shape
    queues, shares, counts = _queues(choices, routing_weights, experts, tiles.rows)
    firsts = jnp.arange(experts, dtype=jnp.int32) * round_up(tokens, tiles.rows)
    pairs = tokens * min(experts, choices.shape[1])
    visits, visit_count = shared.plan_visits(firsts, counts, tiles.rows, pairs)
    walk = Walk.of(mlp, tiles)
    weights, blocks = walk.operands(mlp)

    def queue_block(ahead: int, memory: Any) -> Any:
        def index(visit: jax.Array, _: jax.Array, visits: Visits) -> tuple[Any, ...]:
            return lax.div(visits.first[visit + ahead], jnp.int32(tiles.rows)), jnp.int32(0), jnp.int32(0)

        return pl.BlockSpec((None, 1, tiles.rows), index, memory_space=memory)

    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    queue_blocks = queue_block(0, pltpu.SMEM), queue_block(1, pltpu.SMEM), queue_block(0, pltpu.VMEM)
    operands = visits, queues, queues, shares, x.astype(jnp.float32), weights
    result: jax.Array = pl.pallas_call(
        functools.partial(_kernel, combine=combine, tiles=tiles, walk=walk),
        out_shape=jax.ShapeDtypeStruct((tokens, out), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(visit_count, walk.up.width_steps),
            in_specs=[*queue_blocks, in_hbm, blocks, in_hbm],
            out_specs=in_hbm,
            scratch_shapes=[
                pltpu.VMEM((tiles.rows, hidden), jnp.float32),
                pltpu.VMEM((tiles.rows, hidden), x.dtype),
                pltpu.VMEM((tiles.rows, out), jnp.float32),
                pltpu.VMEM((tiles.rows, out), jnp.float32),
                pltpu.SemaphoreType.DMA(()),
                pltpu.SemaphoreType.DMA(()),
            ],
        ),
        input_output_aliases={len(jax.tree.leaves(operands)): 0},
        compiler_params=shared.compiler_params(chip),
        interpret=interpret,
        name="tenon_routed_mlp",
    )(*operands, jnp.zeros((tokens, out), jnp.float32))
    return result.astype(x.dtype)


def _queues(
    choices: jax.Array, routing_weights: jax.Array, experts: int, rows: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each expert's tokens and their weights, in tiles of `rows`, and how many it has.

    Each queue has room for every token. A token that chooses an expert twice is queued once, with both
    weights, since two rows of one visit must not add to the same row of the sum.
    """
    tokens = len(choices)
    chose = jnp.arange(experts, dtype=jnp.int32)[:, None, None] == choices.T
    shares = jnp.where(chose, routing_weights.T.astype(jnp.float32), 0).sum(1)
    queued = chose.any(1)
    keys = jnp.where(queued, jnp.arange(tokens, dtype=jnp.int32), tokens)
    padding = (0, 0), (0, -tokens % rows)
    queues, shares = (
        jnp.pad(values, padding).reshape(-1, 1, rows)
        for values in lax.sort((keys, shares), num_keys=1, is_stable=False)
    )
    return queues, shares, queued.sum(1, dtype=jnp.int32)


def _kernel(
    visits: Visits,
    queue: Any,
    next_queue: Any,
    shares: Any,
    x_hbm: Any,
    mlp: Mlp,
    _zeros: Any,
    sums_hbm: Any,
    gathered: Any,
    x: Any,
    total: Any,
    sums: Any,
    tokens_moved: Any,
    sums_moved: Any,
    *,
    combine: Combine,
    tiles: GroupedTiles,
    walk: Walk,
) -> None:
    visit, step = pl.program_id(0), pl.program_id(1)
    is_last_visit = visit == pl.num_programs(0) - 1
    is_last_step = step == pl.num_programs(1) - 1
    count = visits.count[visit]

    def read_token(token: Any, row: Any) -> Any:
        return pltpu.make_async_copy(x_hbm.at[pl.ds(token, 1)], gathered.at[pl.ds(row, 1)], tokens_moved)

    def read_sum(token: Any, row: Any) -> Any:
        return pltpu.make_async_copy(sums_hbm.at[pl.ds(token, 1)], sums.at[pl.ds(row, 1)], sums_moved)

    def write_sum(token: Any, row: Any) -> Any:
        return pltpu.make_async_copy(sums.at[pl.ds(row, 1)], sums_hbm.at[pl.ds(token, 1)], sums_moved)

    def start(copy: Any, tokens: Any, rows: jax.Array) -> None:
        shared.repeat(rows, lambda row: copy(tokens[0, row], row).start())

    def wait(copy: Any, rows: jax.Array) -> None:
        # A wait depends on the copy's size alone.
        shared.repeat(rows, lambda _: copy(0, 0).wait())

    def prepare(chunk: Any) -> None:
        x[chunk] = gathered[chunk].astype(x.dtype)
        total[chunk] = jnp.zeros((tiles.chunk, total.shape[1]), jnp.float32)

    def begin() -> None:
        pl.when(visit == 0)(lambda: start(read_token, queue, count))
        wait(read_token, count)
        shared.for_chunks(count, tiles, prepare)
        pl.when(~is_last_visit)(lambda: start(read_token, next_queue, visits.count[visit + 1]))

    def accumulate(chunk: Any) -> None:
        total[chunk] += walk.down_product(x[chunk], mlp, combine, step)

    def fetch_sums() -> None:
        # The visit before may have added to the same tokens.
        pl.when(visit > 0)(lambda: wait(write_sum, visits.count[visit - 1]))
        start(read_sum, queue, count)

    def add(chunk: Any) -> None:
        # The weights lie along a row. Picking the diagonal stands them in a column.
        row, column = (lax.broadcasted_iota(jnp.int32, (tiles.chunk, tiles.rows), axis) for axis in (0, 1))
        share = jnp.where(row + chunk.start == column, shares[...], 0).sum(1, keepdims=True)
        sums[chunk] += share * scale_and_shift(total[chunk], mlp.down)

    def finish() -> None:
        wait(read_sum, count)
        shared.for_chunks(count, tiles, add)
        start(write_sum, queue, count)
        pl.when(is_last_visit)(lambda: wait(write_sum, count))

    pl.when(step == 0)(begin)
    # Half way, the writes of the visit before have had time to land, and these reads have time to arrive.
    pl.when(step == pl.num_programs(1) // 2)(fetch_sums)
    shared.for_chunks(count, tiles, accumulate)
    pl.when(is_last_step)(finish)
