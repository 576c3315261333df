"""Epilogues, groups, scales and arrangements: a library that follows the description agrees with Tenon."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from by_the_book import ByTheBook
from jax import lax

from jax_tenon import mxfp4_matmul
from jax_tenon.codegen import Arrangement, GroupedProduct, MatrixProduct, ScaledProduct
from jax_tenon.tools.explain.capture import capture
from jax_tenon.tools.explain.page import render
from jax_tenon.tools.explain.sources import Sources
from jax_tenon.tools.explain.summary import Summary
from jax_tenon_cpu.generator import CpuGenerator

E2M1, E8M0 = jnp.float4_e2m1fn, jnp.float8_e8m0fnu
RUNS = itertools.count()


def numbers(*shape, dtype=np.float32):
    return (np.random.default_rng(shape).integers(-4, 5, shape) / 2).astype(dtype)


def scales(*shape):
    return np.random.default_rng(shape).integers(125, 130, shape).astype("u1").view(E8M0)


@pytest.fixture
def book():
    return ByTheBook()


@pytest.fixture
def claims(book, monkeypatch):
    """Runs a function with and without the library, compares, and returns what the library claimed."""

    def run(function, *arguments, tolerance=1e-5, before=()):
        results = []
        for libraries in (), (*before, book):
            monkeypatch.setattr(CpuGenerator, "libraries", libraries)
            renamed = partial(function)
            renamed.__name__ = f"run_{next(RUNS)}"  # the client remembers programs, whatever the libraries
            results.append(jax.tree.leaves(jax.device_get(jax.jit(renamed)(*arguments))))
        assert not book.errors
        for expected, got in zip(*results, strict=True):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(got.astype("f"), expected.astype("f"), tolerance, tolerance)
        return book.claimed

    monkeypatch.setenv("TENON_VERIFY", "on")
    return run


def ops(pattern):
    return " ".join(step.op for step in pattern.epilogue[1:])


# z is the product and r is like it, both [2, 3, 4]. The product has 6 rows.
EPILOGUES = {
    "column add constant max": lambda z, r: jax.nn.relu(z + r[0, 0]),
    "row mul element sub": lambda z, r: r - z * r[..., :1],
    "column mul convert": lambda z, r: (z * r[0, 0, 1]).astype(jnp.bfloat16),
    "neg exp constant add div mul": lambda z, r: jax.nn.silu(z),
    "abs erf": lambda z, r: lax.erf(abs(z)),
    "element add": lambda z, r: z + r[0],
    "element div": lambda z, r: z.reshape(4, 6) / (r.reshape(4, 6)[0] + 9),
    "column min tanh": lambda z, r: jnp.tanh(jnp.minimum(z.reshape(6, 2, 2), r[0, 0, :2]).ravel()),
    "column add": lambda z, r: (lambda y: (y, jnp.exp(y)))(z + r[0, 0]),
    "constant mul": lambda z, r: jax.nn.softmax(z * 2),
    "": lambda z, r: (z, z + r),
}


@pytest.mark.parametrize("steps", EPILOGUES)
def test_epilogues(claims, steps):
    arguments = numbers(2, 3, 5), numbers(5, 4), numbers(2, 3, 4)
    assert [*map(ops, claims(lambda x, y, r: EPILOGUES[steps](x @ y, r), *arguments))] == [steps]


def test_gelu_in_bfloat16(claims):
    x, y = numbers(3, 5, dtype=jnp.bfloat16), numbers(5, 4, dtype=jnp.bfloat16)
    (pattern,) = claims(lambda x, y: jax.nn.gelu(x @ y + y[0]), x, y, tolerance=2**-6)
    assert "tanh" in ops(pattern) and {step.type for step in pattern.epilogue} == {"bfloat16"}


@pytest.mark.parametrize("seed", range(6))
def test_random_work_after_products(claims, seed):
    def function(x, y, r):
        random = np.random.default_rng(seed)
        values = [x @ y, (x + 1) @ y]
        for _ in range(5):
            spread = r[tuple(slice(random.choice([1, None])) for _ in range(3))]
            other = [spread, spread, 2.0, values[random.integers(len(values))]][random.integers(4)]
            values.append([jnp.add, jnp.multiply, jnp.maximum][random.integers(3)](values[-1], other))
        return values[-1], values[random.integers(len(values))]

    assert claims(function, numbers(2, 3, 5), numbers(*[2] * (seed % 2), 5, 4), numbers(2, 3, 4))


def test_two_products_do_not_share_an_epilogue(claims):
    found = claims(lambda x, y: jnp.tanh(x @ y + x.T @ y), numbers(3, 3), numbers(3, 4))
    assert [*map(ops, found)] == ["element add tanh", ""]


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_the_sign_of_a_zero_tells_epilogues_apart(claims):
    found = claims(
        lambda x: [1 / (abs(y @ y) * zero) for y, zero in ((x, 0.0), (x + 1, -0.0))], numbers(3, 3)
    )
    assert len(found) == 2


def test_a_declined_epilogue_leaves_the_bare_product(claims, book, monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")  # so that what `capture` sets is undone
    book.declines = lambda pattern: pattern.epilogue
    with capture() as programs:
        assert [*map(ops, claims(lambda x: jnp.exp(x @ x), numbers(2, 2)))] == [""]
    page = render(["x.py"], [Summary(*pair, Sources()) for pair in programs.items()], None, [])
    assert "rather not (for float32[2, 2] @ float32[2, 2], then exp -&gt; float32)" in page
    assert "<b>book</b> was chosen: it can" in page and "Tenon generated" not in page


def test_an_earlier_library_wins_without_epilogues(claims):
    first = ByTheBook()
    first.fuses_epilogues = False
    assert not claims(lambda x: jnp.exp(x @ x), numbers(2, 2), before=[first])
    assert [*map(ops, first.claimed)] == [""]


@pytest.mark.parametrize("widen", [False, True])
def test_fp8_arrives_as_fp8(claims, widen):
    def product(x, y):
        x, y = (z.astype(jnp.bfloat16) if widen else z for z in (x, y))
        return lax.dot(x, y.T, preferred_element_type=jnp.float32)

    found = claims(product, numbers(3, 5, dtype=jnp.float8_e4m3fn), numbers(4, 5, dtype=jnp.float8_e5m2))
    assert found == [MatrixProduct(1, 3, 4, 5, "float8_e4m3fn", "float8_e5m2", "float32", False, True)]


def test_groups_of_any_sizes_and_their_gradient(claims):
    def products(x, y, all_sizes):
        def one(sizes):
            result, pull = jax.vjp(lambda x, y: lax.ragged_dot(x, y, sizes), x, y)
            return result, pull(result)

        return lax.map(one, all_sizes)

    odd = [[0, 0, 0], [9, 0, 0], [2, 0, 3], [9, 9, 9], [5, -3, 1], [-2, 5, 1], [2**31 - 1] * 3]
    sizes = np.int32([*odd, *np.random.default_rng(0).integers(-4, 8, (20, 3))])
    assert claims(products, numbers(9, 5), numbers(3, 5, 4), sizes) == [
        GroupedProduct(3, 9, 4, 5, *["float32"] * 3),
        GroupedProduct(3, 9, 5, 4, *["float32"] * 3, right_transposed=True),
    ]


def test_batches_of_groups(claims):
    sizes = np.int32([[1, 0, 2], [4, -1, 9]])
    (pattern,) = claims(jax.vmap(lax.ragged_dot), numbers(2, 5, 3), numbers(2, 3, 3, 4), sizes)
    assert str(pattern) == "float32[10, 3] @ float32[6, 3, 4] by groups of rows -> float32"


def test_all_three_products_of_mxfp4(claims):
    def products(x, y):
        result, pull = jax.vjp(mxfp4_matmul, x, y)
        return result, pull(result)

    sizes = (5, 3, 64), (5, 40, 32), (3, 40, 32)
    assert claims(products, numbers(5, 40), numbers(40, 3)) == [
        ScaledProduct(1, *x, "float32") for x in sizes
    ]


def test_mxfp4_under_vmap(claims):
    x, y = numbers(2, 3, 32, dtype=jnp.bfloat16), numbers(32, 4, dtype=jnp.bfloat16)
    (pattern,) = claims(jax.vmap(mxfp4_matmul, (0, None)), x, y)
    assert str(pattern) == "mxfp4[2, 3, 32] @ mxfp4[2, 4, 32].mT -> bfloat16"


@pytest.mark.parametrize(("block", "kind"), [(32, ScaledProduct), (64, ScaledProduct), (16, MatrixProduct)])
def test_scaled_dot(claims, block, kind):
    factors = numbers(3, 64, dtype=E2M1), numbers(64, 5, dtype=E2M1)
    found = claims(
        lambda x, y, s, t: lax.scaled_dot(x, y, lhs_scale=s, rhs_scale=t),
        *factors,
        scales(3, 64 // block),
        scales(64 // block, 5),
    )
    assert [*map(type, found)] == [kind]


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="older JAX lowers it only for its own GPUs")
def test_scaled_matmul(claims):
    factors = numbers(2, 3, 64, dtype=E2M1), numbers(2, 5, 64, dtype=E2M1)
    found = claims(jax.nn.scaled_matmul, *factors, scales(2, 3, 2), scales(2, 5, 2))
    assert found == [ScaledProduct(2, 3, 5, 64, "float32")]


@pytest.mark.parametrize("spread", [lambda s: jnp.tile(s, (1, 32)), lambda s: s.reshape(1, 64).repeat(32, 0)])
def test_scales_in_other_blocks_are_not_mxfp4(claims, spread):
    def square(x, s):
        factor = x.astype("f") * spread(s).astype("f")
        return factor @ factor.T

    assert [*map(type, claims(square, numbers(32, 64, dtype=E2M1), scales(32, 2)))] == [MatrixProduct]


def test_arranged_scaled_operands(claims, book):
    book.arrangements = (
        None,
        Arrangement((1, 8, 32), (2, 4, 2, 16), (0, 2, 1, 3)),
        Arrangement((1, 4, 8), (2, 2, 2, 4), (3, 1, 2, 0)),
        Arrangement((1, 5, 2), (5, 2), (1, 0)),
    )
    assert claims(mxfp4_matmul, numbers(3, 64), numbers(64, 5))


def test_an_arranged_transposed_factor(claims, book):
    book.arrangements = (Arrangement((1, 6, 4), (3, 2, 4), (2, 0, 1)),)
    assert claims(lambda x, y: x.T @ y, numbers(5, 3), numbers(5, 2))[0].left_transposed


@pytest.mark.parametrize(
    "arrangements",
    [
        (Arrangement((1, 1, 4), (4,), (0,)),),
        (Arrangement((2, 2), (4,), (0,)),),
        (Arrangement((1, 2, 2), (5,), (0,)),),
        (Arrangement((1, 2, 2), (2, 2), (1, 1)),),
        (None, None, None),
    ],
)
def test_an_impossible_arrangement_is_refused(claims, book, arrangements):
    book.arrangements = arrangements
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"the library book gave .*rrangement"):
        claims(lambda x: x @ x, numbers(2, 2))
