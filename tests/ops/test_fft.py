"""Fourier transforms, against SciPy's in double precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft


def normal(shape, dtype):
    parts = np.random.default_rng(0).normal(size=(2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def check(name, x, lengths):
    axes = tuple(range(-len(lengths), 0))
    result = np.asarray(jax.jit(lambda x: getattr(jnp.fft, name)(x, lengths, axes))(x))
    exact = getattr(scipy.fft, name)(x.astype(np.promote_types(x.dtype, np.longdouble)), lengths, axes)
    assert result.shape == exact.shape
    assert np.linalg.norm(result - exact) <= 3 * np.finfo(x.dtype).eps * np.linalg.norm(exact)


# One stage, several, a prime radix, Bluestein's method, and twiddles from two tables.
@pytest.mark.parametrize("length", [1, 2, 30, 64, 1000, 4 * 61, 67, 2 * 1009, 3 << 16])
def test_any_length(length):
    check("fftn", normal((2, length), np.complex64), (length,))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("lengths", [(100,), (71,), (6, 35), (3, 67, 4)])
@pytest.mark.parametrize("name", ["ifftn", "rfftn", "irfftn"])
def test_every_kind(name, lengths, dtype):
    shape = (*lengths[:-1], lengths[-1] // 2 + 1) if name == "irfftn" else lengths
    with jax.enable_x64():
        check(name, normal((2, *shape), np.finfo(dtype).dtype if name == "rfftn" else dtype), lengths)


def test_the_spectrum_of_a_real_signal_has_real_ends():
    spectrum = np.asarray(jnp.fft.rfft(normal((3, 480), np.float32)))
    assert not spectrum[:, 0].imag.any()
    assert np.abs(spectrum[:, -1].imag).max() < 1e-5


def test_an_empty_batch():
    assert jnp.fft.rfft(np.zeros((0, 8), np.float32)).shape == (0, 5)
