"""Long reductions against float64, on JAX's first platform. Equal terms make rounding errors pile up."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

LIMIT = 2e-5
TENTH = float(np.float32(0.1))


@pytest.fixture
def n():
    """A prime length that one accumulator gets wrong, and that an emulator gets through."""
    assert "tenon" in jax.devices()[0].client.platform_version
    return 60_013


def tenths(*shape, dtype=np.float32):
    return np.full(shape, 0.1, dtype)


def check(function, *arguments, right, limit=LIMIT):
    result = np.asarray(jax.jit(function)(*arguments))
    result = result.astype(complex if result.dtype.kind == "c" else float)
    np.testing.assert_allclose(result, np.broadcast_to(right, result.shape), rtol=limit, atol=0)


def last_of_scan(function):
    return lambda x: lax.scan(lambda _, row: (function(row), None), function(x[0]), x)[0]


SUMS = {
    "nested": lambda n: (lambda x: (x * x).mean(1).mean(), [(2, 4 * n)], TENTH**2),
    "nested over three axes": lambda n: (lambda x: x.mean((0, 2, 3)).max(), [(37, 2, 41, n // 300)], TENTH),
    "nested down columns": lambda n: (lambda x: jnp.square(x.mean(0)).mean(), [(n, 5)], TENTH**2),
    "unlike siblings": lambda n: (lambda x, w: x.mean() + w.mean(), [(8 * n,), (100,)], 2 * TENTH),
    "pairs": lambda n: (lambda u, v: (u[:, None] * v).mean() + v.mean(), [(n // 9,), (301,)], 0.11),
    "normalised rows": lambda n: (lambda x: x / x.sum(1, keepdims=True), [(2, 2 * n)], 0.5 / n),
    "wide columns": lambda n: (lambda x: x.mean(0), [(n // 4, 131)], TENTH),
    "fused tiles": lambda n: (lambda x: jax.nn.softmax(x).mean(0), [(n // 2, 40)], 1 / 40),
    "in a loop": lambda n: (last_of_scan(jnp.mean), [(12, n // 2)], TENTH),
    "gradient": lambda n: (jax.grad(lambda b, x: (b * x).sum() / n), [(3,), (n, 3)], TENTH),
    "window": lambda n: (
        lambda x: lax.reduce_window(x, 0.0, lax.add, [n], [7], "VALID"),
        [(n + 30,)],
        TENTH * n,
    ),
}


@pytest.mark.parametrize("name", SUMS)
def test_sums(name, n):
    function, shapes, right = SUMS[name](n)
    check(function, *(tenths(*shape) for shape in shapes), right=right)


def test_a_heavy_first_term_does_not_swallow_the_rest(n):
    x = np.full((2, n), 5e-8, np.float32)
    x[:, 0] = 1
    check(lambda x: x.sum(1).sum(), x, right=x.sum(dtype=float))
    check(lambda x: jnp.cumsum(x, 1), x, right=x.cumsum(1, dtype=float))


@pytest.mark.parametrize("form", ["mk,kn->mn", "km,nk->mn", "mk,nk->mn"])
@pytest.mark.parametrize(
    ("m", "n_", "share"), [(1, 1, 1), (1, 70, 4), (3, 3, 1), (8, 300, 20), (9, 17, 2), (101, 99, 20)]
)
def test_the_k_of_a_matmul(form, m, n_, share, n):
    sizes = {"m": m, "n": n_, "k": n // share}
    lhs, rhs = (tenths(*map(sizes.get, term)) for term in form[:5].split(","))
    check(lambda a, b: jnp.einsum(form, a, b), lhs, rhs, right=TENTH**2 * sizes["k"])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_the_k_of_a_matmul_of_halves(dtype, n):
    lhs, rhs = tenths(17, n + 1, dtype=dtype), tenths(n + 1, 18, dtype=dtype)
    right = float(lhs[0, 0]) ** 2 * (n + 1)
    check(lambda a, b: jnp.dot(a, b, preferred_element_type=np.float32), lhs, rhs, right=right)


def test_the_weight_gradient_of_a_convolution(n):
    batch = n // 400

    def loss(w, x):
        return (
            0.1 * lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC")).sum()
        )

    check(jax.grad(loss), tenths(3, 3, 4, 9), tenths(batch, 22, 22, 4), right=TENTH**2 * 400 * batch)


def test_the_weight_gradient_of_a_ragged_dot(n):
    sizes = np.int32([n - 5, 0, 5])
    gradient = jax.grad(lambda w, x: 0.1 * lax.ragged_dot(x, w, sizes).sum())
    check(gradient, tenths(3, 9, 10), tenths(n, 9), right=TENTH**2 * sizes[:, None, None].astype(float))


def test_float64_and_complex_sums(n):
    with jax.enable_x64():
        check(lambda x: x.mean(1).mean(), tenths(2, 4 * n, dtype=float), right=0.1, limit=LIMIT * 2**-29)
    check(lambda x: x.mean(1).mean(), tenths(2, 4 * n) * np.complex64(1 + 2j), right=TENTH * (1 + 2j))


# Combiners.


def test_a_combiner_of_ones_own(n):
    check(lambda x: lax.reduce(x, -jnp.inf, jnp.logaddexp, [0]), tenths(4 * n), right=TENTH + np.log(4 * n))


@pytest.mark.parametrize("shape", [(-1,), (7, -1), (-1, 3)])
def test_a_combiner_keeps_its_order_and_takes_its_initial_value_once(shape, n):
    """It composes maps x -> a * x + b. With a = 1 or -1 that is exact, and does not commute."""
    rng, count = np.random.default_rng(0), 4 * n // 21 * 21
    a, b = rng.choice(np.float32([1, -1]), count), rng.integers(-3, 4, count).astype(np.float32)
    later = np.cumprod(a[::-1])[::-1]

    def fold(a, b):
        compose = lambda f, g: (g[0] * f[0], g[0] * f[1] + g[1])  # noqa: E731
        return lax.reduce((a, b), (-1.0, 5.0), compose, range(a.ndim))

    result = jax.jit(fold)(a.reshape(shape), b.reshape(shape))
    assert tuple(map(float, result)) == (-later[0], 5 * later[0] + (b * later * a).sum())


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_combiner_with_a_loop_in_it(dtype):
    def add(a, b):
        return lax.while_loop(lambda c: c[1] != 0, lambda c: (c[0] + c[1], c[1] * 0), (a, b))[0]

    x = tenths(5003, dtype=dtype)
    limit = LIMIT if dtype is np.float32 else 2e-2
    check(lambda x: lax.reduce(x, dtype(0), add, [0]), x, right=x.astype(float).sum(), limit=limit)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_a_narrow_combiner_rounds_once(dtype):
    x, zero = np.ones(4096, dtype), dtype(0)
    check(
        lambda x: lax.reduce((x, x), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), [0])[1],
        x,
        right=4096,
    )
    running = np.log(np.arange(1, 4097)) + 1
    check(lax.cumlogsumexp, x, right=running, limit=float(jnp.finfo(dtype).eps))


# Running totals.


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"), [((1,), 0), ((16,), 0), ((0.2, 8), 0), ((3, 0.1), 1), ((2, 1, 3), 1)]
)
def test_running_totals_are_accurate_and_never_fall(shape, axis, reverse, n):
    rng = np.random.default_rng(1)
    shape = tuple(int(size * n) if d == axis else size for d, size in enumerate(shape))
    x = (rng.choice([0, 0, 1e-6, 0.1], shape) * rng.uniform(1, 1.001, shape)).astype(np.float32)
    totals = np.moveaxis(np.asarray(jax.jit(lambda x: lax.cumsum(x, axis, reverse))(x)), axis, 0)
    terms, totals = (y[:: -1 if reverse else 1] for y in (np.moveaxis(x, axis, 0), totals))
    np.testing.assert_allclose(totals, terms.cumsum(0, dtype=float), rtol=LIMIT, atol=0)
    steps = np.diff(totals, axis=0)
    assert (steps >= 0).all()
    assert not steps[terms[1:] == 0].any()


def test_rare_entries_are_drawn():
    p = np.full(50_000, 2e-8, np.float32)
    p[0] = 1
    draws = jax.random.choice(jax.random.key(0), p.size, (20_000,), p=p)
    assert 8 <= np.count_nonzero(draws) <= 40  # 20 are expected


# Products.


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, jnp.bfloat16])
@pytest.mark.parametrize(
    ("factor", "pairs"), [(2.0**100, 4), (2.0**100, 64), (2.0, 1000), (2.0**100, 10_007)]
)
def test_alternating_factors(dtype, factor, pairs):
    x = np.tile([factor, 1 / factor], pairs).astype(dtype)
    with jax.enable_x64():
        check(jnp.prod, x, right=1, limit=0)
        check(jnp.prod, x.reshape(-1, 2), right=1, limit=0)
        check(lambda x: jnp.prod(x, 0), np.stack([x, x, x], 1), right=1, limit=0)
        check(jnp.cumprod, x, right=np.tile([factor, 1], pairs), limit=0)
        check(lambda x: lax.cumprod(x, reverse=True), x, right=np.tile([1, 1 / factor], pairs), limit=0)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("length", [100, 3000])
def test_a_zero_factor_beats_those_that_would_overflow(dtype, length):
    x = np.arange(length).astype(dtype)
    check(jnp.prod, x, right=0)
    check(jnp.cumprod, x, right=0)


def test_a_product_beside_a_sum():
    x = np.ones(1000, np.float32)
    x[[0, 600]], x[[300, 301]] = 2.0**-100, 2.0**100
    check(
        lambda x: lax.reduce((x, x), (1.0, 0.0), lambda a, b: (a[0] * b[0], a[1] + b[1]), [0])[0], x, right=1
    )


def test_long_products_keep_their_special_values():
    specials = [0.0, -0.0, np.inf, -np.inf, np.nan, -3.0, 3e38, 2e-38]
    x = np.ones((len(specials) ** 2, 333), np.float32)
    x[:, [5, 300]] = list(itertools.product(specials, repeat=2))
    with np.errstate(all="ignore"):
        expected = np.cumprod(x, 1)
    for result, right in ((jnp.prod(x, 1), expected[:, -1]), (jnp.cumprod(x, 1), expected)):
        np.testing.assert_array_equal(result, right)
        np.testing.assert_array_equal(np.signbit(result)[right == 0], np.signbit(right)[right == 0])


def test_a_long_product_of_random_factors():
    x = np.exp(np.random.default_rng(2).normal(0, 0.3, (3, 2503))).astype(np.float32)
    check(lambda x: lax.reduce(x, 3.0, lax.mul, [1]), x, right=3 * x.prod(1, dtype=float))
    check(lambda x: jnp.cumprod(x, 1), x, right=x.cumprod(1, dtype=float))


# Scatters.

NARROW = [jnp.bfloat16, np.float16, jnp.float8_e5m2]


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("rows", [3, 100_000])
def test_a_narrow_scatter_add_rounds_once(dtype, rows):
    result = jax.ops.segment_sum(jnp.ones(4096, dtype), np.ones(4096, np.int32), rows)
    np.testing.assert_array_equal(np.asarray(result, float), 4096 * (np.arange(rows) == 1))


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize(("in_order", "name"), [(False, "add"), (True, "add"), (True, "subtract")])
def test_a_crowded_scatter_add(dtype, in_order, name):
    segments = np.arange(120_000) // 20_000 if in_order else np.arange(120_000) % 6
    add = lambda x, v: getattr(x.at[segments], name)(v if name == "add" else -v)  # noqa: E731
    check(add, np.ones((6, 2), dtype), tenths(120_000, 2, dtype=dtype), right=1 + 20_000 * TENTH)


def test_the_gradient_of_overlapping_pools_rounds_once():
    x, cotangent = np.eye(31)[15].astype(jnp.bfloat16), np.array([256, 2] + [1] * 14, jnp.bfloat16)
    pool = lambda x: lax.reduce_window(x, -jnp.inf, lax.max, [16], [1], "VALID")  # noqa: E731
    check(lambda x, cotangent: jax.vjp(pool, x)[1](cotangent)[0][15], x, cotangent, right=272)


def add_windows(x, at, updates):
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (0,))
    return lax.scatter_add(x, at[:, None], updates, numbers, mode="drop")


SCATTERS = {
    "rows": (lambda x, at, v: x.at[at].add(v, mode="drop"), (50, 5)),
    "subtracted": (lambda x, at, v: x.at[at].subtract(v, mode="drop"), (50, 5)),
    "part of each row": (lambda x, at, v: x.at[at, 1:4].add(v, mode="drop"), (50, 3)),
    "elements": (lambda x, at, v: x.at[at, at % 5].add(v, mode="drop"), (50,)),
    "columns": (lambda x, at, v: x.T.at[:, at].add(v, mode="drop"), (5, 50)),
    "batched": (
        lambda x, at, v: jax.vmap(lambda x, at, v: x.at[at].add(v))(x.T, at.reshape(5, 10), v),
        (5, 10),
    ),
    "overlapping windows": (add_windows, (50, 3, 5)),
}


@pytest.mark.parametrize("rows", [9, 2000])
@pytest.mark.parametrize("name", SCATTERS)
def test_narrow_scatters_are_float32_ones_rounded(name, rows):
    function, shape = SCATTERS[name]
    rng = np.random.default_rng(3)
    x = rng.integers(250, 256, (rows, 5)).astype(jnp.bfloat16)
    at, updates = rng.choice(np.int32([0, 1, 2, 7, rows - 1, rows + 5]), 50), np.full(shape, 0.75, x.dtype)
    wide = jax.jit(function)(x.astype(np.float32), at, updates.astype(np.float32))
    np.testing.assert_array_equal(jax.jit(function)(x, at, updates), np.asarray(wide).astype(x.dtype))
