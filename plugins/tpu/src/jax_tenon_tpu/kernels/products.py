"""The steps of a fused MLP on one tile of tokens, and the blocks that they need.

Edge tiles are padded with garbage. It is never masked, because it is never summed over: a contraction
slices both operands to their true depth, and garbage rows and columns only reach results that are dropped.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from jax_tenon_tpu.kernels.mlp import Combine, Mlp, Weight
from jax_tenon_tpu.kernels.tiles import Phase, Plan

Ref: TypeAlias = Any


class Scratch(NamedTuple):
    """What stays in VMEM between steps. A phase has partial sums only if its depth is tiled."""

    intermediate: Ref
    up_sums: tuple[Ref, ...]
    down_sums: tuple[Ref, ...]


def scratch_shapes(plan: Plan, mlp: Mlp, dtype: DTypeLike) -> Scratch:
    def sums(phase: Phase, count: int) -> tuple[Ref, ...]:
        shape = pltpu.VMEM((plan.token_tile, phase.width_tile), jnp.float32)
        return (shape,) * count if phase.depth_steps > 1 else ()

    intermediate = pltpu.VMEM((plan.token_tile, plan.up.width_steps * plan.up.width_tile), dtype)
    return Scratch(intermediate, sums(plan.up, 1 if mlp.gate is None else 2), sums(plan.down, 1))


def tile_at(phase: Phase, step: Any) -> tuple[jax.Array, jax.Array]:
    """The row and column of the weights' tile. It stands still outside the phase, so nothing is fetched."""
    index = jnp.clip(step - phase.start, 0, phase.steps - 1).astype(jnp.int32)
    depth_steps = jnp.int32(phase.depth_steps)
    return lax.rem(index, depth_steps), lax.div(index, depth_steps)


def with_row_vectors(mlp: Mlp) -> Mlp:
    """Gives scales and biases the shape [1, out], since a block has two dimensions."""

    def reshape(weight: Weight) -> Weight:
        scale, bias = jax.tree.map(lambda vector: jnp.expand_dims(vector, -2), (weight.scale, weight.bias))
        return Weight(weight.values, scale, bias)

    return Mlp(reshape(mlp.up), reshape(mlp.down), mlp.gate and reshape(mlp.gate))


def _map_weights(function: Callable[[Phase, Weight], Weight], plan: Plan, mlp: Mlp) -> Mlp:
    gate = None if mlp.gate is None else function(plan.up, mlp.gate)
    return Mlp(function(plan.up, mlp.up), function(plan.down, mlp.down), gate)


def as_stored(plan: Plan, mlp: Mlp) -> Mlp:
    """The kernel's operands, with the weights in the order that HBM has them."""

    def arrange(phase: Phase, weight: Weight) -> Weight:
        return weight._replace(values=weight.values.T) if phase.is_transposed else weight

    return _map_weights(arrange, plan, with_row_vectors(mlp))


def weight_specs(plan: Plan, mlp: Mlp) -> Mlp:
    """The blocks of `as_stored`, on a grid (tokens, step). Pallas fetches each during the step before."""

    def specs(phase: Phase, weight: Weight) -> Weight:
        order = -1 if phase.is_transposed else 1
        tile = phase.depth_tile, phase.width_tile
        values: Any = pl.BlockSpec(tile[::order], lambda _, step: tile_at(phase, step)[::order])
        vector = pl.BlockSpec((1, phase.width_tile), lambda _, step: (jnp.int32(0), tile_at(phase, step)[1]))
        return Weight(values, *jax.tree.map(lambda _: vector, (weight.scale, weight.bias)))

    return _map_weights(specs, plan, mlp)


def mlp_step(
    plan: Plan,
    step: jax.Array,
    x: Ref,
    mlp: Mlp,
    combine: Combine,
    scratch: Scratch,
    store: Callable[[jax.Array], None],
) -> None:
    """Runs one step on blocks in VMEM. `store` gets each finished float32 tile of the result."""

    def keep(*products: jax.Array) -> None:
        _, column = tile_at(plan.up, step)
        columns = _window(column, plan.up.width_tile, plan.up.width_steps)
        scratch.intermediate[:, columns] = combine(*products).astype(scratch.intermediate.dtype)

    @pl.when(step < plan.up.stop)
    def _() -> None:
        weights = [mlp.up] if mlp.gate is None else [mlp.up, mlp.gate]
        _phase_step(plan.up, step, x, weights, scratch.up_sums, keep)

    @pl.when(step >= plan.down.start)
    def _() -> None:
        _phase_step(plan.down, step, scratch.intermediate, [mlp.down], scratch.down_sums, store)


def _window(index: jax.Array, size: int, count: int) -> Any:
    return slice(0, size) if count == 1 else pl.ds(pl.multiple_of(index * size, size), size)


def _phase_step(
    phase: Phase,
    step: jax.Array,
    lhs: Ref,
    weights: Sequence[Weight],
    sums: Sequence[Ref],
    finish: Callable[..., None],
) -> None:
    def multiply(columns: Any, depth: int) -> list[jax.Array]:
        if phase.is_transposed:
            return [dot(lhs[:, columns], weight.values[:, :depth], rhs_axis=1) for weight in weights]
        return [dot(lhs[:, columns], weight.values[:depth, :]) for weight in weights]

    def last_step() -> None:
        done = (phase.depth_steps - 1) * phase.depth_tile
        products = multiply(slice(done, phase.depth), phase.depth - done)
        if sums:
            products = [total[...] + product for total, product in zip(sums, products, strict=True)]
        finish(*map(scale_and_shift, products, weights))

    if phase.depth_steps == 1:
        last_step()
        return
    row, _ = tile_at(phase, step)

    @pl.when(row == 0)
    def _clear() -> None:
        for total in sums:
            total[...] = jnp.zeros(total.shape, total.dtype)

    @pl.when(row < phase.depth_steps - 1)
    def _accumulate() -> None:
        columns = _window(row, phase.depth_tile, phase.depth_steps - 1)
        for total, product in zip(sums, multiply(columns, phase.depth_tile), strict=True):
            total[...] += product

    pl.when(row == phase.depth_steps - 1)(last_step)


def dot(lhs: jax.Array, rhs: jax.Array, rhs_axis: int = 0) -> jax.Array:
    # Mosaic has two precisions, and only for float32. The higher takes six passes, so a caller may waive it.
    is_exact = lhs.dtype == jnp.float32 and jax.config.jax_default_matmul_precision != "bfloat16"
    precision = lax.Precision.HIGHEST if is_exact else lax.Precision.DEFAULT
    axes = ((1,), (rhs_axis,)), ((), ())
    return lax.dot_general(
        lhs, rhs.astype(lhs.dtype), axes, precision=precision, preferred_element_type=jnp.float32
    )


def scale_and_shift(product: jax.Array, weight: Weight) -> jax.Array:
    if weight.scale is not None:
        product *= weight.scale[...].astype(jnp.float32)
    if weight.bias is not None:
        product += weight.bias[...].astype(jnp.float32)
    return product
