"""Ragged and scaled products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreter import check, numbers
from jax import lax

from jax_tenon.compiler.frontend.module import read_program
from jax_tenon.compiler.graph.ops import Op

# The operands' axes, the ragged axis, and the axes along which the group sizes vary.
# b and c are batch axes, k and l are contracted, and g is the groups.
FORMS = [
    ("mk", "gkn", "m", ""),
    ("km", "nkg", "m", ""),
    ("mkl", "glnko", "m", ""),
    ("mpk", "gkn", "m", ""),
    ("pmk", "gkn", "m", ""),
    ("pmqk", "gkn", "m", "p"),
    ("bmk", "bgkn", "m", ""),
    ("bmk", "gbkn", "m", "b"),
    ("pbmkc", "gckbn", "m", "bcp"),
    ("mk", "kn", "k", ""),
    ("kmp", "nok", "k", ""),
    ("mkl", "lkn", "k", ""),
    ("mkl", "lkn", "l", ""),
    ("mkl", "lkn", "l", "k"),
    ("bmk", "kbn", "k", ""),
    ("bmkl", "bkln", "l", "bk"),
    ("bmk", "bkn", "b", ""),
    ("bcmk", "bckn", "c", "b"),
]
SIZES = {"b": 2, "c": 3, "g": 3, "k": 5, "l": 4, "m": 7, "n": 3, "o": 2, "p": 2, "q": 3}


def product(left, right, ragged, prefix):
    def axes(letters):
        return tuple([side.index(c) for c in letters if c in left] for side in (left, right))

    dimensions = lax.RaggedDotDimensionNumbers(
        (axes("kl"), axes("bc")), [left.index(ragged)], [right.index("g")] if "g" in right else []
    )
    # Some groups are empty, and the total may fall short of the axis or run past it.
    shape = [SIZES[c] for c in prefix + "g"]
    sizes = np.random.default_rng(len(left)).integers(0, 4, shape).astype(np.int32)
    operands = (numbers(*(SIZES[c] for c in side)) for side in (left, right))
    return lambda *x: lax.ragged_dot_general(*x, dimensions), *operands, sizes


@pytest.mark.parametrize("form", FORMS, ids="-".join)
def test_every_form(form):
    check(*product(*form))


@pytest.mark.parametrize("form", [FORMS[0], FORMS[1], FORMS[6], FORMS[7]], ids="-".join)
def test_gradients(form):
    function, *arguments = product(*form)
    check(jax.grad(lambda *x: (function(*x) ** 2).sum(), (0, 1)), *arguments)


@pytest.mark.parametrize("sizes", [[0, 0, 0], [40, 0, 0], [13, 1, 20], [30, 30, 30]])
def test_blocked_kernel(sizes):
    left, right = numbers(40, 24), numbers(3, 24, 20)
    groups = np.repeat(np.arange(4), [*sizes, 40])[:40]
    expected = np.einsum("mk,mkn->mn", left, np.concatenate([right, 0 * right[:1]])[groups])
    np.testing.assert_array_equal(lax.ragged_dot(left, right, np.array(sizes, np.int32)), expected)


@pytest.mark.parametrize(("sizes", "groups"), [([3, -2, 3], [1, 1, 1, 3, 0]), ([-1, 3, -9], [2, 2, 0, 0, 0])])
def test_after_a_negative_size_a_row_is_in_the_first_group_that_covers_it(sizes, groups):
    product = lax.ragged_dot(np.ones((5, 1), "f"), np.float32([1, 2, 3]).reshape(3, 1, 1), np.int32(sizes))
    np.testing.assert_array_equal(np.ravel(product), groups)


@pytest.mark.parametrize("form", [FORMS[0], FORMS[9]], ids="-".join)
def test_the_product_is_grouped_and_not_masked(form):
    function, *arguments = product(*form)
    text = jax.jit(function).lower(*arguments).as_text()
    ops = {value.op for value in read_program(text.encode()).graph.values}
    assert Op.GROUPED_DOT in ops and Op.DOT not in ops


def test_a_row_in_no_group_is_zero_whatever_it_holds():
    function, left, right, sizes = product(*FORMS[7])
    result = function(np.full_like(left, np.nan), right, np.ones_like(sizes))
    assert np.isnan(result[:, :3]).all()
    np.testing.assert_array_equal(result[:, 3:], 0)


def test_scaled_dot():
    left, right = numbers(4, 64, dtype=jnp.float8_e4m3fn), numbers(64, 3, dtype=jnp.float8_e4m3fn)
    scales = [(2.0 ** (numbers(*shape) // 4)).astype(jnp.float8_e8m0fnu) for shape in ((4, 2), (2, 3))]
    result = lax.scaled_dot(
        left, right, lhs_scale=scales[0], rhs_scale=scales[1], preferred_element_type=np.float32
    )
    wide = [x.astype(np.float32) for x in (left, right, *scales)]
    np.testing.assert_array_equal(
        result, (wide[0] * wide[2].repeat(32, 1)) @ (wide[1] * wide[3].repeat(32, 0))
    )
