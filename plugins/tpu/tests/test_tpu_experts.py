"""The expert-parallel layer, as plain JAX and through its kernel in interpret mode."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

from jax_tenon_tpu import expert_parallel_mlp

EXPERTS, HIDDEN, WIDTH, OUT, TOP = 8, 20, 36, 12, 3


@pytest.fixture(params=["plain", "kernel"])
def path(request, monkeypatch):
    monkeypatch.setenv("STANDIN_TPU", "7x" if request.param == "kernel" else "")
    return request.param


def one_device(platform=None):
    return Mesh(np.array(jax.devices(platform)[:1]), ("e",))


def make_layer(tokens, dtype=np.float32):
    rng = np.random.default_rng(tokens)
    shapes = {"up": (HIDDEN, WIDTH), "gate": (HIDDEN, WIDTH), "down": (WIDTH, OUT)}
    weights = {name: (rng.normal(size=(EXPERTS, *shape)) / 4).astype(dtype) for name, shape in shapes.items()}
    x, shares = rng.normal(size=(tokens, HIDDEN)).astype(dtype), rng.random((tokens, TOP), np.float32)
    return x, rng.integers(-1, EXPERTS + 1, (tokens, TOP), np.int32), shares, weights


def reference(x, choices, shares, weights, activation="silu"):
    """Every token through every expert."""
    weights = {
        name: w[0].astype(np.float32) * w[1][:, None] if isinstance(w, tuple) else w.astype(np.float32)
        for name, w in weights.items()
    }
    x, activate = x.astype(np.float32), getattr(jax.nn, activation)
    up = x @ weights["up"]
    middle = activate(x @ weights["gate"]) * up if "gate" in weights else activate(up)
    share = ((choices == np.arange(EXPERTS)[:, None, None]) * shares).sum(2, keepdims=True)
    return (share * (middle @ weights["down"])).sum(0)


def layer_on(mesh, axis_name="e", **options):
    def layer(x, choices, shares, weights):
        return expert_parallel_mlp(x, choices, shares, **weights, mesh=mesh, axis_name=axis_name, **options)

    return layer


def check_routings(layer, tokens):
    x, choices, shares, weights = make_layer(tokens)
    for routing in choices, np.full_like(choices, 5), np.full_like(choices, -1):
        expected = jax.jit(reference)(x, routing, shares, weights)
        np.testing.assert_allclose(layer(x, routing, shares, weights), expected, atol=5e-5)


def check_gradients(layer):
    x, choices, shares, weights = make_layer(9)

    def gradients(function):
        def loss(x, shares, weights):
            return jnp.sin(function(x, choices, shares, weights)).sum()

        return jax.jit(jax.grad(loss, (0, 1, 2)))(x, shares, weights)

    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=2e-4), *map(gradients, (layer, reference))
    )


@pytest.mark.parametrize("tokens", [0, 7])
def test_no_token_is_dropped(path, tokens):
    check_routings(layer_on(one_device("cpu")), tokens)


def test_gradients():
    check_gradients(layer_on(one_device("cpu")))


def test_the_kernel_is_used_only_for_a_tpu(path):
    program = str(jax.make_jaxpr(layer_on(one_device("cpu")))(*make_layer(7)))
    assert ("pallas_call" in program, "ragged_dot" in program) == (path == "kernel", path == "plain")


def test_ungated_fp8_experts_with_scales(path):
    activation = "gelu" if path == "kernel" else "relu"
    x, choices, shares, weights = make_layer(5, jnp.bfloat16)
    del weights["gate"]
    rng = np.random.default_rng(0)
    weights = {
        name: ((8 * w).astype(jnp.float8_e4m3fn), rng.uniform(0.05, 0.2, w.shape[::2]).astype(np.float32))
        for name, w in weights.items()
    }
    operands = x, choices.astype(np.uint8), shares, weights
    result = layer_on(one_device("cpu"), activation=activation)(*operands)
    assert result.dtype == jnp.bfloat16
    expected = jax.jit(reference, static_argnums=4)(*operands, activation)
    np.testing.assert_allclose(np.asarray(result, np.float32), expected, atol=0.02, rtol=0.01)


@pytest.mark.slow
def test_on_four_devices():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


def run_on_four_devices():
    line = Mesh(np.array(jax.devices()), ("e",))
    square = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)
    os.environ["STANDIN_TPU"] = ""
    check_routings(layer_on(line), 7)
    os.environ["STANDIN_TPU"] = "7x"
    check_routings(layer_on(square, ("b", "a")), 150)
    with jax.set_mesh(square):
        check_gradients(layer_on(square, "a"))
    text = jax.jit(layer_on(line)).lower(*make_layer(150)).as_text()
    assert (text.count("stablehlo.all_reduce"), text.count("all_to_all")) == (1, 0)
    with pytest.raises(ValueError, match="8 experts cannot be divided evenly over 3 devices"):
        layer_on(Mesh(np.array(jax.devices()[:3]), ("e",)))(*make_layer(2))


@pytest.mark.standin
@pytest.mark.parametrize("tokens", [7, 150])
def test_on_the_standin(tokens):
    check_routings(layer_on(one_device("tenon_tpu")), tokens)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros(HIDDEN)}, ValueError, r"`x` must be \[tokens, hidden\]"),
        ({"x": np.zeros((2, HIDDEN), int)}, TypeError, "`x` must be floating point"),
        ({"choices": np.zeros((3, TOP), int)}, ValueError, "for 2 tokens"),
        ({"choices": np.zeros((2, TOP))}, TypeError, "`choices` must be integers"),
        ({"routing_weights": np.zeros((2, 1))}, ValueError, "like `choices`"),
        ({"up": np.zeros((EXPERTS, 1, WIDTH))}, ValueError, r"`up` must be \[experts, 20, width\]"),
        ({"down": np.zeros((EXPERTS, 1, OUT))}, ValueError, r"`down` must be \[8, 36, out\]"),
        ({"gate": np.zeros((EXPERTS, HIDDEN, 1))}, ValueError, "`gate` must have the shape of `up`"),
        ({"down": (np.zeros((EXPERTS, WIDTH, OUT)), np.zeros(OUT))}, ValueError, "scales of `down`"),
        ({"down": None}, TypeError, "`down` must be an array"),
        ({"axis_name": "model"}, ValueError, "must name axes of the mesh"),
        ({"activation": "softmax"}, ValueError, "silu, gelu, relu"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    x, choices, shares, weights = make_layer(2)
    good = {"x": x, "choices": choices, "routing_weights": shares, "axis_name": "e", **weights}
    with pytest.raises(error, match=message):
        expert_parallel_mlp(**good | change, mesh=one_device("cpu"))


if __name__ == "__main__":
    run_on_four_devices()
