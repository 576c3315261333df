"""The FlyDSL products on the stand-in, through plain JAX and against NumPy.

The factors are such that every sum is exact in float32, and so every bit of a product is known.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flydsl_cases import run_on_gpu
from jax import lax
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e8m0fnu

from jax_tenon.tuning import Worker
from jax_tenon_rocm.flydsl_kernels.plan import Tile

pytestmark = pytest.mark.standin
FP8 = {"gfx942": ("float8_e4m3fnuz", "float8_e5m2fnuz"), "gfx950": ("float8_e4m3fn", "float8_e5m2")}
LAYOUTS = ["bmk,bkn", "bmk,bnk", "bkm,bkn", "bkm,bnk"]


@pytest.fixture(scope="module")
def gpus():
    with Worker({"STANDIN_CHIP": "gfx942"}) as older, Worker({"STANDIN_CHIP": "gfx950"}) as newer:
        yield {"gfx942": older, "gfx950": newer}


@pytest.fixture(params=FP8)
def chip(request):
    return request.param


@pytest.fixture
def random():
    return np.random.default_rng(0)


def numbers(random, *shape, type="bfloat16"):
    return (random.integers(-8, 9, shape) / 4).astype(getattr(ml_dtypes, type, type))


def check(gpu, function, cases, tile=None, **tolerance):
    """`cases` are pairs of arguments and the expected result. Returns the pattern that FlyDSL took."""
    results, (taken,) = gpu.call(run_on_gpu, function, [arguments for arguments, _ in cases], tile)
    for result, (_, expected) in zip(results, cases, strict=True):
        assert result.dtype == expected.dtype
        np.testing.assert_allclose(result.astype("f"), expected.astype("f"), **{"rtol": 0, **tolerance})
    return taken


def check_product(gpu, random, layout, shape, types=("bfloat16",) * 2, result=np.float32, tile=None):
    sizes = dict(zip("bmnk", shape, strict=True))
    terms = zip(layout.split(","), types, strict=True)
    factors = [numbers(random, *map(sizes.get, term), type=type) for term, type in terms]
    for factor in factors:  # it must reach one line of the result, and not the line before it in memory
        factor[-1, -1, 0] = np.nan
    expected = np.einsum(f"{layout}->bmn", *(x.astype("f") for x in factors), optimize=True).astype(result)
    axes = tuple((term.index("k"),) for term in layout.split(","))
    function = partial(lax.dot_general, dimension_numbers=(axes, ((0,), (0,))), preferred_element_type=result)
    taken = check(gpu, function, [(factors, expected)], tile)
    assert (taken.left_transposed, taken.right_transposed) == (axes[0] == (1,), axes[1] == (2,))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_16_bit_products_of_awkward_sizes(gpus, chip, layout, random):
    shape = (2, *(int(size) for size in random.integers(70, 200, 3) + LAYOUTS.index(layout)))
    type, result = ("bfloat16", bfloat16) if layout.endswith("kn") else ("float16", np.float32)
    check_product(gpus[chip], random, layout, shape, (type, type), result)


@pytest.mark.parametrize(("layout", "kinds"), [("bmk,bnk", (0, 1)), ("bkm,bkn", (1, 0))])
def test_8_bit_products(gpus, chip, layout, kinds, random):
    types = [FP8[chip][kind] for kind in kinds]
    check_product(gpus[chip], random, layout, (1, 75, 150, 333), types, tile=Tile(64, 128, 128, 2, 2))


def plain_dot(x, y):
    return jnp.dot(x, y)


@pytest.mark.parametrize("kind", [0, 1])
def test_an_8_bit_result_is_rounded_as_numpy_does(gpus, chip, kind):
    """Every product of two values: ties, subnormals, and overflow of both signs."""
    x = np.zeros((256, 16), np.uint8)
    x[:, 0] = np.arange(256)
    x = x.view(getattr(ml_dtypes, FP8[chip][kind]))
    with np.errstate(invalid="ignore"):
        expected = (x.astype("f") @ x.astype("f").T).astype(x.dtype)
    check(gpus[chip], plain_dot, [((x, x.T.copy()), expected)])


def test_the_largest_tile(gpus, chip, random):
    tile = Tile(256, 256, 64 if chip == "gfx942" else 128, 2, 4)
    check_product(gpus[chip], random, LAYOUTS[0], (1, 300, 264, 256), result=bfloat16, tile=tile)


def test_a_depth_shorter_than_a_tile_and_very_few_rows(gpus, chip, random):
    check_product(gpus[chip], random, LAYOUTS[0], (3, 130, 170, 17), ("float16",) * 2, np.float16)
    check_product(gpus[chip], random, LAYOUTS[1], (1, 2, 1030, 520))


def wide_dot(x, y):
    return jnp.dot(x, y, preferred_element_type="f")


def test_the_other_chips_fp8_is_left_to_the_core(gpus, chip, random):
    (foreign,) = {types[0] for types in FP8.values()} - {FP8[chip][0]}
    x, y = numbers(random, 64, 256, type=foreign), numbers(random, 256, 64, type=foreign)
    (result,), taken = gpus[chip].call(run_on_gpu, wide_dot, [(x, y)])
    assert not [pattern for pattern in taken if pattern.left_type == foreign]
    np.testing.assert_array_equal(result, x.astype("f") @ y.astype("f"))


def layer(x, w, bias, gain, residual):
    numpy = np if isinstance(x, np.ndarray) else jnp
    total = jnp.matmul(x, w) if numpy is jnp else (x.astype("f") @ w.astype("f")).astype(bfloat16)
    scaled = numpy.maximum(total + bias, bfloat16(0)) * gain[:, None]
    return numpy.minimum(abs(residual - scaled), bfloat16(40))


@pytest.mark.parametrize(("chip", "columns"), [("gfx942", 132), ("gfx950", 101)])
def test_an_epilogue_rounds_each_step(gpus, chip, columns, random):
    shapes = [(2, 70, 96), (2, 96, columns), (columns,), (70,), (2, 70, columns)]
    arguments = [numbers(random, *shape) for shape in shapes]
    arguments[2][5] = np.nan
    taken = check(gpus[chip], layer, [(arguments, layer(*arguments))])
    assert {"row", "column", "element", "max", "min"} <= {step.op for step in taken.epilogue}


FUNCTIONS = {
    "tanh": (jnp.tanh, np.tanh),
    "erf": (lax.erf, np.vectorize(math.erf)),
    "logistic": (jax.nn.sigmoid, lambda x: np.exp(-np.logaddexp(0, -x))),
    "exp": (jnp.exp, np.exp),
}


def activated(name, x, w, bias):
    return FUNCTIONS[name][0](wide_dot(x, w) + bias)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_epilogues_functions_are_accurate(gpus, name):
    sizes = np.concatenate([np.linspace(0, 6, 900), np.geomspace(1e-30, 80, 122), [np.inf, np.nan]])
    bias = np.concatenate([sizes, -sizes]).astype("f")
    arguments = np.zeros((16, 32), bfloat16), np.zeros((32, bias.size), bfloat16), bias
    with np.errstate(invalid="ignore"):
        expected = np.tile(FUNCTIONS[name][1](bias.astype(float)).astype("f"), (16, 1))
    taken = check(gpus["gfx950"], partial(activated, name), [(arguments, expected)], rtol=4e-7)
    assert {name, "exp"} & {step.op for step in taken.epilogue}


def ragged_dot(transposed, x, w, sizes):
    return lax.ragged_dot(x, w.mT if transposed else w, sizes, preferred_element_type=np.float32)


@pytest.mark.parametrize(
    ("groups", "transposed", "columns", "depth"), [(7, False, 72, 80), (2, True, 45, 67)]
)
def test_empty_and_uneven_groups(gpus, chip, groups, transposed, columns, depth, random):
    rows, cases = 160, []
    spreads = [[0] * groups, [0] * (groups - 1) + [rows], [32] + [0] * (groups - 2) + [64], [1] * groups]
    spreads += [random.multinomial(rows - spare, random.dirichlet([0.4] * groups)) for spare in (0, 0, 9, 70)]
    for sizes in spreads:
        x, w = numbers(random, rows, depth), numbers(random, groups, depth, columns)
        w[np.equal(sizes, 0)], x[sum(sizes) :] = np.nan, np.nan
        expected = np.zeros((rows, columns), "f")
        for group, (end, size) in enumerate(zip(np.cumsum(sizes), sizes, strict=True)):
            expected[end - size : end] = x[end - size : end].astype("f") @ w[group].astype("f")
        cases.append(((x, w.mT.copy() if transposed else w, np.array(sizes, np.int32)), expected))
    assert check(gpus[chip], partial(ragged_dot, transposed), cases).groups == groups


@pytest.mark.parametrize(
    ("shape", "tile"),
    [((2, 45, 77, 352), None), ((1, 1, 3, 32), None), ((1, 270, 512, 768), Tile(256, 256, 128, 2, 4))],
)
def test_mxfp4_products(gpus, shape, tile, random):
    batch, rows, columns, depth = shape
    codes = [random.integers(0, 16, (batch, n, depth), np.uint8).view(float4_e2m1fn) for n in (rows, columns)]
    scales = [
        random.integers(least, least + 3, (batch, n, depth // 32), np.uint8).view(float8_e8m0fnu)
        for n, least in ((rows, 120), (columns, 131))
    ]
    scales[1].view(np.uint8)[0, 2, 0] = 255
    x, y = (c.astype(float) * s.astype(float).repeat(32, -1) for c, s in zip(codes, scales, strict=True))
    check(gpus["gfx950"], scaled_matmul, [((*codes, *scales), (x @ y.mT).astype("f"))], tile)


def scaled_matmul(*operands):
    return jax.nn.scaled_matmul(*operands)


def test_a_donated_carry_that_is_a_factor_and_a_residual(random):
    def turns(x, w):
        return lax.fori_loop(0, 3, lambda _, carry: carry @ w + carry, x)

    x, w = numbers(random, 128, 128), np.eye(128, dtype=bfloat16)[random.permutation(128)]
    expected = x.astype("f") @ np.linalg.matrix_power(w.astype("f") + np.eye(128), 3)
    placed = jax.device_put((x, w), jax.devices("tenon_rocm")[0])
    compiled = jax.jit(turns, donate_argnums=0).lower(*placed).compile()
    assert "flydsl_" in compiled.as_text()
    np.testing.assert_array_equal(np.asarray(compiled(*placed), "f"), expected)
