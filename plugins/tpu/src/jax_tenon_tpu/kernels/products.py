"""The steps of a fused MLP on one tile of tokens, and the blocks that they need.

Edge tiles are padded with garbage. It is never masked, because it is never summed over: a contraction
slices both operands to their true depth, and garbage rows and columns only reach results that are dropped.
"""

import functools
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
# Maps an index map's arguments to the step, followed by the expert if the weights are grouped.
Locate: TypeAlias = Callable[..., tuple[Any, ...]]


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


def weight_specs(plan: Plan, mlp: Mlp, locate: Locate) -> Any:
    """The blocks of `with_row_vectors(mlp)`. Pallas fetches each step's during the step before."""

    def specs(phase: Phase, weight: Weight) -> tuple[Any, ...]:
        def index(*grid: Any, is_vector: bool) -> tuple[Any, ...]:
            step, *expert = locate(*grid)
            row, column = tile_at(phase, step)
            return *expert, jnp.int32(0) if is_vector else row, column

        def spec(rows: int, is_vector: bool) -> Any:
            shape = (None,) * (weight.values.ndim - 2) + (rows, phase.width_tile)
            return pl.BlockSpec(shape, functools.partial(index, is_vector=is_vector))

        vectors = (None if vector is None else spec(1, True) for vector in (weight.scale, weight.bias))
        return Weight(spec(phase.depth_tile, False), *vectors)

    up, down, gate = specs(plan.up, mlp.up), specs(plan.down, mlp.down), mlp.gate and specs(plan.up, mlp.gate)
    return Mlp._make((up, down, gate))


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


def dot(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    # Mosaic has two precisions, and only for float32. The higher takes six passes, so a caller may waive it.
    is_exact = lhs.dtype == jnp.float32 and jax.config.jax_default_matmul_precision != "bfloat16"
    precision = lax.Precision.HIGHEST if is_exact else lax.Precision.DEFAULT
    return lax.dot(lhs, rhs.astype(lhs.dtype), precision=precision, preferred_element_type=jnp.float32)


def scale_and_shift(product: jax.Array, weight: Weight) -> jax.Array:
    if weight.scale is not None:
        product *= weight.scale[...].astype(jnp.float32)
    if weight.bias is not None:
        product += weight.bias[...].astype(jnp.float32)
    return product
