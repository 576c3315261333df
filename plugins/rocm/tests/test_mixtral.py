"""A Mixtral layer in plain JAX: small on the stand-in, and at its true size through the compiler alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flydsl_cases import run_on_gpu, taken_by_flydsl
from jax import lax
from ml_dtypes import bfloat16

from jax_tenon.codegen import GroupedProduct
from jax_tenon.compiler import compilation as compiler
from jax_tenon.compiler.frontend.module import read_program
from jax_tenon.jax_bridge import lowerings
from jax_tenon.tuning import Worker
from jax_tenon_rocm import RocmBackend, code_object
from jax_tenon_rocm.chips import MI300X, MI355X

EXPERTS, CHOSEN = 8, 2


def layer(x, gain, router, gate, up, down):
    wide = x.astype(jnp.float32)
    normal = (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(x.dtype) * gain
    scores, experts = lax.top_k(jnp.dot(normal, router, preferred_element_type=jnp.float32), CHOSEN)
    order = jnp.argsort(experts.ravel())
    sizes = jnp.bincount(experts.ravel(), length=EXPERTS)
    routed = normal[order // CHOSEN]
    hidden = jax.nn.silu(lax.ragged_dot(routed, gate, sizes)) * lax.ragged_dot(routed, up, sizes)
    outputs = lax.ragged_dot(hidden, down, sizes)[jnp.argsort(order)].reshape(len(x), CHOSEN, -1)
    return x + jnp.sum(outputs * jax.nn.softmax(scores)[..., None], 1).astype(x.dtype)


def shapes(tokens, hidden, width):
    inward = EXPERTS, hidden, width
    return (tokens, hidden), (hidden,), (hidden, EXPERTS), inward, inward, (EXPERTS, width, hidden)


def on_stock(arguments):
    assert "tenon" not in jax.devices()[0].client.platform_version
    return np.asarray(jax.jit(layer)(*arguments))


@pytest.fixture(scope="module")
def small():
    random = np.random.default_rng(0)
    x, gain, *weights = (random.normal(size=shape) for shape in shapes(75, 128, 448))
    router, *weights = (w / np.sqrt(w.shape[-2]) for w in weights)
    x[:, 0], gain[0], router[0, 1], router[0, 5] = 3, 1, -9, 1  # expert 1 gets no token, and 5 nearly all
    arguments = [array.astype(bfloat16) for array in (x, gain, router, *weights)]
    with Worker({"JAX_PLATFORMS": "cpu"}) as stock:
        return arguments, stock.call(on_stock, arguments)


@pytest.mark.standin
@pytest.mark.parametrize("chip", [MI300X, MI355X], ids=lambda chip: chip.name)
def test_a_small_layer_runs_on_the_grouped_kernel_and_agrees_with_stock(chip, small):
    arguments, expected = small
    with Worker({"STANDIN_CHIP": chip.name}) as gpu:
        (result,), taken = gpu.call(run_on_gpu, layer, [arguments])
    assert [type(pattern) for pattern in taken] == [GroupedProduct] * 3
    np.testing.assert_allclose(result.astype("f"), expected.astype("f"), rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize(("chip", "tokens"), [(MI300X, 1), (MI300X, 8192), (MI355X, 100), (MI355X, 8192)])
def test_every_kernel_of_the_true_layer_fits_the_chip(chip, tokens, monkeypatch):
    monkeypatch.setenv("TENON_AITER", "off")
    arguments = [jax.ShapeDtypeStruct(shape, bfloat16) for shape in shapes(tokens, 4096, 14336)]
    monkeypatch.setattr(lowerings, "_is_for_tenon", lambda _: True)  # as if the device were here
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("tenon.ragged_dot")]
    export = jax.export.export(jax.jit(layer), platforms=["tenon_rocm"], disabled_checks=unchecked)
    code = export(*arguments).mlir_module_serialized
    decisions = compiler.Decisions()
    program = compiler.build_program(read_program(code), RocmBackend().code_generator(chip.target), decisions)
    assert sum(isinstance(pattern, GroupedProduct) for pattern in taken_by_flydsl(decisions.offers)) == 3
    kernels = {name: facts for code in program.objects for name, facts in code_object.kernels(code).items()}
    assert {name.startswith("flydsl_") for name in kernels} == {True, False}
    for name, facts in kernels.items():
        assert (facts.spills, facts.private_bytes) == (0, 0), name
        assert facts.shared_bytes <= chip.shared_bytes, name
