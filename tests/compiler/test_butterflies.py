"""Transforms that are large and smooth enough to become butterflies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest


@pytest.mark.parametrize("shape", [(70, 128), (9, 1200), (1, 8192), (2, 15, 256)])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
@pytest.mark.parametrize(("x64", "tolerance"), [(False, 1e-6), (True, 3e-15)])
def test_agrees_with_numpy(shape, name, x64, tolerance):
    rng = np.random.default_rng(0)
    shape = (*shape[:-1], shape[-1] // 2 + 1) if name == "irfft" else shape
    x = rng.standard_normal(shape) + (0 if name == "rfft" else 1j * rng.standard_normal(shape))
    name += "2" * (len(shape) == 3)
    expected = getattr(np.fft, name)(x)
    with jax.enable_x64(x64):
        actual = np.asarray(getattr(jnp.fft, name)(x))
    assert np.abs(actual - expected).max() < tolerance * np.abs(expected).max()
