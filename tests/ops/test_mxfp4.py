"""The MXFP4 product, against the OCP Microscaling specification written out in NumPy."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_tenon
from jax_tenon import mxfp4_matmul
from jax_tenon.ops.mxfp4 import quantise


def in_blocks(x, size):
    padded = np.pad(x.astype("d"), [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 32)])
    return padded.reshape(*x.shape[:-1], padded.shape[-1] // size, size)


def specified(x):
    """The numbers and the scales, in blocks."""
    blocks = in_blocks(x, 32)
    with np.errstate(all="ignore"):
        largest = abs(blocks).max(-1, keepdims=True)
        scales = np.where(
            np.isfinite(largest), 2 ** np.clip(np.floor(np.log2(largest)) - 2, -127, 127), np.nan
        )
        return np.clip(blocks / scales, -6, 6).astype(ml_dtypes.float4_e2m1fn), scales


def product(rows, columns):
    left, right = (numbers.astype("d") * scales for numbers, scales in map(specified, (rows, columns)))
    return np.einsum("...mbk,...nbk->...mn", left, right)


def rotated(x):
    hadamard = [[(-1) ** (i & j).bit_count() for i in range(16)] for j in range(16)]
    return (in_blocks(x, 16) @ hadamard / 4).reshape(*x.shape[:-1], -1)


def three_products(x, y, g):
    x_t, y_t, g_t = (z.swapaxes(-1, -2) for z in (x, y, g))
    return product(x, y_t), product(rotated(g), rotated(y)), product(rotated(x_t), rotated(g_t))


def with_gradients(x, y, g, function=mxfp4_matmul):
    result, pull = jax.vjp(function, x, y)
    return result, *pull(g)


def values(*shape, dtype=np.float32):
    """Few enough bits that transforms and sums are exact in any order, and ties are common."""
    return (np.random.default_rng(shape).integers(-60, 61, shape) / 16).astype(dtype)


def assert_equal(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got.astype("f"), wanted.astype(got.dtype).astype("f"), strict=True)


def test_quantisation_follows_the_specification():
    random = np.random.default_rng(0)
    # For every exponent, blocks that lie just below it: subnormals, infinities and NaNs too.
    exponents = np.maximum(np.arange(256).repeat(8)[:, None] - random.integers(0, 6, (2048, 32)), 0)
    bits = random.integers(0, 2, exponents.shape) << 31 | exponents << 23
    spread = (bits | random.integers(0, 1 << 23, bits.shape)).astype("u4").view("f")
    quarters = np.arange(32, dtype="f") / 4  # every number, every tie, and those that saturate
    near = [np.nextafter(quarters, np.float32(way)) for way in (0, 9)]
    special = [np.where(quarters == 1, x, quarters) for x in (np.inf, -np.inf, np.nan, np.finfo("f").max)]
    tiny = [np.ldexp(quarters, n) for n in (-126, -127, -128, -129, -147)]
    x = np.vstack([spread, quarters, -quarters, 0 * quarters, -0.0 * quarters, *near, *special, *tiny])
    assert x.dtype == np.float32
    numbers, scales = map(np.asarray, jax.jit(quantise)(x))
    with np.errstate(invalid="ignore"):
        wanted_numbers, wanted_scales = (z[:, 0] for z in specified(x))
    np.testing.assert_array_equal(scales.astype("d"), wanted_scales)
    finite = ~np.isnan(wanted_scales[:, 0])
    np.testing.assert_array_equal(numbers[finite].view("u1"), wanted_numbers[finite].view("u1"))


@pytest.mark.parametrize(
    ("batch", "m", "k", "n", "dtype"),
    [((), 37, 70, 5, "float32"), ((2,), 1, 32, 3, "float16")],
)
def test_all_three_products(batch, m, k, n, dtype):
    arguments = [values(*batch, *shape, dtype=jnp.dtype(dtype)) for shape in ((m, k), (k, n), (m, n))]
    results = jax.jit(with_gradients)(*arguments)
    assert {x.dtype.name for x in results} == {dtype}
    assert_equal(jax.device_get(results), three_products(*arguments))


def test_vmap_inside_scan():
    x, y, g = (values(*s, dtype=jnp.bfloat16) for s in ((2, 3, 4, 33), (33, 5), (2, 3, 4, 5)))
    each = jax.vmap(lambda x, g: with_gradients(x, y, g))
    _, results = jax.lax.scan(lambda _, pair: (None, each(*pair)), None, (x, g))
    assert_equal(jax.device_get(results), three_products(x, np.broadcast_to(y, (2, 3, 33, 5)), g))


def test_gradients_are_close_to_the_true_ones():
    random = np.random.default_rng(0)
    arguments = [random.normal(size=shape).astype("f") for shape in ((37, 70), (70, 5), (37, 5))]
    x, y, g = arguments
    for got, true in zip(jax.jit(with_gradients)(*arguments), (x @ y, g @ y.T, x.T @ g), strict=True):
        assert np.linalg.norm(np.asarray(got) - true) < 0.25 * np.linalg.norm(true)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5,), (2, 5, 3)],
        [(2, 3, 5), (5,)],
        [(2, 1, 3, 5), (4, 5, 2)],
        [(3, 0), (0, 2)],
        [(0, 5), (5, 2)],
        [(3, 5), (0, 5, 2)],
    ],
    ids=str,
)
def test_shapes_are_those_of_matmul(shapes):
    x, y = (np.round(values(*shape)) for shape in shapes)  # which MXFP4 holds exactly
    np.testing.assert_array_equal(mxfp4_matmul(x, y), x @ y, strict=True)
    gradients = jax.eval_shape(with_gradients, x, y.astype(jnp.bfloat16), np.asarray(x @ y))[1:]
    assert [(g.shape, g.dtype) for g in gradients] == [(x.shape, x.dtype), (y.shape, jnp.bfloat16)]


def test_what_is_not_finite_spoils_only_its_own_results():
    x, y = values(4, 40), values(40, 3)
    x[0, 35], x[1], y[2, 1] = np.inf, 0, np.nan
    got = np.asarray(mxfp4_matmul(x, y))
    np.testing.assert_array_equal(got, product(x, y.T))
    assert np.isnan(got).sum() == 3 + 4 - 1


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (np.ones((2, 3), "i"), np.ones((3, 2), "f"), TypeError, "not int32 and float32"),
        (np.ones(2, "f"), np.ones(2, "F"), TypeError, "not float32 and complex64"),
        (1.0, np.ones(2, "f"), ValueError, "at least one axis"),
        (np.ones((2, 3), "f"), np.ones((4, 3), "f"), ValueError, r"\(2, 3\) and \(4, 3\): the contracted"),
        (np.ones((2, 1, 1), "f"), np.ones((3, 1, 1), "f"), ValueError, "do not broadcast"),
    ],
)
def test_bad_factors(x, y, error, message):
    with pytest.raises(error, match=message):
        mxfp4_matmul(x, y)


def test_only_its_own_name_is_found_lazily():
    assert not hasattr(jax_tenon, "quantise")


def test_on_stock_jax_which_is_imported_only_when_needed():
    script = """
import sys, jax_tenon
assert "jax" not in sys.modules
import jax, test_mxfp4 as tests
assert "tenon" not in jax.devices()[0].client.platform_version
tests.test_quantisation_follows_the_specification()
tests.test_all_three_products((), 5, 32, 3, "bfloat16")
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parent, check=True)
