"""Large arrays that are read or written across their rows, at sizes that no tile divides."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax


def whole(*shape, dtype=np.float32):
    """Small whole numbers, so that every order of summing gives the same result."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("seed", range(12))
def test_transposes(seed):
    rng = np.random.default_rng(seed)
    shape = [*rng.integers(5, 90, rng.integers(1, 4))]
    shape.insert(rng.integers(len(shape) + 1), 600_000 // np.prod(shape) + 1)
    order = np.roll(range(len(shape)), rng.integers(1, len(shape)))
    x = whole(*shape, dtype=[np.float32, np.int8, np.float16][seed % 3])
    y = whole(*x.transpose(order).shape, dtype=x.dtype)
    np.testing.assert_array_equal(jnp.transpose(x, order), x.transpose(order))
    in_place = jax.jit(lambda x, y: y + x.transpose(order), donate_argnums=1)
    np.testing.assert_array_equal(in_place(x, jnp.array(y)), y + x.transpose(order))


def test_a_donated_matrix_plus_its_transpose():
    x = whole(701, 701)
    np.testing.assert_array_equal(jax.jit(lambda x: x + x.T, donate_argnums=0)(jnp.array(x)), x + x.T)


@pytest.mark.parametrize(
    "form", ["ikc,jkc->ijc", "kic,kjc->cij", "cik,ckj->ijc", "bikc,ckj->bijc", "kic,kj->jci"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.complex64, jnp.bfloat16])
def test_products_whose_axes_are_shuffled(form, dtype):
    sizes = {"b": 2, "c": 37, "i": 53, "j": 67, "k": 59}
    left, right = (whole(*map(sizes.get, term)) for term in form.partition("->")[0].split(","))
    if dtype is np.complex64:
        left, right = left + 1j * left[::-1], right - 1j * right[::-1]
    total = jnp.promote_types(dtype, np.float32)
    actual = jnp.einsum(form, left.astype(dtype), right.astype(dtype), preferred_element_type=total)
    np.testing.assert_array_equal(actual, np.einsum(form, left, right, optimize=True))


def test_a_matrix_times_a_column_that_the_loop_overwrites():
    matrix, columns = np.roll(np.eye(301, dtype=np.float32), 5, 0), whole(301, 7)

    def step(k, columns):
        return columns.at[:, k].set(matrix @ columns[:, k] + matrix @ columns[:, 0])

    actual = jax.jit(lambda columns: lax.fori_loop(0, 7, step, columns))(columns.copy())
    for k in range(7):
        columns[:, k] = matrix @ columns[:, k] + matrix @ columns[:, 0]
    np.testing.assert_array_equal(actual, columns)
