"""Packed weights are kept from run to run, and never outlive the values that they were made from."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

RUNS = 5  # some before the panels are kept, one that fills them, and some after


def integers(seed, *shape):
    """Their sums are exact, in any order."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def in_use():
    return jax.devices()[0].memory_stats()["bytes_in_use"]


def assert_every_run(function, arguments, expected):
    for _ in range(RUNS):
        np.testing.assert_array_equal(function(*arguments), expected)


def kept_bytes(function, *arguments):
    function(*arguments).block_until_ready()
    before = in_use()
    for _ in range(RUNS):
        function(*arguments).block_until_ready()
    return in_use() - before


@pytest.mark.parametrize("seed", range(12))
def test_kept_panels_give_the_right_product(seed):
    generator = np.random.default_rng(seed)
    m, n, k = (int(generator.integers(*bounds)) for bounds in ((40, 300), (130, 1100), (130, 1300)))
    batch = [(), (3,)][seed % 2]
    x, w = integers(seed, *batch, m, k), integers(seed + 99, *batch[: seed % 4 // 2], k, n)
    function, given = (lambda x, w: x @ w), w
    if seed % 3 == 1:
        function, given = (lambda x, w: jnp.maximum(x @ w.mT, -1e9)), w.swapaxes(-1, -2).copy()
    assert_every_run(jax.jit(function), (jnp.array(x), jnp.array(given)), x @ w)


def test_fused_layers_convolutions_and_constants():
    x, v, w = integers(0, 512, 200), integers(1, 200, 520), integers(2, 520, 200)
    layers = jax.jit(lambda x, v: jnp.sign(x @ v) @ w)
    assert_every_run(layers, (jnp.array(x), jnp.array(v)), np.sign(x @ v) @ w)

    image, kernel = integers(3, 1, 14, 14, 64), integers(4, 3, 3, 64, 200)
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (1, 2))
    axes = "NHWC", "HWIO", "NHWC"
    convolve = jax.jit(lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, axes))
    expected = np.einsum("nhwcij,ijco->nhwo", windows, kernel)
    assert_every_run(convolve, (jnp.array(image), jnp.array(kernel)), expected)


def test_only_unchanged_and_unshared_weights_take_memory():
    x, w = jnp.array(integers(0, 100, 1024)), jnp.array(integers(1, 1024, 1024))
    shared = jnp.array(integers(1, 1024, 1024))
    np.asarray(shared)
    assert w.nbytes <= kept_bytes(jax.jit(lambda x, w: x @ w), x, w) <= 1.5 * w.nbytes
    assert kept_bytes(jax.jit(lambda x, w: x @ w), x, shared) < w.nbytes / 2
    assert kept_bytes(jax.jit(lambda x, w: x @ w), x, w.astype(jnp.bfloat16)) < w.nbytes / 2


def test_weights_that_change_in_place_are_packed_again():
    x, w = integers(0, 100, 512), integers(1, 512, 512)
    multiply, negate = jax.jit(jnp.matmul), jax.jit(jnp.negative, donate_argnums=0)
    rows, weights = jnp.array(x), jnp.array(w)
    assert_every_run(multiply, (rows, weights), x @ w)

    weights = negate(weights)
    assert_every_run(multiply, (rows, weights), -x @ w)

    for value in (0, 1):  # as a DLPack consumer may
        pointer = ctypes.cast(weights.unsafe_buffer_pointer(), ctypes.POINTER(ctypes.c_float))
        np.ctypeslib.as_array(pointer, w.shape)[:] = value
        assert_every_run(multiply, (rows, weights), x @ np.full_like(w, value))


def test_a_loop_keeps_panels_only_for_its_own_weights():
    x = integers(0, 96, 512)
    loop = jax.jit(lambda x, w: lax.fori_loop(0, 12, lambda _, x: jnp.sign(x @ w), x))
    for seed in range(3):
        w, expected = integers(seed, 512, 512), x
        for _ in range(12):
            expected = np.sign(expected @ w)
        np.testing.assert_array_equal(loop(x, jnp.array(w)), expected)


def test_threads_share_the_panels_or_bring_their_own_weights():
    x, weights = integers(0, 64, 600), [integers(seed, 600, 700) for seed in (1, 2)]
    multiply, rows, given = jax.jit(jnp.matmul), jnp.array(x), list(map(jnp.array, weights))
    turns = [i // 10 % 2 for i in range(80)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: np.asarray(multiply(rows, given[i])), turns))
    for i, result in zip(turns, results, strict=True):
        np.testing.assert_array_equal(result, x @ weights[i])
