"""Matmuls as networks have them: prefetching, epilogues, narrow layers and losses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import matmuls_of, schedules_of
from jax import lax

from jax_tenon.compiler.loops.expr import Form
from jax_tenon.compiler.loops.schedule import Schedule


def whole_numbers(*shapes):
    """Sums of their products are exact in any order."""
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]


def shaped(*shapes):
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]


ROWS = np.random.default_rng(1).integers(0, 701, 333)
LAYERS = {
    "epilogue": (lambda n, x, w, y: n.maximum(x @ w, y), [(701, 130), (130, 331), (701, 331)]),
    "K in steps": (lambda n, x, g, m: x.T @ g + 2 * m, [(1301, 203), (1301, 270), (203, 270)]),
    "gathered rows": (lambda n, x, w: x[ROWS] @ w, [(701, 403), (403, 100)]),
    "reversed": (lambda n, x, w: x[::-1, ::-1] @ w[::-1], [(500, 301), (301, 1100)]),
    "strided": (lambda n, x, w: x[::2, ::3] @ w.T, [(900, 600), (170, 200)]),
    "batch": (lambda n, x, w: (x + 1) @ w, [(5, 150, 131), (5, 131, 190)]),
    "narrow gradient": (lambda n, g, x: g.T @ x, [(1030, 64), (1030, 403)]),
    "narrow result": (lambda n, x, w: x @ w, [(2003, 300), (300, 41)]),
    "low-rank update": (lambda n, x, w, a, b: x @ w + a @ b, [(701, 130), (130, 331), (701, 8), (8, 331)]),
    "sum in the epilogue": (lambda n, x, w, y: x @ w + y.sum(0), [(701, 130), (130, 331), (4, 701, 331)]),
    "sum in the prologue": (lambda n, x, w: x.sum(0) @ w, [(3, 2003, 300), (300, 41)]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_that_prefetch_are_right(name):
    layer, shapes = LAYERS[name]
    arguments = whole_numbers(*shapes)
    assert all(x.looks_ahead for x in matmuls_of(lambda *x: layer(jnp, *x), *arguments))
    np.testing.assert_array_equal(jax.jit(lambda *x: layer(jnp, *x))(*arguments), layer(np, *arguments))


def test_a_narrow_layer_s_gradient_packs_nothing():
    (matmul,) = matmuls_of(lambda g, x: g.T @ x, *shaped((1024, 64), (1024, 400)), target="avx512")
    assert (matmul.lhs, matmul.rhs, matmul.dims.sizes[1]) == ("in place", "in place", 64)


def test_bias_and_activation_run_before_the_result_is_stored():
    def network(x, w, b, v):
        return jax.nn.relu(x @ w + b) @ v

    matmuls = matmuls_of(network, *shaped((256, 200), (200, 300), (300,), (300, 200)))
    assert len(matmuls) == 2 and all(x.dims.lhs.op is Form.LOAD for x in matmuls)


def separable(x, w, b, v):
    y = lax.conv_general_dilated(
        x, w, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"), feature_group_count=x.shape[-1]
    )
    return jnp.clip(y + b, 0, 6) @ v


def test_a_depthwise_convolution_keeps_its_features_innermost():
    x, w, b, v = whole_numbers((2, 21, 19, 40), (3, 3, 1, 40), (40,), (40, 24))
    x[1, 5, 5, 7] = np.nan
    (matmul,) = matmuls_of(separable, x, w, b, v)
    assert matmul.lhs == "in place" and matmul.dims.lhs.access.offset.stride(matmul.dims.k[0]) == 1
    y = sum(x[:, i : i + 19, j : j + 17] * w[i, j, 0] for i in range(3) for j in range(3))
    np.testing.assert_array_equal(jax.jit(separable)(x, w, b, v), np.clip(y + b, 0, 6) @ v)


def test_a_mean_of_losses_has_vectors_along_the_classes():
    kernels = schedules_of(lambda x: jax.nn.logsumexp(x, axis=1).mean(), *shaped((1024, 4000)))
    nests = [how for _, how in kernels[0].tiles[0].stages if isinstance(how, Schedule)]
    assert {axis.extent for x in nests for axis in x.order if x.split(axis).lanes > 1} == {4000}
