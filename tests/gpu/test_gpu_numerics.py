"""The parts of the math library that GPUs do not share with CPUs."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax

FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@FLOATS
def test_huge_angles(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    x = np.ldexp(rng.uniform(-1, 1, info.maxexp), np.arange(info.maxexp)).astype(dtype)
    # Of all the floats of its type, this lies nearest to a multiple of pi / 2.
    x[0] = 16367173 * 2.0**72 if dtype is np.float32 else 6381956970095103 * 2.0**797
    with jax.enable_x64():
        results = jax.jit(lambda x: (jnp.sin(x), jnp.cos(x), jnp.tan(x)))(x)
    with mpmath.workprec(1300):
        for result, function in zip(results, (mpmath.sin, mpmath.cos, mpmath.tan), strict=True):
            expected = np.array([float(function(float(value))) for value in x]).astype(dtype)
            np.testing.assert_array_max_ulp(np.asarray(result), expected, 2)


@FLOATS
@pytest.mark.parametrize("name", ["power", "fmod", "arctan2"])
def test_functions_take_a_subnormal_for_zero(dtype, name):
    tiny = np.finfo(dtype).tiny
    x, y = np.meshgrid(*[np.array([tiny / 8, -tiny / 3, 0.5, -2], dtype)] * 2)
    with jax.enable_x64(), np.errstate(all="ignore"):
        flushed = [np.where(abs(value) < tiny, np.copysign(0, value), value) for value in (x, y)]
        np.testing.assert_allclose(getattr(jnp, name)(x, y), getattr(np, name)(*flushed), rtol=1e-6)


def ulps(result, exact):
    return np.abs(np.asarray(result) - exact) / np.spacing(np.abs(exact).astype(np.float32))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_float32_trigonometry_without_doubles(name):
    rng = np.random.default_rng(0)
    spread = np.ldexp(rng.uniform(-1, 1, 40_000), rng.integers(-20, 40, 40_000))
    near_poles = np.arange(1, 40_000) * 4.5 * np.pi
    worst_known = [68086.95, 255695.83]  # for tan and for cos, of every float32 in [2^15, 2^19)
    x = np.concatenate([spread, near_poles, worst_known]).astype(np.float32)
    assert ulps(getattr(jnp, name)(x), getattr(np, name)(x.astype(float))).max() < 2


def test_float32_powers_without_doubles():
    rng = np.random.default_rng(0)
    x = np.exp2(rng.uniform(-1, 1, 60_000) * rng.choice([1e-4, 0.6, 120], 60_000)).astype(np.float32)
    x = x[x != 1]
    y = (rng.uniform(-125, 127, x.size) / np.log2(x.astype(float))).astype(np.float32)
    assert ulps(lax.pow(x, y), x.astype(float) ** y).max() < 1
    bases, exponents = (z.ravel() for z in np.meshgrid(np.arange(-300.0, 4097), np.arange(25.0)))
    fits = np.abs(bases**exponents) <= 1 << 24
    whole = lax.pow(bases[fits].astype(np.float32), exponents[fits].astype(np.float32))
    np.testing.assert_array_equal(whole, bases[fits] ** exponents[fits])
    ends = lax.pow(np.float32([2, 2, 2, 0.5, 1e30]), np.float32([127, 128, -200, 1e30, 1e30]))
    np.testing.assert_array_equal(ends, [2.0**127, np.inf, 0, 0, np.inf])


@FLOATS
@pytest.mark.parametrize("name", ["add", "subtract"])
def test_a_float_scatter_add_is_one_atomic(dtype, name, tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_DUMP_DIR", str(tmp_path))
    at, updates = np.arange(5000) * 7 % 100, np.arange(5000, dtype=dtype) % 9
    with jax.enable_x64():
        result = jax.jit(lambda x: getattr(x.at[at], name)(updates))(np.ones(100, dtype))
    np.testing.assert_array_equal(result, getattr(np, name)(1, np.bincount(at, updates)))
    text = "".join(path.read_text() for path in tmp_path.glob("*kernels.ll"))
    assert "atomicrmw fadd" in text and "cmpxchg" not in text
