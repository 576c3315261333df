"""Each way of tiling, packing and streaming gives NumPy's answer, at sizes that no block divides."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax


@pytest.fixture
def whole():
    """Makes arrays of small whole numbers, so that every order of summing gives the same result."""
    assert "tenon" in jax.devices()[0].client.platform_version
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: rng.integers(-3, 4, shape).astype(dtype)


SIZES = [
    (7, 9, 301),
    (97, 1103, 45),
    (53, 2311, 131),
    (2, 701, 997),
    (1, 999, 1301),
    (29, 9001, 31),
    (401, 17, 1103),
    (11, 603, 331),
]


@pytest.mark.parametrize("form", ["ik,kj->ij", "ki,kj->ij", "ik,jk->ij", "ki,jk->ji"])
@pytest.mark.parametrize(("i", "k", "j"), SIZES)
def test_products(whole, form, i, k, j):
    sizes = {"i": i, "k": k, "j": j}
    a, b, c = (whole(*map(sizes.get, term)) for term in form.replace("->", ",").split(","))
    expected = np.einsum(form, a, b, optimize=True)
    np.testing.assert_array_equal(jnp.einsum(form, a, b), expected)
    in_place = jax.jit(lambda a, b, c: c + jnp.einsum(form, a, b), donate_argnums=2)
    np.testing.assert_array_equal(in_place(a, b, jnp.array(c)), c + expected)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_products_whose_last_register_overlaps(whole, dtype):
    a = whole(6, 700, dtype=dtype)
    total = np.float32 if dtype is np.float32 else np.int32
    add_product = jax.jit(lambda b, c: c + lax.dot(a, b, preferred_element_type=total), donate_argnums=1)
    for columns in (9, 17, 31, 45, 63):
        b, c = whole(700, columns, dtype=dtype), whole(6, columns, dtype=total)
        np.testing.assert_array_equal(add_product(b, jnp.array(c)), c + a.astype(total) @ b)


@pytest.mark.parametrize("depth", [64, 65, 4098])
@pytest.mark.parametrize(("left", "right"), [("int8", "int8"), ("uint8", "int8"), ("int16", "int16")])
def test_integer_products_at_their_limits(left, right, depth):
    rng = np.random.default_rng(depth)
    a = rng.choice([np.iinfo(left).min, np.iinfo(left).max], (19, depth)).astype(left)
    b = rng.choice([np.iinfo(right).min, np.iinfo(right).max], (depth, 37)).astype(right)
    product = lax.dot(a, b, preferred_element_type=jnp.int32)
    np.testing.assert_array_equal(product, (a.astype(np.int64) @ b.astype(np.int64)).astype(np.int32))


@pytest.mark.parametrize("shape", [(100_003,), (3, 50_021), (50_021, 3), (997, 1009), (37, 41, 211)])
def test_reductions_along_every_axis(whole, shape):
    x = whole(*shape)
    for axis in [None, *range(len(shape))]:
        for name in ("sum", "max", "argmin", "cumsum"):
            np.testing.assert_array_equal(getattr(jnp, name)(x, axis), getattr(np, name)(x, axis))


def test_a_long_sum_stays_accurate():
    assert jnp.sum(np.full(30_000_001, 0.1, np.float32)) == pytest.approx(3_000_000.1, rel=2e-5)


def test_rows_that_run_tile_by_tile(whole):
    def run(xp, x, w):
        hidden = xp.maximum(x @ w, 0)
        centred = hidden - hidden.max(-1, keepdims=True)
        return centred @ w.T, centred.sum((0, 1)), xp.cumsum(centred, -1).min(-1)

    x, w = whole(3, 701, 19), whole(19, 311)
    for actual, expected in zip(jax.jit(lambda *a: run(jnp, *a))(x, w), run(np, x, w), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("trips", [9, 10, 11])
@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_carries_that_trade_places(whole, trips, dtype):
    def step(xp, old, u):
        p = xp.pad(u, 1)
        return u, (p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - old) % 7

    start = whole(403, 509, dtype=dtype), whole(403, 509, dtype=dtype)
    expected = start
    for _ in range(trips):
        expected = step(np, *expected)
    actual = jax.jit(lambda s: lax.fori_loop(0, trips, lambda _, s: step(jnp, *s), s))(start)
    np.testing.assert_array_equal(actual, expected)


def test_an_update_reads_what_it_overwrites(whole):
    def shift(x):
        x = 3 * x
        return x.at[2:].set(x[:-2]).reshape(-1)

    x = whole(300, 130)
    np.testing.assert_array_equal(jax.jit(shift)(x), 3 * np.concatenate([x[:2], x[:-2]]).ravel())


def test_a_loop_that_fills_only_part_of_each_row_keeps_the_rest(whole):
    x = whole(12, 14)
    fill = jax.jit(
        lambda x, row: lax.scan(lambda c, _: ((c[0] + 1, put(c[1], row, c[0])), None), (0, x), length=12)
    )
    expected = x.copy()
    expected[:, :13] = 9
    np.testing.assert_array_equal(fill(x, np.full((1, 13), 9, np.float32))[0][1], expected)


def put(x, row, i):
    return lax.dynamic_update_slice(x, row, (i, 0), allow_negative_indices=False)


@pytest.mark.parametrize("exponent", [0, 2, 3, 4, -1, -2, 0.5, 1.5, 2.5, -0.5, -1.5])
def test_constant_powers(exponent):
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, -2.5, 7e-20, 4.5e-26]
    x = np.float32([*special, *np.geomspace(1e-6, 1e6, 999)])
    with np.errstate(all="ignore"):
        expected = np.power(x.astype(np.float64), np.full(x.shape, exponent)).astype(np.float32)
    actual = np.asarray(jax.jit(lambda x: lax.pow(x, np.float32(exponent)))(x))
    np.testing.assert_allclose(actual, expected, rtol=5 * 2**-23, atol=np.finfo(np.float32).tiny)
    np.testing.assert_array_equal(np.signbit(actual[:4]), np.signbit(expected[:4]))


def test_rows_that_tasks_do_not_divide_are_sorted_once(whole):
    x = whole(11, 20_011) * whole(11, 20_011)
    for _ in range(5):
        np.testing.assert_array_equal(jnp.argsort(x), np.argsort(x, kind="stable"))


def test_two_operands_of_a_call_keep_their_own_copies(whole):
    matrix = np.tril(whole(12, 12), -1) + np.eye(12, dtype=np.float32)
    solution = whole(12, 12)
    solved = jax.scipy.linalg.solve_triangular(matrix, matrix @ solution, lower=True)
    np.testing.assert_array_equal(solved, solution)
