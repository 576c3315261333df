"""Complex numbers, against NumPy in a wider type."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

FUNCTIONS = {
    "abs": (lax.abs, np.abs),
    "sign": (lax.sign, lambda z: z / abs(z)),
    "sqrt": (lax.sqrt, np.sqrt),
    "rsqrt": (lax.rsqrt, lambda z: 1 / np.sqrt(z)),
    "exp": (lax.exp, np.exp),
    "expm1": (lax.expm1, lambda z: np.where(abs(z) < 1, 2 * np.exp(z / 2) * np.sinh(z / 2), np.exp(z) - 1)),
    "log": (lax.log, np.log),
    "log1p": (lax.log1p, lambda z: np.where(abs(z) < 0.5, 2 * np.arctanh(z / (2 + z)), np.log(1 + z))),
    "tan": (lax.tan, np.tan),
    "tanh": (lax.tanh, np.tanh),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, 2)).astype(np.float32).view(np.complex64)[..., 0]


def whole_plane(dtype, seed=0):
    """Parts of every magnitude, up to the largest, and many of moderate size."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    ranges = [(info.minexp + 1, info.maxexp), (info.maxexp - 2, info.maxexp), (-8, 8), (-1, 1)]
    exponents = np.concatenate([random.uniform(*bounds, (500, 2)) for bounds in ranges])
    return (2**exponents * random.choice([-1, 1], exponents.shape)).astype(info.dtype).view(dtype)[:, 0]


def assert_accurate(result, exact, epsilons):
    """Wherever the exact result is a number that the type can hold."""
    info = np.finfo(result.dtype)
    held = (abs(exact) < info.max) & (abs(exact) > info.tiny / info.eps)
    assert held.sum() > 800
    assert (abs(np.asarray(result)[held] - exact[held]) / abs(exact[held])).max() <= epsilons * info.eps


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_over_the_whole_plane(name, dtype):
    function, reference = FUNCTIONS[name]
    z = whole_plane(dtype)
    with jax.enable_x64(), np.errstate(all="ignore"):
        assert_accurate(function(z), reference(z.astype(np.clongdouble)), 8)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_division_over_the_whole_plane(dtype):
    z, w = whole_plane(dtype), whole_plane(dtype, seed=1)
    with jax.enable_x64():
        assert_accurate(lax.div(z, w), z.astype(np.clongdouble) / w, 3)


def test_functions_of_moderate_numbers():
    z, w = normal(200), normal(200, seed=1)
    results = jax.jit(lambda z, w: [z**w, lax.logistic(z), lax.atan2(z, w), jnp.sin(z), jnp.exp2(z)])(z, w)
    z, w = z.astype(complex), w.astype(complex)
    angle = -1j * np.log((w + 1j * z) / np.sqrt(z * z + w * w))
    for result, exact in zip(results, [z**w, 1 / (1 + np.exp(-z)), angle, np.sin(z), 2**z], strict=True):
        assert_allclose(result, exact, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (lax.rsqrt, [complex(-4, -0.0)], 0.5j),
        (lax.sqrt, [complex(-np.inf, 1)], complex(0, np.inf)),
        (lax.log, [complex(-1, -0.0)], -1j * np.pi),
        (lax.log, [0j], -np.inf),
        (lax.exp, [200 + 0j], np.inf),
        (lax.abs, [complex(np.nan, np.inf)], np.inf),
        (lax.sign, [0j], 0),
        (lax.tanh, [complex(-np.inf, 2)], -1),
        (lax.div, [1 - 1j, 0j], complex(np.inf, -np.inf)),
        (lax.div, [1 + 1j, complex(np.inf, np.inf)], 0),
        (lax.div, [1 + 1j, complex(np.inf, np.nan)], 0),
        (lax.div, [complex(np.inf, np.nan), 1 + 1j], complex(np.inf, -np.inf)),
        (lax.pow, [0j, 0j], 1),
        (lax.pow, [0j, 2 + 1j], 0),
        (lax.pow, [2 + 0j, 10 + 0j], 1024),
    ],
)
def test_special_values(function, arguments, expected):
    assert_array_equal(function(*map(np.complex64, arguments)), np.complex64(expected))


def test_a_number_times_its_conjugate_is_real():
    assert not np.asarray(jax.jit(lambda z, w: z * w)(normal(100), normal(100).conj())).imag.any()


STRUCTURAL = {
    "move": lambda xp, z: xp.concatenate([z.T[::-1], xp.pad(z.T, ((1, 2), (0, 0)), constant_values=2j)]),
    "gather": lambda xp, z: z[xp.argsort(z.real[:, 0])],
    "sum": lambda xp, z: z.sum(0),
    "product": lambda xp, z: z.prod(1),
    "max": lambda xp, z: (z.real.round() + 1j * z.imag).max(1),
    "cumsum": lambda xp, z: z.cumsum(1),
    "cumprod": lambda xp, z: z.cumprod(1),
    "sort": lambda xp, z: xp.sort(z.real.round() + 1j * z.imag, 1),
    "matmul": lambda xp, z: z @ z.conj().T,
    "matmul by a real": lambda xp, z: z @ z.real.T + z.imag @ (1j * np.arange(77).reshape(11, 7)),
    "convolve": lambda xp, z: xp.convolve(z[0], z[1, :3]),
    "convert": lambda xp, z: (1j * z.real.round()).astype(bool) + xp.arange(11, dtype=z.dtype),
}


@pytest.mark.parametrize("name", STRUCTURAL)
def test_structural_ops(name):
    z, function = normal(7, 11), STRUCTURAL[name]
    assert_allclose(jax.jit(lambda z: function(jnp, z))(z), function(np, z.astype(complex)), rtol=2e-5)


@pytest.mark.parametrize("name", ["add", "multiply"])
def test_scatter_with_repeated_and_dropped_indices(name):
    z, updates, indices = normal(5, 3), normal(4, 3, seed=1), np.array([1, 9, 1, 4])
    result = jax.jit(lambda z, i, u: getattr(z.at[i], name)(u, mode="drop"))(z, indices, updates)
    expected = z.copy()
    getattr(np, name).at(expected, indices[indices < 5], updates[indices < 5])
    assert_allclose(result, expected, rtol=1e-5)


def test_loops_and_branches():
    def step(i, z):
        return lax.cond(i % 3 == 0, lambda: z * 1j, lambda: z + z[::-1].conj() / 4)

    expected = z = normal(6)
    for i in range(20):
        expected = expected * 1j if i % 3 == 0 else expected + expected[::-1].conj() / 4
    assert_allclose(jax.jit(lambda z, n: lax.fori_loop(0, n, step, z))(z, 20), expected, rtol=1e-5)
