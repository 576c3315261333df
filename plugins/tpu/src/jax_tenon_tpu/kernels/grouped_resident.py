"""One device's experts on a few tokens, as in decoding.

The tokens and their sums stay in VMEM. Tokens that fit one chunk cost no more than some of them would, so
each chosen expert takes them all, and nothing is sorted or gathered.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_tenon_tpu.chips import Chip
from jax_tenon_tpu.kernels import grouped_visits as shared
from jax_tenon_tpu.kernels.grouped_visits import GroupedTiles, Visits, Walk
from jax_tenon_tpu.kernels.mlp import Combine, Mlp
from jax_tenon_tpu.kernels.products import scale_and_shift


def resident_mlp(
    x: jax.Array,
    mlp: Mlp,
    combine: Combine,
    choices: jax.Array,
    routing_weights: jax.Array,
    *,
    chip: Chip,
    tiles: GroupedTiles,
    interpret: Any,
) -> jax.Array:
    """`routed_mlp` for at most `tiles.chunk` tokens."""
    experts, _, out = mlp.down.values.shape
    walk = Walk.of(mlp, tiles)
    weights, blocks = walk.operands(mlp)
    chosen = (choices == jnp.arange(experts, dtype=jnp.int32)[:, None, None]).any((1, 2)).astype(jnp.int32)
    visits, visit_count = shared.plan_visits(jnp.zeros_like(chosen), chosen, rows=1, total=0)

    def whole(columns: int) -> Any:
        return pl.BlockSpec((tiles.chunk, columns), lambda *_: (jnp.int32(0), jnp.int32(0)))

    # Each operand costs HBM of its own, and this kernel needs no rows from `visits`.
    operands = choices, routing_weights.astype(jnp.float32), x
    result = pl.pallas_call(
        functools.partial(_kernel, combine=combine, walk=walk),
        out_shape=jax.ShapeDtypeStruct((len(x), out), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(visit_count, walk.up.width_steps),
            in_specs=[*(whole(operand.shape[1]) for operand in operands), blocks],
            out_specs=whole(out),
            scratch_shapes=[pltpu.VMEM((tiles.chunk, out), jnp.float32)] * 2,
        ),
        compiler_params=shared.compiler_params(chip),
        interpret=interpret,
        name="tenon_resident_mlp",
    )(Visits(visits.expert), *operands, weights)
    # With no visit, nothing was written.
    return jnp.where(visit_count > 0, result, 0)


def _kernel(
    visits: Visits,
    choices: Any,
    routing_weights: Any,
    x: Any,
    mlp: Mlp,
    out: Any,
    total: Any,
    sums: Any,
    *,
    combine: Combine,
    walk: Walk,
) -> None:
    visit, step = pl.program_id(0), pl.program_id(1)

    def clear(buffer: Any) -> None:
        buffer[...] = jnp.zeros(buffer.shape, buffer.dtype)

    def add() -> None:
        chose = choices[...] == visits.expert[visit]
        share = jnp.where(chose, routing_weights[...], 0).sum(1, keepdims=True)
        # Not a weight of zero, which would let an infinity in from an expert that the token did not choose.
        wanted = chose.astype(jnp.float32).sum(1, keepdims=True) > 0
        sums[...] += jnp.where(wanted, share * scale_and_shift(total[...], mlp.down), 0)
        out[...] = sums[...].astype(out.dtype)

    pl.when((visit == 0) & (step == 0))(lambda: clear(sums))
    pl.when(step == 0)(lambda: clear(total))
    total[...] += walk.down_product(x[...], mlp, combine, step)
    pl.when(step == pl.num_programs(1) - 1)(add)
