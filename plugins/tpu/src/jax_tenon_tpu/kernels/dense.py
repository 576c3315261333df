"""A whole MLP as one Pallas kernel."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from jax_tenon_tpu.chips import Chip
from jax_tenon_tpu.kernels import products
from jax_tenon_tpu.kernels.mlp import IN_OUT, Combine, Mlp, Order, check_operands
from jax_tenon_tpu.kernels.products import Ref, Scratch
from jax_tenon_tpu.kernels.tiles import Plan, Tiles, candidates, vmem_limit


def dense_mlp(
    x: jax.Array,
    mlp: Mlp,
    combine: Combine,
    *,
    chip: Chip,
    out_dtype: DTypeLike,
    tiles: Tiles | None = None,
    order: Order = IN_OUT,
    interpret: Any = False,
) -> jax.Array:
    """Applies `mlp` to x[tokens, hidden]. `interpret` is a bool or a `pltpu.InterpretParams`."""
    plan = _plan(x, mlp, chip, out_dtype, tiles, order)

    def kernel(x_block: Ref, blocks: Mlp, out: Ref, scratch: Scratch) -> None:
        def store(tile: jax.Array) -> None:
            out[...] = tile.astype(out.dtype)

        products.mlp_step(plan, pl.program_id(1), x_block, blocks, combine, scratch, store)

    x_spec = pl.BlockSpec(
        (plan.token_tile, plan.up.depth),
        lambda tile, _: (tile, jnp.int32(0)),
        pipeline_mode=pl.Buffered(1) if plan.input_buffers == 1 else None,
    )
    out_spec = pl.BlockSpec(
        (plan.token_tile, plan.down.width_tile),
        lambda tile, step: (tile, products.tile_at(plan.down, step)[1]),
    )
    weight_count = sum(weight.values.size for _, weight in plan.weights(mlp))
    result: jax.Array = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((plan.tokens, plan.down.width), out_dtype),
        grid=(plan.token_steps, plan.down.stop),
        in_specs=[x_spec, products.weight_specs(plan, mlp)],
        out_specs=out_spec,
        scratch_shapes=[products.scratch_shapes(plan, mlp, x.dtype)],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=vmem_limit(chip)
        ),
        cost_estimate=pl.CostEstimate(
            flops=2 * plan.tokens * weight_count,
            transcendentals=plan.tokens * plan.up.width,
            bytes_accessed=_traffic(plan, x, mlp, out_dtype),
        ),
        interpret=interpret,
        name="tenon_dense_mlp",
    )(x, products.as_stored(plan, mlp))
    return result


def dense_traffic(
    x: Any,
    mlp: Mlp,
    combine: Combine | None = None,
    *,
    chip: Chip,
    out_dtype: DTypeLike,
    tiles: Tiles | None = None,
) -> int | None:
    """The bytes of HBM that `dense_mlp` moves, or None if it cannot take these shapes and types."""
    try:
        return _traffic(_plan(x, mlp, chip, out_dtype, tiles), x, mlp, out_dtype)
    except ValueError:
        return None


def _plan(
    x: Any, mlp: Mlp, chip: Chip, out_dtype: DTypeLike, tiles: Tiles | None, order: Order = IN_OUT
) -> Plan:
    check_operands(x, mlp, out_dtype)
    tiles = tiles or next(candidates(x, mlp, chip=chip, out_dtype=out_dtype), None)
    if tiles is None:
        widths = f"{x.shape[1]} and {mlp.up.values.shape[1]}"
        raise ValueError(f"No tile of an MLP of widths {widths} fits the VMEM of {chip.name}")
    return Plan.of(x.shape[0], mlp, tiles, order)


def _traffic(plan: Plan, x: Any, mlp: Mlp, out_dtype: DTypeLike) -> int:
    def size(array: Any) -> int:
        return int(math.prod(array.shape) * array.dtype.itemsize)

    total = size(x) + plan.tokens * plan.down.width * jnp.dtype(out_dtype).itemsize
    for phase, weight in plan.weights(mlp):
        # A block that never changes is fetched once.
        passes = plan.token_steps if phase.steps > 1 else 1
        total += passes * sum(map(size, jax.tree.leaves(weight)))
    return total
