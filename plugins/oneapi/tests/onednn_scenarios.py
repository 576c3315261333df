"""What test_onednn.py runs, each in a process of its own, since a process looks for oneDNN once."""

import os
import pickle
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable
from oneapi_driver import Gpu

from jax_tenon import codegen
from jax_tenon.runtime.driver import DriverError
from jax_tenon.tools.explain.capture import capture
from jax_tenon_oneapi.onednn_descriptor import encode

GPU, STOCK = jax.devices("tenon_oneapi")[0], jax.devices("cpu")[0]
PRODUCT = codegen.MatrixProduct(1, 2, 2, 2, *["float32"] * 3)
RANDOM = np.random.default_rng(0)


def numbers(shape, dtype=np.float32):
    """Whole and small, so that every order of summing gives the same bits."""
    return RANDOM.integers(-8, 9, shape).astype(dtype)


def verdicts(function, *arguments, run=True):
    """What oneDNN said of each op, once the result has been compared with stock JAX's."""
    placed = jax.device_put(arguments, GPU)
    with capture() as programs:
        compiled = jax.jit(lambda *x: function(*x)).lower(*placed).compile()
    if run:
        expected = jax.jit(function)(*jax.device_put(arguments, STOCK))
        np.testing.assert_array_equal(np.asarray(compiled(*placed)), np.asarray(expected), strict=True)
    (program,) = programs.values()
    said = [verdict for offer in program.offers for verdict in offer.verdicts]
    assert ("onednn_" in compiled.as_text()) == any(verdict.chosen for verdict in said)
    return said


def taken(function, *arguments):
    said = verdicts(function, *arguments)
    assert said and all(verdict.chosen for verdict in said), said


def declined(reason, function, *arguments, run=True):
    (verdict,) = verdicts(function, *arguments, run=run)
    assert not verdict.chosen and reason in verdict.reason, verdict


def convolve(x, kernel, strides=None, padding="VALID", **options):
    space = "XYZW"[: x.ndim - 2]
    layouts = f"N{space}C", f"{space}IO", f"N{space}C"
    strides = strides or (1,) * len(space)
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layouts, **options)


def products():
    for subscripts in ("mk,kn->mn", "km,kn->mn", "bmk,bnk->bmn", "bkm,bnk->bmn", "mk,k->m", "k,k->"):
        sizes = dict(zip("bmkn", RANDOM.integers(2, 40, 4), strict=True))
        shapes = [[sizes[c] for c in term] for term in subscripts.split("->")[0].split(",")]
        taken(partial(jnp.einsum, subscripts), *map(numbers, shapes))
    product = partial(jnp.dot, preferred_element_type=jnp.int32)
    taken(product, numbers((5, 67), np.int8), numbers((67, 19), np.int8))
    # The test's process allows oneDNN to round float32 to bfloat16.
    taken(jnp.dot, np.full((64, 64), 1 + 2**-20, np.float32), np.eye(64, dtype=np.float32))
    for dtype in jnp.bfloat16, jnp.float16:
        for result in dtype, jnp.float32:
            product = partial(jnp.einsum, "bmk,bnk->bmn", preferred_element_type=result)
            (verdict,) = verdicts(product, numbers((2, 9, 300), dtype), numbers((2, 17, 300), dtype))
            assert verdict.chosen or "plan the product: unimplemented" in verdict.reason, verdict


def convolutions():
    for trial in range(18):
        rank, groups = 1 + trial % 3, int(RANDOM.integers(1, 4))
        taps, strides, dilation = RANDOM.integers(1, 4, (3, rank)).tolist()
        inputs, outputs = RANDOM.integers(1, 5, 2)
        dtype, result = (np.int8, jnp.int32) if trial % 4 == 3 else (np.float32, jnp.float32)
        function = partial(
            convolve,
            strides=strides,
            padding=RANDOM.integers(0, 4, (rank, 2)).tolist(),
            rhs_dilation=dilation,
            feature_group_count=groups,
            preferred_element_type=result,
        )
        x = numbers((2, *RANDOM.integers(7, 11, rank), inputs * groups), dtype)
        taken(function, x, numbers((*taps, inputs, outputs * groups), dtype))


