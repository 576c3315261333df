"""A few rows times a large matrix, which is streamed and not packed, give NumPy's answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import TARGETS, matmuls_of
from jax import lax

from jax_tenon.compiler.targets.cpu.matmul.skinny import streams_along_k

FORMS = ["mk,kn->mn", "mk,nk->mn", "km,kn->nm", "km,nk->nm", "bmk,bnk->bmn", "amk,kn->amn", "mk,bkn->mbn"]
STORED = [np.float32, jnp.bfloat16, np.float16, np.int8]


def whole(rng, *shape, dtype=np.float32):
    """Small whole numbers, so that every order of summing gives the same result."""
    return rng.integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("seed", range(2 * len(FORMS)))
def test_any_form_size_and_type(seed):
    rng = np.random.default_rng(seed)
    form = FORMS[seed % len(FORMS)]
    sizes = {
        "a": 2,
        "b": 3,
        "m": rng.integers(5, 17),
        "k": rng.integers(200, 700),
        "n": rng.integers(64, 900),
    }
    shapes = [[sizes[x] for x in term] for term in form.replace("->", ",").split(",")]
    x, w, old = (
        whole(rng, *shapes[0]),
        whole(rng, *shapes[1], dtype=rng.choice(STORED)),
        whole(rng, *shapes[2]),
    )

    def layer(xp, x, w, old):
        return old + xp.maximum(xp.einsum(form, x + 1, w.astype(np.float32), optimize=True), -9)

    found = jax.jit(lambda *arrays: layer(jnp, *arrays), donate_argnums=2)(x, w, jnp.array(old))
    np.testing.assert_array_equal(found, layer(np, x, w, old))


@pytest.mark.parametrize("form", FORMS[:2])
def test_scaled_weights_of_a_stack_of_layers(form):
    rng = np.random.default_rng(0)
    x, stack, scales = whole(rng, 7, 257), whole(rng, 3, 257, 257, dtype=np.int8), whole(rng, 3, 257)

    def layer(xp, x, w, scale):
        return xp.clip(xp.einsum(form, x, w.astype(np.float32) * scale), -3, 3)

    found, _ = jax.jit(lambda *xs: lax.scan(lambda x, p: (layer(jnp, x, *p), None), xs[0], xs[1:]))(
        x, stack, scales
    )
    for w, scale in zip(stack, scales):
        x = layer(np, x, w, scale)
    np.testing.assert_array_equal(found, x)


@pytest.mark.parametrize("form", FORMS[:2])
def test_doubles_keep_a_nan_to_its_own_column(form):
    rng = np.random.default_rng(0)
    x, w = whole(rng, 9, 515, dtype=np.float64), whole(rng, 515, 515, dtype=np.float64)
    w[514, 514] = np.nan
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jnp.einsum(form, x, w), np.einsum(form, x, w))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", FORMS[:2])
def test_only_a_small_batch_streams(form, target):
    w = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)
    few, many = (
        matmuls_of(lambda x, w: jnp.einsum(form, x, w), np.zeros((m, 512), np.float32), w, target=target)[0]
        for m in (8, 200)
    )
    assert (few.rhs, few.dims.sizes[0], streams_along_k(few.dims)) == ("streamed", 8, form == "mk,nk->mn")
    assert many.rhs != "streamed"


@pytest.mark.parametrize(("outputs", "streams"), [(8, True), (32, False)])
def test_a_narrow_layer_streams_only_until_it_fills_vectors(outputs, streams):
    rng = np.random.default_rng(0)
    x, w = whole(rng, 131, 1500), whole(rng, 1500, outputs)
    assert (matmuls_of(jnp.matmul, x, w)[0].rhs == "streamed") == streams
    np.testing.assert_array_equal(jnp.matmul(x, w), x @ w)
