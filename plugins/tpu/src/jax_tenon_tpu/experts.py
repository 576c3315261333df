"""A mixture-of-experts layer whose experts are spread over devices, with no all-to-all."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jax_tenon_tpu.chips import Chip, chip_of, standin_chip
from jax_tenon_tpu.kernels.grouped_routed import routed_mlp, routed_tiles
from jax_tenon_tpu.kernels.grouped_visits import GroupedTiles
from jax_tenon_tpu.kernels.mlp import Combine, Mlp, Weight
from jax_tenon_tpu.tuning import IsolatedKernel, choose_tiles, synthetic_input

Weights: TypeAlias = jax.Array | tuple[jax.Array, jax.Array]

# By name, since the kernel sees a tile at a time and cannot take just any function.
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "relu": jax.nn.relu,
}


def expert_parallel_mlp(
    x: jax.Array,
    choices: jax.Array,
    routing_weights: jax.Array,
    *,
    up: Weights,
    down: Weights,
    gate: Weights | None = None,
    mesh: Mesh | AbstractMesh,
    axis_name: str | tuple[str, ...],
    activation: str = "silu",
) -> jax.Array:
    """Sums `routing_weights[t, k] * expert(x[t])` over the experts `choices[t, k]` of each token.

    An expert computes `(activation(x @ gate) * (x @ up)) @ down`, or `activation(x @ up) @ down` with no
    gate. Every device has all the tokens, runs its own experts and sums their results. One all-reduce ends
    the layer. No token is dropped, however uneven the routing. The layer is differentiable on any backend.

    Args:
        x: The tokens, `[tokens, hidden]`. The result, `[tokens, out]`, has their type.
        choices: Integers, `[tokens, k]`. One that names no expert, such as -1, adds nothing.
        routing_weights: `[tokens, k]`.
        up: `[experts, hidden, width]`, converted to the type of `x`. Each weight may also be a pair of
            values, such as float8_e4m3fn, and the scales of their last axis, here `[experts, width]`.
        down: `[experts, width, out]`.
        gate: Like `up`.
        mesh: The devices.
        axis_name: The axis or axes of `mesh` that divide the experts.
        activation: "silu", "relu", or "gelu" in its tanh form.
    """
    if activation not in _ACTIVATIONS:
        raise ValueError(f"`activation` must be one of {', '.join(_ACTIVATIONS)}, not {activation!r}.")
    mlp = Mlp(_weight("up", up), _weight("down", down), None if gate is None else _weight("gate", gate))
    axes = (axis_name,) if isinstance(axis_name, str) else tuple(axis_name)
    _check_routing(x, choices, routing_weights)
    _check_weights(x, mlp)
    _check_mesh(mesh, axes, len(mlp.up.values))
    device = mesh.abstract_mesh.abstract_device
    chip = standin_chip() or (None if device is None else chip_of(device.device_kind))
    result: jax.Array = _layer(
        x, choices, routing_weights, mlp, mesh, axes, activation, chip, standin_chip() is not None
    )
    return result


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7, 8))
def _layer(
    x: jax.Array,
    choices: jax.Array,
    routing_weights: jax.Array,
    mlp: Mlp,
    mesh: Mesh | AbstractMesh,
    axes: tuple[str, ...],
    activation: str,
    chip: Chip | None,
    interpret: bool,
) -> jax.Array:
    combine, experts = functools.partial(_combine, activation), len(mlp.up.values)

    def on_device(x: jax.Array, choices: jax.Array, routing_weights: jax.Array, mlp: Mlp) -> Any:
        choices = choices - lax.axis_index(axes) * len(mlp.up.values)
        if chip is not None and choices.size and routed_tiles(x, mlp, chip=chip):
            shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (x, mlp, routing_weights))
            tiles = _LayerAlone(chip, interpret, shapes, activation, experts).tuned()
            total = _fused_sum(combine, chip, interpret, tiles, x, mlp, choices, routing_weights)
        else:
            total = _ragged_sum(combine, x, mlp, choices, routing_weights)
        return lax.psum(total, axes)

    # Narrowing a huge choice must not turn it into an expert.
    largest = min(len(mlp.up.values), jnp.iinfo(choices.dtype).max)
    choices = jnp.where(choices < 0, -1, jnp.minimum(choices, largest).astype(jnp.int32))
    whole, divided = PartitionSpec(), PartitionSpec(axes)
    operands = (*_placed((x, choices, routing_weights), mesh, ()), _placed(mlp, mesh, axes))
    result: jax.Array = jax.shard_map(
        on_device, mesh=mesh, in_specs=(whole, whole, whole, divided), out_specs=whole, check_vma=False
    )(*operands)
    return result


def _combine(activation: str, up: jax.Array, gate: jax.Array | None = None) -> jax.Array:
    return _ACTIVATIONS[activation](up) if gate is None else _ACTIVATIONS[activation](gate) * up


@dataclass
class _LayerAlone(IsolatedKernel):
    """One device's kernel, as the tuner sees it."""

    shapes: tuple[Any, Mlp, Any]  # of the tokens, the device's experts and the routing weights
    activation: str
    experts: int  # on all devices

    def __str__(self) -> str:
        x, (experts, _, width) = self.shapes[0], self.shapes[1].up.values.shape
        return f"layer of {experts} in {self.experts} experts, {x.dtype}{list(x.shape)} by {width}"

    def choice(self) -> GroupedTiles:
        return choose_tiles(routed_tiles(*self.shapes[:2], chip=self.chip))

    def compute(self, choice: GroupedTiles, *operands: Any) -> jax.Array:
        combine = functools.partial(_combine, self.activation)
        return _fused_sum(combine, self.chip, self.interpret, choice, *operands)

    def operands(self) -> Sequence[Any]:
        leaves, tree = jax.tree.flatten(self.shapes)
        arrays = (synthetic_input(x, i, x.shape[1] if x.ndim == 3 else 1) for i, x in enumerate(leaves))
        x, mlp, routing_weights = jax.tree.unflatten(tree, arrays)
        choices = np.random.default_rng(0).integers(0, self.experts, routing_weights.shape, np.int32)
        choices[0, 0], routing_weights[0, 0] = 0, 1  # this device has some work, however few the tokens
        return x, mlp, choices, routing_weights


