"""Products of bytes, which some processors multiply four at a time, are exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import matmuls_of
from jax import lax

FORMS = ["mk,kn->mn", "mk,nk->nm", "bkm,bnk->bmn", "mbk,knb->bmn", "jmbk,bnkj->mn", "bmk,kjn->bmjn"]
TYPES = [(np.uint8, np.uint8), (np.int8, np.int8), (np.uint8, np.int8), (np.int8, np.uint8)]


def product(form, a, b):
    return jnp.einsum(form, a, b, preferred_element_type=np.int32)


@pytest.mark.parametrize("seed", range(len(TYPES) * len(FORMS)))
def test_any_form_size_and_sign(seed):
    rng = np.random.default_rng(seed)
    form, types = FORMS[seed // len(TYPES)], TYPES[seed % len(TYPES)]
    sizes = {"b": 3, "j": 2, "m": rng.integers(32, 150), "n": rng.integers(32, 150)}
    sizes["k"] = rng.integers(4, 200) * rng.choice([1, 2, 4, 4])
    shapes = [[sizes[x] for x in term] for term in form.partition("->")[0].split(",")]
    a, b = (rng.integers(0, 256, shape).astype(dtype) for shape, dtype in zip(shapes, types))
    expected = np.einsum(form, a.astype(np.float64), b.astype(np.float64), optimize=True)
    np.testing.assert_array_equal(product(form, a, b), expected)


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("byte", [0x7F, 0x80, 0xFF])
def test_a_long_sum_wraps_round_and_never_saturates(byte, types):
    depth = 140_000
    a, b = (np.full((32, depth), byte).astype(dtype) for dtype in types)
    expected = np.int64(int(a[0, 0]) * int(b[0, 0]) * depth).astype(np.int32)
    found = lax.dot_general(a, b, (([1], [1]), ([], [])), preferred_element_type=np.int32)
    np.testing.assert_array_equal(found, np.full((32, 32), expected))


@pytest.mark.parametrize(("m", "k", "n"), [(5, 301, 700), (13, 256, 300), (40, 515, 130), (333, 40, 7)])
def test_a_short_side_with_both_operands_along_k(m, k, n):
    rng = np.random.default_rng(m)
    a, b = (rng.integers(-128, 128, (rows, k), np.int8) for rows in (m, n))
    np.testing.assert_array_equal(product("mk,nk->mn", a, b), np.int64(a) @ np.int64(b).T)
    np.testing.assert_array_equal(
        jax.jit(lambda a, b: product("mk,nk->mn", a[:, ::-1], b))(a, b), np.int64(a[:, ::-1]) @ np.int64(b).T
    )


@pytest.mark.parametrize(("inputs", "outputs"), [(12, 40), (3, 40), (7, 6)])
def test_padding_adds_nothing_to_a_convolution(inputs, outputs):
    rng = np.random.default_rng(0)
    shapes = (2, 15, 15, inputs), (3, 3, inputs, outputs)
    x, kernel = (rng.integers(-128, 128, shape, np.int8) for shape in shapes)

    def convolve(x, kernel, dtype):
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "preferred_element_type": dtype}
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", **options)

    expected = convolve(np.float32(x), np.float32(kernel), np.float32)  # every sum is below 2 ** 24
    np.testing.assert_array_equal(convolve(x, kernel, np.int32), expected)


@pytest.mark.parametrize(
    ("target", "depth", "group"), [("avx512", 96, 4), ("avx512", 93, 4), ("avx2", 95, 2)]
)
def test_groups_of_four_need_the_instruction_but_no_special_depth(target, depth, group):
    a, b = (jax.ShapeDtypeStruct(shape, np.int8) for shape in ((48, depth), (depth, 64)))
    (matmul,) = matmuls_of(lambda a, b: product(FORMS[0], a, b), a, b, target=target)
    assert matmul.instruction.group == group


@pytest.mark.parametrize("seed", range(16))
def test_a_few_rows_of_bytes_are_exact(seed):
    generator = np.random.default_rng(seed)
    m, n, k = (int(generator.integers(*bounds)) for bounds in ((2, 20), (130, 400), (500, 700)))
    k -= k % 4 * (seed % 3 > 0)
    lhs, rhs = (generator.choice(["int8", "uint8"]) for _ in range(2))
    x, w = (generator.integers(0, 256, shape).astype(t) for shape, t in (((m, k), lhs), ((k, n), rhs)))
    along_k = seed % 2
    axes = ((1,), (along_k,)), ((), ())
    product = jax.jit(lambda x, w: jax.lax.dot_general(x, w, axes, preferred_element_type=np.int32))
    np.testing.assert_array_equal(product(x, w.T.copy() if along_k else w), x.astype(np.int32) @ w)


@pytest.mark.parametrize(("target", "instruction"), [("avx512", "vpdpbusd"), ("neon", "sdot")])
@pytest.mark.parametrize(("rows", "along_k"), [(3, 1), (8, 1), (8, 0)])
def test_a_few_rows_of_bytes_stream_the_weights_through_a_dot_instruction(target, instruction, rows, along_k):
    axes = ((1,), (along_k,)), ((), ())
    (matmul,) = matmuls_of(
        lambda x, w: jax.lax.dot_general(x, w, axes, preferred_element_type=np.int32),
        np.zeros((rows, 1024), np.int8),
        np.zeros((1024, 1024), np.int8),
        target=target,
    )
    assert (matmul.rhs, matmul.instruction.name.removesuffix("_swapped")) == ("streamed", instruction)
