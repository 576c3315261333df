"""Checks for four GPUs, which the plugins' tests run in a process of their own: on_gpus.py CHECK...

With JOB="COORDINATOR INDEX" it is one of two processes, which have two GPUs each.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import transformer
from jax import lax

ALL = ("data", "model")


def sharded(function, devices=None):
    """A function of four rows, of which each device sees one. A process gets back those that it has."""
    mesh = transformer.mesh_of(devices or jax.devices(), 2, 2)
    rows = jax.NamedSharding(mesh, jax.P(ALL))

    def on_row(*blocks):
        return jax.tree.map(lambda y: y[None], function(*(block[0] for block in blocks)))

    mapped = jax.jit(
        jax.shard_map(on_row, mesh=mesh, in_specs=rows.spec, out_specs=rows.spec, check_vma=False)
    )
    return lambda *xs: mapped(*(jax.make_array_from_callback(x.shape, rows, x.__getitem__) for x in xs))


def assert_rows(found, expected, name=""):
    assert found.shape == expected.shape, name
    for shard in found.addressable_shards:
        np.testing.assert_array_equal(shard.data, expected[shard.index], name)


def numbers(dtype, *shape):
    return np.random.default_rng(0).integers(-9, 10, (4, *shape)).astype(dtype)


def by_group(x, groups, function):
    """`function` takes a group's rows and a member's position."""
    rows = {rank: function(x[group], i) for group in groups for i, rank in enumerate(group)}
    return np.stack([rows[rank] for rank in range(4)])


def every_kind():
    # Long enough that zeros are made in several steps.
    x = numbers(np.float32, 4, 701)
    axes = {ALL: [[0, 1, 2, 3]], "data": [[0, 2], [1, 3]], "model": [[0, 1], [2, 3]]}

    def part(rows, i):
        return np.split(rows, len(rows), 1)[i]

    kinds = {
        "sum": (lax.psum, lambda rows, i: rows.sum(0)),
        "maximum": (lax.pmax, lambda rows, i: rows.max(0)),
        "gather": (lax.all_gather, lambda rows, i: rows),
        "scatter": (
            lambda y, axis: lax.psum_scatter(y, axis, tiled=True),
            lambda rows, i: part(rows, i).sum(0),
        ),
        "swap": (
            lambda y, axis: lax.all_to_all(y, axis, 0, 0, tiled=True),
            lambda rows, i: np.concatenate(part(rows, i)),
        ),
        "shift": (
            lambda y, axis: lax.ppermute(y, axis, [(i, i + 1) for i in range(lax.axis_size(axis) - 1)]),
            lambda rows, i: rows[i - 1] * (i > 0),
        ),
    }
    cases = {f"{name} over {axis}": (axis, *kind) for name, kind in kinds.items() for axis in axes}
    found = sharded(lambda y: {name: ours(y, axis) for name, (axis, ours, _) in cases.items()})(x)
    for name, (axis, _, reference) in cases.items():
        assert_rows(found[name], by_group(x, axes[axis], reference), name)


def every_type():
    with jax.enable_x64():
        xs = [
            numbers(dtype, 5) for dtype in (np.int32, np.uint32, np.int64, np.float64, np.int8, jnp.bfloat16)
        ]
        xs[2] <<= 40
        for x, found in zip(xs, sharded(lambda *ys: lax.psum(ys, ALL))(*xs), strict=True):
            assert_rows(found, np.stack([x.sum(0, dtype=x.dtype)] * 4), x.dtype.name)


def ragged():
    x = numbers(np.float32, 8)

    def exchange(y):
        # Each sends one element to every even member, and two to every odd one.
        members = jnp.arange(4)
        places = jnp.full(4, 2 * lax.axis_index(ALL))
        received = jnp.full(4, 1 + lax.axis_index(ALL) % 2)
        y = lax.psum(y, "model")
        return lax.ragged_all_to_all(
            y, jnp.full(8, 99.0), 2 * members, 1 + members % 2, places, received, axis_name=ALL
        )

    expected = x.reshape(2, 2, 4, 2).sum(1).repeat(2, 0).transpose(1, 0, 2).copy()
    expected[::2, :, 1] = 99
    assert_rows(sharded(exchange)(x), expected.reshape(4, 8))


def bystanders():
    """After all have sent, two members take part in a permute that gives them nothing to do."""
    x = numbers(np.int32, 4)
    run = sharded(lambda y: lax.ppermute(lax.all_to_all(y, ALL, 0, 0, tiled=True), ALL, [(0, 1)]))
    assert_rows(run(x), np.outer([0, 1, 0, 0], x[:, 0]))


def doubling(devices=None):
    """Each pair sums a one, as many times over as its rows say."""
    run = sharded(lambda trips: lax.fori_loop(0, trips, lambda _, y: lax.psum(y, "model"), 1), devices)
    return lambda *trips: run(np.array(trips, np.int32))


def loops():
    assert_rows(doubling()(3, 3, 6, 6), np.array([8, 8, 64, 64]))
    ring = [(i, (i + 1) % 4) for i in range(4)]
    x = numbers(np.int32, 3)
    turned = sharded(lambda y: lax.fori_loop(0, 7, lambda _, z: lax.ppermute(z, ALL, ring) + 1, y))(x)
    assert_rows(turned, np.roll(x, 7, 0) + 7)


def threads():
    """Their groups overlap, and name the devices in different orders."""
    runs = [
        doubling([jax.devices()[i] for i in order]) for order in ((0, 1, 2, 3), (2, 1, 3, 0), (1, 0, 3, 2))
    ]

    def repeat(n):
        for _ in range(5):
            assert_rows(runs[n % 3](n, n, 9 - n, 9 - n), 2 ** np.array([n, n, 9 - n, 9 - n]))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(repeat, range(6)))


def across():
    """Sums whose groups hold a device of each process."""
    run = doubling([jax.devices()[i] for i in (0, 2, 1, 3)])
    # A short TENON_PEER_TIMEOUT must not count compiling. With no trips, nothing is exchanged.
    run(0, 0, 0, 0).block_until_ready()
    jax._src.distributed.global_state.client.wait_at_barrier("compiled", 500_000)
    report(lambda: run(2, 2, 2, 2))


def report(run):
    try:
        print([shard.data.tolist() for shard in run().addressable_shards])
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # the second from jaxlib's fast path
        print(str(error).splitlines()[0])


def parting():
    run = doubling()
    report(lambda: run(3, 4, 2, 2))

    def either(y):
        return lax.cond(y[0] > 0, lambda: lax.psum(y, "model"), lambda: lax.all_gather(y, "model")[0])

    report(lambda: sharded(either)(np.array([[1], [0], [1], [1]], np.int32)))
    assert_rows(run(1, 1, 2, 2), np.array([2, 2, 4, 4]))


def twice():
    """Prints the results, or the error, of three sums in a row and then of one."""
    run = doubling()
    report(lambda: run(3, 3, 3, 3))
    report(lambda: run(1, 1, 1, 1))


def training():
    sizes = transformer.Sizes(batch=2, length=4, width=8, heads=2, hidden=8, words=8, layers=1)
    found, expected = (
        jax.device_get(transformer.training_step(mesh)(*transformer.inputs(mesh, sizes)))
        for mesh in (transformer.mesh_of(jax.devices(), 2, 2), transformer.mesh_of(jax.devices("cpu"), 1, 1))
    )
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5), found, expected)


if __name__ == "__main__":
    if "JOB" in os.environ:
        address, index = os.environ["JOB"].split()
        jax.distributed.initialize(
            address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    for check in sys.argv[1:]:
        globals()[check]()
