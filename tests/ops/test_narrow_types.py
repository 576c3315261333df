"""Types narrower than kernels compute in, and ops that work on a number's bits."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

FLOATS = [
    jnp.float16,
    jnp.bfloat16,
    jnp.float8_e4m3fn,
    jnp.float8_e5m2,
    jnp.float8_e4m3fnuz,
    jnp.float4_e2m1fn,
]
if jax.__version_info__ >= (0, 12):  # the oldest jaxlib cannot transfer these
    FLOATS += [ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn]
INTEGERS = [jnp.int2, jnp.uint2, jnp.int4, jnp.uint4]


def some_floats(dtype):
    """Every value of a type of a byte or less, and a sample of a wider one's, without subnormal floats."""
    bits = ml_dtypes.finfo(dtype).bits
    codes = np.arange(1 << bits) if bits <= 8 else np.random.default_rng(0).integers(1 << bits, size=2000)
    values = codes.astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        size = np.abs(values.astype(np.float32))
    return values[(size == 0) | ~(size < 1e-30)]


def assert_same_floats(result, expected):
    with np.errstate(invalid="ignore"):
        assert_array_equal(np.asarray(result).astype(np.float32), np.asarray(expected).astype(np.float32))


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_round_once_for_each_op(dtype):
    x = some_floats(dtype)
    y = np.roll(x, 3)
    ops = jax.jit(
        lambda x, y: [x - y, lax.max(x, y), -x, abs(x), lax.sign(x), lax.round(x), lax.is_finite(x)]
    )
    with np.errstate(all="ignore"):
        a, b = x.astype(np.float64), y.astype(np.float64)
        rounded = np.copysign(np.floor(abs(a) + 0.5), a)
        expected = [a - b, np.maximum(a, b), -a, abs(a), np.sign(a), rounded, np.isfinite(a)]
        for result, exact in zip(ops(x, y), expected, strict=True):
            assert_same_floats(result, exact.astype(result.dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_sort_with_nan_last(dtype):
    x = some_floats(dtype)
    with np.errstate(invalid="ignore"):
        assert_same_floats(jnp.sort(x), np.sort(x.astype(np.float32)))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_on_every_pair(dtype):
    info = ml_dtypes.iinfo(dtype)
    bits, mask = info.bits, (1 << info.bits) - 1
    references = {
        lax.add: lambda a, b: a + b,
        lax.mul: lambda a, b: a * b,
        lax.div: lambda a, b: int(a / b) if b else -1,
        lax.rem: lambda a, b: a - int(a / b) * b if b else a,
        lax.max: max,
        lax.shift_left: lambda a, b: a << (b & mask),
        lax.shift_right_logical: lambda a, b: (a & mask) >> (b & mask),
        lax.shift_right_arithmetic: lambda a, b: (
            ((a & mask) - (a >> bits - 1 & 1) * (mask + 1)) >> (b & mask)
        ),
        lambda x, _: lax.population_count(x): lambda a, _: (a & mask).bit_count(),
        lambda x, _: lax.clz(x): lambda a, _: bits - (a & mask).bit_length(),
        lambda x, _: lax.sign(x): lambda a, _: (a > 0) - (a < 0),
    }
    pairs = [(a, b) for a in range(info.min, info.max + 1) for b in range(info.min, info.max + 1)]
    results = jax.jit(lambda x, y: [op(x, y) for op in references])(*np.array(pairs).T.astype(dtype))
    for result, reference in zip(results, references.values(), strict=True):
        assert_array_equal(np.asarray(result).astype(int) & mask, [reference(*pair) & mask for pair in pairs])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_sums_accumulate_wide(dtype):
    # In its own type, either total would stop growing long before the end.
    total, running = jax.jit(lambda x: (lax.reduce_sum(x, [0]), lax.cumsum(x)))(np.ones(4096, dtype))
    assert float(total) == 4096
    assert_same_floats(running, np.arange(1, 4097).astype(dtype))


@pytest.mark.parametrize(
    ("operand", "result"),
    [
        (jnp.float16, jnp.float32),
        (jnp.bfloat16,) * 2,
        (jnp.int8, jnp.int32),
        (jnp.int4, jnp.int32),
        (bool, bool),
    ],
)
def test_products_accumulate_wide(operand, result):
    x, y = np.random.default_rng(0).integers(-7, 8, (2, 9, 700))
    x, y = (x > 6, y < -6) if operand is bool else (x, y)
    product = lax.dot(x.astype(operand), y.T.astype(operand), preferred_element_type=result)
    assert_same_floats(product, (x @ y.T).astype(result))


def test_a_product_is_not_computed_in_its_narrower_result_type():
    with jax.enable_x64():
        product = lax.dot(np.array([1 + 2.0**-40, -1]), np.ones(2), preferred_element_type=np.float32)
    assert float(product) == 2.0**-40


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_reduce_precision_rounds_as_a_conversion_does(dtype):
    info = ml_dtypes.finfo(dtype)
    x = np.random.default_rng(0).integers(1 << 32, size=5000, dtype=np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        expected = x.astype(dtype).astype(np.float32)
        normal = ~(abs(x) < info.tiny)
    result = np.asarray(lax.reduce_precision(x, info.nexp, info.nmant))
    assert_array_equal(result[normal], expected[normal])
    assert dtype is jnp.bfloat16 or not result[abs(x) < info.tiny / 2].any()  # fewer exponent bits flush


@pytest.mark.parametrize("narrow", [np.uint8, np.float16, np.int32])
def test_bitcasts_between_widths(narrow):
    x = np.random.default_rng(0).integers(1 << 62, size=(3, 5))
    with jax.enable_x64():
        pieces = lax.bitcast_convert_type(x, narrow)
        assert np.asarray(pieces).tobytes() == x.tobytes()
        assert_array_equal(lax.bitcast_convert_type(pieces, x.dtype), x)


def test_the_low_nibble_comes_first():
    x = np.array([0x21, 0xF7], np.uint8)
    nibbles = lax.bitcast_convert_type(x, jnp.int4)
    assert np.asarray(nibbles).astype(int).tolist() == [[1, 2], [7, -1]]
    assert_array_equal(lax.bitcast_convert_type(nibbles, np.uint8), x)
