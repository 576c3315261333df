"""Sorts and top-k."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreter import numbers
from jax import lax


@pytest.mark.parametrize(
    "dtype", [np.bool_, np.int8, np.uint32, np.int32, np.float16, np.float32, np.complex64]
)
@pytest.mark.parametrize("shape, axis", [((1,), 0), ((37, 3), 0), ((2, 300), 1)])
def test_sort_is_stable(dtype, shape, axis):
    x = numbers(*shape, dtype=np.int32).astype(dtype)
    values, order = jax.jit(lambda x: (jnp.sort(x, axis), jnp.argsort(x, axis)))(x)
    np.testing.assert_array_equal(values, np.sort(x, axis))
    np.testing.assert_array_equal(order, np.argsort(x, axis, stable=True))


def test_nan_is_last_and_zeros_tie():
    x = np.array([np.nan, 0.0, -np.inf, -0.0, -np.nan, 0.0, np.inf, -1], np.float32)
    np.testing.assert_array_equal(jnp.argsort(x), [2, 7, 1, 3, 5, 6, 0, 4])


def test_several_keys():
    keys = [numbers(200, seed=seed) // 4 for seed in range(3)]
    np.testing.assert_array_equal(jnp.lexsort(keys), np.lexsort(keys))


@pytest.mark.parametrize("k", [0, 1, 5, 70])
def test_top_k_prefers_the_first(k):
    x = numbers(3, 70)
    values, positions = lax.top_k(x, k)
    expected = np.argsort(-x, stable=True)[:, :k]
    np.testing.assert_array_equal(positions, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 1))


def test_approximate_top_k_is_exact():
    x = np.random.default_rng(0).permutation(600).reshape(200, 3).astype(np.float32)
    values, positions = lax.approx_min_k(x, 4, reduction_dimension=0)
    np.testing.assert_array_equal(values, np.sort(x, 0)[:4])
    np.testing.assert_array_equal(positions, np.argsort(x, 0)[:4])


def test_an_axis_too_long_to_number_is_refused():
    with pytest.raises(jax.errors.JaxRuntimeError, match="sorting 2147483648 elements"):
        jax.jit(lax.sort).lower(jax.ShapeDtypeStruct((2**31,), np.uint8)).compile()
