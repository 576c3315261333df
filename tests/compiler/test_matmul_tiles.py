"""A product's tiles give the right answer, keep the threads busy, and repeat little."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import schedules_of

FORMS = ["mk,kn->mn", "km,kn->mn", "km,nk->mn", "bkm,bkn->bmn", "bmk,nk->bmn", "bkm,kn->bnm"]


@pytest.mark.parametrize("seed", range(2 * len(FORMS)))
def test_any_size_gives_numpys_answer(seed):
    rng = np.random.default_rng(seed)
    form, sizes = FORMS[seed % len(FORMS)], dict(zip("mkn", rng.integers(20, 460, 3)), b=3)
    shapes = [[sizes[x] for x in term] for term in form.replace("->", ",").split(",")]
    a, b, old = (rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes)
    expected = np.einsum(form, a, b, optimize=True)
    np.testing.assert_array_equal(jnp.einsum(form, a, b), expected)
    # A sum in place may not do a point twice, so its last tiles are short.
    add = jax.jit(lambda old: old + jnp.einsum(form, a, b), donate_argnums=0)
    np.testing.assert_array_equal(add(jnp.array(old)), old + expected)


@pytest.mark.parametrize("threads", [2, 3, 4])
@pytest.mark.parametrize("target", ["avx2", "avx512"])
def test_the_busiest_thread_does_little_more_than_its_share(target, threads):
    for size in np.random.default_rng(threads).integers(256, 900, 5).tolist():
        square = jax.ShapeDtypeStruct((size, size), np.float32)
        (kernel,) = schedules_of(jnp.matmul, square, square, target=target, threads=threads)
        share = math.ceil(kernel.grid.tiles / threads) * math.prod(
            x.size / x.extent for x in kernel.grid.tilings
        )
        assert share * threads < 1.15, str(kernel)