def among_generated_kernels():
    def layers(x, weights):
        return lax.fori_loop(0, 3, lambda _, x: jnp.clip(x @ weights, -8, 8), x)

    def kernel_gradient(x, kernel):  # a convolution with batch groups, and other layouts
        return jax.grad(lambda k: (convolve(x, k, feature_group_count=2) ** 2).sum())(kernel)

    taken(layers, numbers((9, 20)), numbers((20, 20)))
    taken(kernel_gradient, numbers((2, 6, 4)), numbers((3, 2, 6)))
    x, kernel = numbers((1, 6, 2)), numbers((2, 2, 3))
    declined("dilate the input", partial(convolve, padding=[(1, 1)], lhs_dilation=(2,)), x, kernel)
    declined("negative padding", partial(convolve, padding=[(-1, 0)]), x, kernel)
    declined("spatial axes", convolve, numbers((1,) * 6), numbers((1,) * 6), run=False)
    declined("into int8", jnp.dot, numbers((3, 40), np.int8), numbers((40, 3), np.int8))
    deep = np.full(1041, 127, np.int8)  # float32 cannot hold the sum
    declined("more than 1024", partial(jnp.dot, preferred_element_type=jnp.int32), deep, deep)
    with jax.enable_x64():  # only the engine knows that it has none
        declined("unimplemented", jnp.dot, numbers((3, 4), np.float64), numbers((4, 5), np.float64))


def default_choice():
    square = numbers((256, 256))
    taken(jnp.dot, square, square)
    declined("little work", jnp.dot, square[:255], square, run=False)
    declined("side under 16", jnp.dot, square[:8], square, run=False)
    declined("TENON_ONEAPI_GEMM=onednn", jnp.dot, *[square.astype(jnp.bfloat16)] * 2, run=False)


def save(path):
    x = jax.device_put(np.ones((256, 256), np.float32), GPU)
    compiled = jax.jit(jnp.dot).lower(x, x).compile()
    assert "onednn_" in compiled.as_text()
    Path(path).write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))


def load(path):
    saved = pickle.loads(Path(path).read_bytes())
    compiled = serialize_executable.deserialize_and_load(*saved, GPU.client, [GPU])
    x = jax.device_put(np.ones((256, 256), np.float32), GPU)
    np.testing.assert_array_equal(compiled(x, x), np.full((256, 256), 256))
    assert "onednn_" not in compiled.as_text()


def wrong_launches():
    shapes = (1, 9, 9, 3), (3, 3, 3, 5), (1, 7, 7, 5)
    convolution = codegen.Convolution(*shapes, *["float32"] * 3, (1, 1), ((0, 0),) * 2, (1, 1), (1, 1))
    with Gpu() as driver:
        with pytest.raises(DriverError, match="needs more scratch memory"):
            driver.load(encode(convolution, "k", 0))
        with pytest.raises(DriverError, match="plan the convolution: invalid_arguments"):
            driver.load(encode(replace(convolution, strides=(2, 2)), "k", 0))
        with pytest.raises(DriverError, match="takes 4 arguments, not 1"):
            driver.start(driver.load(encode(PRODUCT, "k", 2**20)), "k", [driver.allocate(64)])


def absent():
    assert not verdicts(jnp.dot, numbers((2, 2)), numbers((2, 2)), run=False)
    with Gpu() as driver, pytest.raises(DriverError, match="to use oneDNN, but it is not installed"):
        driver.load(encode(PRODUCT, "k", 0))
    os.environ["TENON_ONEAPI_GEMM"] = "onednn"
    with pytest.raises(jax.errors.JaxRuntimeError, match="oneDNN was asked for, but it is not installed"):
        verdicts(jnp.dot, numbers((3, 3)), numbers((3, 3)))


def other_runtime():
    declined("not built with ONEDNN_GPU_RUNTIME=ZE", jnp.dot, numbers((2, 2)), numbers((2, 2)))


if __name__ == "__main__":
    assert "tenon" not in STOCK.client.platform_version
    for scenario in sys.argv[1].split(","):
        name, *arguments = scenario.split("=", 1)
        globals()[name](*arguments)