def _placed(arrays: Any, mesh: Mesh | AbstractMesh, axes: tuple[str, ...]) -> Any:
    """Divides the leading axis over `axes`. `shard_map` does that itself only for automatic mesh axes."""
    types = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    if AxisType.Explicit not in types.values():
        return arrays
    explicit = tuple(axis for axis in axes if types[axis] == AxisType.Explicit)
    return jax.sharding.reshard(arrays, NamedSharding(mesh, PartitionSpec(explicit or None)))


def _ragged_sum(
    combine: Combine, x: jax.Array, mlp: Mlp, choices: jax.Array, routing_weights: jax.Array
) -> jax.Array:
    """The sum over this device's experts, in plain JAX."""
    experts, _, out = mlp.down.values.shape
    total = jnp.zeros((len(x), out), jnp.float32 if x.dtype.itemsize < 8 else x.dtype)
    if not choices.size:
        return total.astype(x.dtype)
    local = jnp.where((choices >= 0) & (choices < experts), choices, experts).ravel()
    order = jnp.argsort(local)
    expert, token = local[order], order // choices.shape[1]
    sizes = (local == jnp.arange(experts)[:, None]).sum(1, dtype=jnp.int32)

    def ours(rows: jax.Array) -> jax.Array:
        # On a TPU `ragged_dot` and its gradient may leave anything in the rows of no group.
        return jnp.where((expert < experts)[:, None], rows, 0)

    def project(rows: jax.Array, weight: Weight) -> jax.Array:
        values = weight.values.astype(x.dtype)
        product = ours(lax.ragged_dot(ours(rows), values, sizes, preferred_element_type=total.dtype))
        if weight.scale is None:
            return product
        return product * ours(weight.scale.astype(total.dtype)[jnp.minimum(expert, experts - 1)])

    rows = x[token]
    middle = combine(*(project(rows, weight) for weight in (mlp.up, mlp.gate) if weight is not None))
    shares = ours(routing_weights.astype(total.dtype).ravel()[order, None])
    return total.at[token].add(shares * project(middle.astype(x.dtype), mlp.down)).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2, 3))
