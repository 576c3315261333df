"""Convolutions, custom partitioners and callbacks that work on shards, and gather nothing large."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_tenon.executable.format import decode
from jax_tenon.executable.program import CustomCall, walk
from jax_tenon.runtime.inspection import record_runs


def placed(x, *spec):
    return jax.device_put(
        x, NamedSharding(Mesh(np.array(jax.devices()[:8]).reshape(4, 2), ("x", "y")), P(*spec))
    )


def run_and_measure(function, *arguments):
    """The results, and the most bytes that an all-gather gives."""
    with record_runs() as runs:
        results = jax.block_until_ready(jax.jit(function)(*arguments))
    program = decode(runs[-1].encoded_program)
    calls = (
        x
        for x in walk(program.steps)
        if isinstance(x, CustomCall) and x.attributes.get("kind") == b"all_gather"
    )
    return results, max((program.slots[x.results[0][1]].size for x in calls), default=0)


@pytest.mark.parametrize("seed", range(12))
def test_a_convolution_and_its_gradients_exchange_only_halos(seed):
    generator = np.random.default_rng(seed)
    taps, strides, dilations = (generator.integers(1, n, 2).tolist() for n in (5, 3, 3))
    spec = [(None, "x"), ("y", "x"), (None, "x", "y"), (None, None, ("x", "y"))][seed % 4]
    x, w = (generator.integers(-3, 4, shape).astype(np.float32) for shape in ((2, 96, 128, 3), (*taps, 3, 2)))

    def step(x, w):
        def convolve(x, w):
            return lax.conv_general_dilated(x, w, strides, "SAME", None, dilations, ("NHWC", "HWIO", "NHWC"))

        y, pull_back = jax.vjp(convolve, x, w)
        return y, *pull_back(jnp.sign(y))

    results, gathered = run_and_measure(step, placed(x, *spec), w)
    for found, expected in zip(results, jax.jit(step)(x, w), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert gathered <= x.nbytes / 2


@pytest.mark.parametrize(("padding", "taps"), [("VALID", 3), ("SAME", 15), (((5, -3),), 3)])
def test_other_convolutions_stay_right(padding, taps):
    x, w = np.arange(32, dtype=np.float32).reshape(1, 2, 16) % 5, np.ones((2, 2, taps), np.float32)
    function = jax.jit(
        lambda x, w: (
            lax.conv(x, w, (1,), padding)
            if isinstance(padding, str)
            else lax.conv_general_dilated(x, w, (1,), padding)
        )
    )
    np.testing.assert_array_equal(function(placed(x, None, None, "x"), w), function(x, w))


def test_a_custom_partitioner_gets_the_shardings_of_its_rule_and_supplies_the_code():
    seen = []

    def partition(mesh, operands, result):
        seen.append((operands[0].sharding.spec, result.sharding.spec))
        # Unlike the whole function, so that the result shows which one ran.
        return mesh, lambda x: lax.psum(x.sum(1), "y") + 1, result.sharding, (operands[0].sharding,)

    row_sums = custom_partitioning(lambda x: x.sum(1))
    row_sums.def_partition(partition, sharding_rule="i j -> i")
    x = np.arange(64, dtype=np.float32).reshape(8, 8)
    y, gathered = run_and_measure(lambda x: row_sums(2 * x), placed(x, "x", "y"))
    np.testing.assert_array_equal(y, 2 * x.sum(1) + 1)
    assert (seen, gathered, y.sharding.spec) == ([(P("x", "y"), P("x"))], 0, P("x"))


def test_a_partitioned_callback_sees_each_shard_also_under_vmap():
    seen = []
    function = jax.jit(
        jax.vmap(
            lambda row: jax.debug.callback(lambda x: seen.append(tuple(x.tolist())), row, partitioned=True)
        )
    )
    function(placed(np.arange(16).reshape(2, 8), None, "x"))
    jax.effects_barrier()
    assert set(seen) == {(n, n + 1) for n in range(0, 16, 2)}


@pytest.mark.parametrize(
    ("function", "names"),
    [(jnp.sin, []), (jnp.sum, ["all-reduce"]), (jnp.max, ["all-reduce"]), (jnp.sort, ["all-gather"])],
)
def test_the_text_names_the_collectives(function, names):
    text = jax.jit(function).lower(placed(np.ones(64, np.float32), "x")).compile().as_text()
    assert re.findall(r"all-[a-z-]+", text) == names


def test_a_call_that_names_its_batch_dimensions_is_split_along_them():
    x = np.random.default_rng(0).normal(size=(8, 4, 4)).astype(np.float32)
    expected = np.linalg.qr(x, mode="r")
    jnp.linalg.eigvals(x)  # has jaxlib load LAPACK

    def factor(x):
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct(x.shape[:2], x.dtype))
        with set_xla_metadata(num_batch_dims="1"):
            packed, _ = jax.ffi.ffi_call("lapack_sgeqrf_ffi", shapes)(x)
        return packed

    packed, gathered = run_and_measure(factor, placed(x.swapaxes(1, 2), "x"))
    np.testing.assert_allclose(np.triu(np.asarray(packed).swapaxes(1, 2)), expected, atol=1e-5)
    assert gathered == 0


@pytest.mark.parametrize("routine", [jnp.linalg.eigh, jnp.linalg.svd])
@pytest.mark.parametrize("batch", [8, 16, 64])
@pytest.mark.parametrize("order", [6, 9])
def test_sharding_a_batch_does_not_change_its_vectors(routine, batch, order):
    x = np.random.default_rng(batch).standard_normal((batch, order, order), np.float32)
    results, gathered = run_and_measure(routine, placed(x, ("x", "y")))
    assert not gathered
    for sharded, whole in zip(results, jax.jit(routine)(x), strict=True):
        np.testing.assert_allclose(sharded, whole, atol=1e-6)


@pytest.mark.parametrize(("rows", "weights"), [((), (None, None, "x")), ((None, "x"), (None, "x", "y"))])
def test_a_ragged_dot_is_split_along_columns_and_contractions(rows, weights):
    generator, sizes = np.random.default_rng(0), np.array([2, 0, 3])
    x, w = (generator.integers(-3, 4, shape).astype(np.float32) for shape in ((6, 8), (3, 8, 16)))
    y, gathered = run_and_measure(lax.ragged_dot, placed(x, *rows), placed(w, *weights), sizes)
    np.testing.assert_array_equal(y, np.concatenate([x[:2] @ w[0], x[2:5] @ w[2], np.zeros((1, 16))]))
    assert gathered == 0
