"""Any sharding of an op's operands and results gives the answer of one device."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from operations import OPERATIONS

MESH_SHAPES = [(2,), (4,), (2, 2), (2, 2), (4, 2), (2, 2, 2), (2, 3), (1, 4)]


def random_meshes(random):
    """Mostly one mesh. Sometimes another has the same devices in a different shape."""
    shape = MESH_SHAPES[random.integers(len(MESH_SHAPES))]
    count = int(np.prod(shape))
    devices = np.array(jax.devices())[random.permutation(count)]
    shapes = [shape] + [shape[::-1], (count,)] * (random.random() < 0.2)
    return [Mesh(devices.reshape(each), tuple("xyz"[: len(each)])) for each in shapes]


def random_sharding(random, meshes, shape, evenly=True):
    mesh = meshes[random.integers(len(meshes))]
    axes, left = [[] for _ in shape], list(shape)
    for name in random.permutation(mesh.axis_names).tolist():
        d = random.integers(len(shape) + 1)
        if d < len(shape) and not (evenly and left[d] % mesh.shape[name]):
            axes[d].append(name)
            left[d] //= mesh.shape[name]
    return NamedSharding(mesh, PartitionSpec(*map(tuple, axes)))


def check(name, seed):
    random = np.random.default_rng([seed, *name.encode()])
    meshes, axis = random_meshes(random), int(random.integers(3))
    if name == "callback":  # JAX lowers it for one mesh only
        del meshes[1:]
    shape = tuple(random.choice([4, 6, 8, 12], 3).tolist())
    arrays = [random.integers(-12, 13, shape).astype(np.float32) / 4 for _ in range(2)]

    def function(x, y):
        return OPERATIONS[name](x, y, axis)

    def constrained(x, choices):
        if len(meshes) == 1 and random.random() < 0.4:
            return x
        return jax.lax.with_sharding_constraint(x, random_sharding(random, choices, x.shape, evenly=False))

    def sharded(x, y):
        # JAX reads the outputs' shardings as those of its first argument's mesh.
        return jax.tree.map(lambda z: constrained(z, meshes[:1]), function(x, constrained(y, meshes)))

    expected = jax.jit(function)(*arrays)
    shardings = [random_sharding(random, choices, shape) for choices in (meshes[:1], meshes)]
    actual = jax.jit(sharded, keep_unused=True)(*jax.device_put(arrays, shardings))
    for got, wanted in zip(jax.tree.leaves(actual), map(np.asarray, jax.tree.leaves(expected)), strict=True):
        tolerance = 1e-5 * np.abs(wanted).max() if wanted.dtype.kind in "fc" else 0
        for shard in got.addressable_shards:
            np.testing.assert_allclose(shard.data, wanted[shard.index], rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_op_gives_the_answer_of_one_device(name):
    for seed in range(2):
        check(name, seed)
