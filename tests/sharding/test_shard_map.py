"""Each collective through `shard_map`, alone and in a loop, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

SHAPE = (2, 4)
AXES = ("x", "y")


def mesh():
    return Mesh(np.array(jax.devices())[[3, 1, 6, 0, 7, 2, 5, 4]].reshape(SHAPE), AXES)


def size(axes):
    return lax.axis_size(axes)


def ragged(x, axes):
    """Member i sends its first j % 2 rows to row i of member j."""
    members, me = jnp.arange(size(axes), dtype=jnp.int32), lax.axis_index(axes)
    return lax.ragged_all_to_all(
        x, -x, members * 0, members % 2, members * 0 + me, members * 0 + me % 2, axis_name=axes
    )


def ragged_by_hand(group):
    result = -group
    result[1::2, : len(group)] = group[:, 0]
    return result


def swapped(group):
    members = len(group)
    return group.reshape(members, members, -1, 3).swapaxes(0, 1).reshape(group.shape)


def scattered(group):
    return np.tile(group.sum(0).reshape(len(group), -1, 3), (1, len(group), 1))


# What a device does with its [8, 3], and what that makes of a group's [member, 8, 3].
COLLECTIVES = {
    "psum": (lax.psum, lambda g: g.sum(0) + 0 * g),
    "pmax": (lax.pmax, lambda g: g.max(0) + 0 * g),
    "axis_index": (lambda x, a: x + lax.axis_index(a), lambda g: g + np.arange(len(g))[:, None, None]),
    "all_gather": (
        lambda x, a: lax.all_gather(x[: 8 // size(a)], a, tiled=True),
        lambda g: g[:, : 8 // len(g)].reshape(8, 3) + 0 * g,
    ),
    "psum_scatter": (lambda x, a: jnp.tile(lax.psum_scatter(x, a, tiled=True), (size(a), 1)), scattered),
    "all_to_all": (lambda x, a: lax.all_to_all(x, a, 0, 0, tiled=True), swapped),
    "ppermute": (
        lambda x, a: lax.ppermute(x, a, [(i, i + 1) for i in range(size(a) - 1)]),
        lambda g: np.concatenate([0 * g[:1], g[:-1]]),
    ),
    "ragged_all_to_all": (ragged, ragged_by_hand),
}


@pytest.mark.parametrize(("axes", "turns"), [("x", 1), ("y", 3), (AXES, 2)])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective(name, axes, turns):
    collective, by_hand = COLLECTIVES[name]

    def local(x, count):
        if turns == 1:
            return collective(x[0, 0], axes)[None, None]
        return lax.fori_loop(0, count, lambda _, v: collective(v, axes) + 1, x[0, 0])[None, None] - 1

    x = np.random.default_rng(0).integers(-9, 9, (*SHAPE, 8, 3)).astype(np.float32)
    mapped = jax.shard_map(local, mesh=mesh(), in_specs=(P(*AXES), P()), out_specs=P(*AXES), check_vma=False)
    groups = {"x": x.swapaxes(0, 1), "y": x, AXES: x.reshape(1, 8, 8, 3)}[axes]
    for _ in range(turns):
        groups = np.stack([by_hand(group) + 1 for group in groups])
    expected = groups.swapaxes(0, 1) if axes == "x" else groups.reshape(x.shape)
    np.testing.assert_array_equal(jax.jit(mapped)(x, turns), expected - 1)


def test_nested_and_partly_manual_maps():
    def outer(x):
        inner = jax.shard_map(
            lambda v: v - lax.pmin(v, "y"), in_specs=P("y"), out_specs=P("y"), axis_names={"y"}
        )
        return lax.psum(jnp.flip(inner(x), 0) + x.max(0), "x")

    x = np.random.default_rng(1).integers(-9, 9, (8, 6)).astype(np.float32)
    mapped = jax.shard_map(outer, mesh=mesh(), in_specs=P(None, "x"), out_specs=P(), axis_names={"x"})
    actual = jax.jit(mapped)(jax.device_put(x, NamedSharding(mesh(), P("y", "x"))))
    each = (x - np.tile(x.reshape(4, 2, 6).min(0), (4, 1)))[::-1] + x.max(0)
    np.testing.assert_array_equal(actual, each[:, :3] + each[:, 3:])


def test_pmap():
    x = np.arange(24, dtype=np.float32).reshape(8, 3)
    np.testing.assert_array_equal(jax.pmap(lambda v: v - lax.psum(v, "i"), "i")(x), x - x.sum(0))


def test_groups_of_different_sizes():
    x = np.arange(24, dtype=np.float32).reshape(8, 3)
    groups = [[0, 5, 2], [1], [3, 4, 6, 7]]
    expected = [next(x[group].sum(0) for group in groups if member in group) for member in range(8)]
    actual = jax.pmap(lambda v: lax.psum(v, "i", axis_index_groups=groups), "i")(x)
    np.testing.assert_array_equal(actual, expected)
