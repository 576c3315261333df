"""Gathers, scatters and dynamic slices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreter import check, numbers
from jax import lax

INDICES = np.array([4, -1, 0, 9, 4, -8, 2], np.int32)


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_gather_out_of_range(mode):
    check(lambda x, i: (x.at[i].get(mode=mode), x.at[1:, i, ::2].get(mode=mode)), numbers(5, 6, 3), INDICES)


@pytest.mark.parametrize("method", ["add", "mul", "min", "max"])
@pytest.mark.parametrize("mode", ["clip", "drop"])
def test_scatter_with_repeats(method, mode):
    check(lambda x, i, u: getattr(x.at[:, i], method)(u, mode=mode), numbers(3, 5), INDICES, numbers(3, 7))


def test_batching_dimensions():
    def both(x, i):
        return x[i], x.at[i].add(1), lax.dynamic_slice(x, [i[0]], [2])

    check(jax.vmap(jax.vmap(both), (1, 0)), numbers(2, 3, 6), numbers(3, 2, 4, dtype=np.int32))


@pytest.mark.parametrize("start", [np.int32(-(2**31)), np.int32(3), np.uint32(2**32 - 1), np.int8(127)])
def test_slices_are_clamped(start):
    def both(x, i):
        options = {"allow_negative_indices": False}
        block = lax.dynamic_slice(x, [i], [3], **options)
        return block, lax.dynamic_update_slice(x, -block, [i], **options)

    x, first = np.arange(200), min(max(int(start), 0), 197)
    block, updated = jax.jit(both)(x, start)
    np.testing.assert_array_equal(block, x[first : first + 3])
    np.testing.assert_array_equal(updated, np.where(np.isin(x, block), -x, x))


def test_a_window_that_is_partly_outside_is_dropped():
    dimensions = lax.ScatterDimensionNumbers((1,), (), (0,))
    result = lax.scatter_add(jnp.zeros(4), np.array([[3], [1], [-1]]), jnp.ones((3, 2)), dimensions)
    np.testing.assert_array_equal(result, [0, 1, 1, 0])


def test_an_update_that_reads_what_it_overwrites():
    check(lambda x: (3 * x).at[2:].set((3 * x)[:-2]).reshape(-1), numbers(9, 4))


def halve_until_small(x):
    return lax.while_loop(lambda x: abs(x) > 2, lambda x: x / 2, x)


@pytest.mark.parametrize(
    "function",
    [
        halve_until_small,
        lambda x: lax.cond(x > 0, jnp.negative, jnp.square, x),
        lambda x: jnp.full(3, x).sum(),
    ],
    ids=["loop", "branch", "array"],
)
def test_scatter_with_any_body(function):
    check(lambda x, i: x.at[i, 1:].apply(function, mode="drop"), numbers(5, 3), INDICES)
