"""The parts of the math library that GPUs do not share with CPUs."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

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
