"""`rng_bit_generator` gives stock JAX's bits and new state."""

import functools

import jax
import numpy as np
import pytest
from jax import lax
from jaxlib import xla_client

# The counter is about to carry into its upper half.
STATE = np.array([0x87654321, 0x12345678, 0xFFFFFFFE, 0xFFFFFFFF], np.uint32)
SHAPES = [(), (0,), (37,), (3, 4, 2), (3, 5, 5)]


@functools.cache
def stock_device():
    return xla_client.make_cpu_client().devices()[0]


def on_both(function, *arguments):
    devices = jax.devices("tenon_cpu")[0], stock_device()
    assert "tenon" not in devices[1].client.platform_version
    return [jax.tree.map(np.asarray, jax.jit(function)(*jax.device_put(arguments, d))) for d in devices]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
@pytest.mark.parametrize("algorithm", list(lax.RandomAlgorithm))
def test_bits_and_state_equal_stocks(algorithm, dtype):
    def generate(state):
        return [lax.rng_bit_generator(state, shape, dtype, algorithm) for shape in SHAPES]

    with jax.enable_x64():
        np.testing.assert_equal(*on_both(generate, STATE))


@pytest.mark.parametrize("implementation", ["rbg", "unsafe_rbg"])
def test_keys_that_use_it(implementation):
    def draw(seed):
        return jax.random.bits(jax.random.split(jax.random.key(seed, impl=implementation))[1], (7, 9))

    np.testing.assert_equal(*on_both(draw, np.int32(5)))