def _fused_sum(
    combine: Combine,
    chip: Chip,
    interpret: bool,
    tiles: GroupedTiles,
    x: jax.Array,
    mlp: Mlp,
    choices: jax.Array,
    routing_weights: jax.Array,
) -> jax.Array:
    return routed_mlp(x, mlp, combine, choices, routing_weights, chip=chip, tiles=tiles, interpret=interpret)


@_fused_sum.defjvp
def _fused_sum_jvp(
    combine: Combine, _chip: Chip, _interpret: bool, _tiles: GroupedTiles, primals: Any, tangents: Any
) -> Any:
    # A gradient needs the intermediates, which the kernel never stores.
    return jax.jvp(functools.partial(_ragged_sum, combine), primals, tangents)


def _weight(name: str, given: Weights) -> Weight:
    parts = given if isinstance(given, tuple) else (given,)
    if len(parts) not in (1, 2) or not all(hasattr(part, "shape") for part in parts):
        raise TypeError(f"`{name}` must be an array, or a pair of values and scales.")
    return Weight(*parts)


def _check_routing(x: jax.Array, choices: jax.Array, routing_weights: jax.Array) -> None:
    if x.ndim != 2:
        raise ValueError(f"`x` must be [tokens, hidden], not {x.shape}.")
    if choices.ndim != 2 or len(choices) != len(x):
        raise ValueError(f"`choices` must be [{len(x)}, k] for {len(x)} tokens, not {choices.shape}.")
    if routing_weights.shape != choices.shape:
        raise ValueError(
            f"`routing_weights` must be {choices.shape} like `choices`, not {routing_weights.shape}."
        )
    if not jnp.issubdtype(choices.dtype, jnp.integer):
        raise TypeError(f"`choices` must be integers, not {choices.dtype}.")
    for name, array in ("x", x), ("routing_weights", routing_weights):
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"`{name}` must be floating point, not {array.dtype}.")


def _check_weights(x: jax.Array, mlp: Mlp) -> None:
    up, down = mlp.up.values.shape, mlp.down.values.shape
    if len(up) != 3 or up[1] != x.shape[1] or not up[0]:
        raise ValueError(f"`up` must be [experts, {x.shape[1]}, width] with at least one expert, not {up}.")
    if len(down) != 3 or down[:2] != up[::2]:
        raise ValueError(f"`down` must be [{up[0]}, {up[2]}, out] to follow `up`, not {down}.")
    if mlp.gate is not None and mlp.gate.values.shape != up:
        raise ValueError(f"`gate` must have the shape of `up`, {up}, not {mlp.gate.values.shape}.")
    for name, weight in mlp._asdict().items():
        if weight is not None and weight.scale is not None and weight.scale.shape != weight.values.shape[::2]:
            raise ValueError(
                f"The scales of `{name}` must be {weight.values.shape[::2]}, not {weight.scale.shape}."
            )


def _check_mesh(mesh: Mesh | AbstractMesh, axes: tuple[str, ...], experts: int) -> None:
    if not axes or len(set(axes)) != len(axes) or not set(axes) <= set(mesh.axis_names):
        raise ValueError(f"`axis_name` must name axes of the mesh, {mesh.axis_names}, once each, not {axes}.")
    devices = math.prod(mesh.shape[axis] for axis in axes)
    if experts % devices:
        raise ValueError(f"{experts} experts cannot be divided evenly over {devices} devices.")
