"""Ordinary JAX through the shipped forwarding: run on the stand-in, and compiled by libtpu."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from jax_tenon.tools.explain.rewrites import watch_rewrites

pytestmark = pytest.mark.standin


def normal(seed, *shape):
    return (np.random.default_rng(seed).standard_normal(shape) / shape[-2] ** 0.5).astype(np.float32)


def run_both(function, *arguments):
    """Compares the stand-in with stock, and returns what `tenon explain` would print."""
    with watch_rewrites() as rewrites:
        actual = jax.jit(function)(*arguments)
    expected = jax.jit(function)(*jax.device_put(arguments, jax.devices("cpu")[0]))
    assert actual.device.client is not expected.device.client
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())
    return "\n".join(rewrites.lines())


def test_layers_in_a_scan():
    def block(x, weights):
        up, down = weights
        return x + nn.gelu(nn.standardize(x) @ up, approximate=False) @ down, None

    arguments = normal(0, 2, 19, 24), normal(1, 3, 24, 200), normal(2, 3, 200, 24)
    assert "1 of 1" in run_both(lambda x, *stacks: lax.scan(block, x, stacks)[0], *arguments)


@pytest.mark.parametrize("choices", [[0, 1, 3], [2]])
def test_a_mixture_of_experts(choices):
    def layer(x, chosen, gate, up, down):
        order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=4)
        rows = x[order]
        inner = nn.silu(lax.ragged_dot(rows, gate, sizes)) * lax.ragged_dot(rows, up, sizes)
        return jnp.zeros_like(x).at[order].set(lax.ragged_dot(inner, down, sizes))

    chosen = np.random.default_rng(0).choice(choices, 37).astype(np.int32)
    weights = normal(1, 4, 20, 150), normal(2, 4, 20, 150), normal(3, 4, 150, 20)
    assert "Rewritten: gated MLP of 4 experts" in run_both(layer, normal(0, 37, 20), chosen, *weights)


def test_gradients_stay_right():
    def loss(up, x, down):
        return jnp.square(jnp.tanh(x @ up) @ down).sum()

    def of_both_weights(*arguments):
        up, down = jax.grad(loss, (0, 2))(*arguments)
        return jnp.stack([up, down.T])

    arguments = normal(0, 8, 150), normal(1, 20, 8), normal(2, 150, 8)
    assert "for a gradient" in run_both(of_both_weights, *arguments)
    # With `down` fixed, its product and the transposed one after it are an MLP of their own.
    assert "Rewritten: MLP, f32[20, 150] -> [20, 8] -> [20, 150]" in run_both(jax.grad(loss), *arguments)


SCRIPT = """
import jax, numpy as np
x, up, down = (np.ones(shape, np.float32) for shape in ((20, 8), (8, 150), (150, 8)))
for activation in (jax.nn.relu, jax.nn.softmax):
    jax.jit(lambda x, up, down: activation(x @ up) @ down)(x, up, down)
"""


def test_explain_says_what_matched_and_why_not(tmp_path):
    (tmp_path / "model.py").write_text(SCRIPT)
    command = [Path(sys.executable).with_name("tenon"), "explain", "model.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    for text in (done.stderr, (tmp_path / "model.explain.html").read_text()):
        for words in ("1 of 2 candidates", "bytes unfused", "`reduce` between the products", "model.py:5"):
            assert words in text


FOR_LIBTPU = """
import os, jax, jax.numpy as jnp, libtpu, numpy as np
from jax import lax, nn
from jax.experimental.topologies import get_topology_desc

os.environ["TPU_LIBRARY_PATH"] = libtpu.get_library_path()

def every_op(h):
    smooth = nn.gelu(h, approximate=False) + nn.gelu(h) + nn.elu(h) + nn.mish(h) + lax.erf(h)
    return smooth + jnp.clip(h, -7, 7) * ((h > 0) & ~(h > 3)) + lax.rsqrt(1 + jnp.sqrt(jnp.log(2 + h * h)))

@jax.jit
def block(x, up, down):
    return every_op(nn.standardize(x) @ up) @ down

def experts(x, ups, downs, sizes):
    inner = nn.silu(lax.ragged_dot(x, ups, sizes)) * lax.ragged_dot(x, -ups, sizes)
    return lax.psum(lax.ragged_dot(inner, downs, sizes), "experts")

def on_one(x, up, down, ups, downs):
    x = lax.fori_loop(0, 3, lambda _, x: block(x, up, down), x)
    x = nn.relu(nn.standardize(x) @ down.T) @ up.T
    return lax.scan(lambda x, w: (nn.relu(x @ w[0]) @ w[1], None), x, (ups, downs))[0]

for topology in ("tpu7x:2x2x1", "v6e:2x2", "v5e:2x2"):
    devices = get_topology_desc(topology, "tenon_tpu").devices
    mesh, split = jax.sharding.Mesh(np.array(devices), ("experts",)), jax.P("experts")
    single = jax.sharding.make_single_device_sharding(devices[0])
    shapes = (48, 256), (256, 384), (384, 256), (16, 256, 384), (16, 384, 256)
    arguments = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=single) for shape in shapes]
    text = jax.jit(on_one).lower(*arguments).compile().as_text()

    specs = jax.P(), split, split, split
    types = *((shapes[i], jnp.bfloat16) for i in (0, 3, 4)), ((16,), jnp.int32)
    arguments = [jax.ShapeDtypeStruct(*x, sharding=jax.NamedSharding(mesh, s)) for x, s in zip(types, specs)]
    sharded = jax.shard_map(experts, mesh=mesh, in_specs=specs, out_specs=jax.P())
    texts = text, jax.jit(sharded).lower(*arguments).compile().as_text()
    print([(x.count('custom_call_target="tpu_custom_call"'), x.count(" convolution(")) for x in texts])
"""


@pytest.mark.libtpu
def test_libtpu_compiles_kernels_in_a_loop_a_call_and_a_shard_map(monkeypatch):
    monkeypatch.delenv("STANDIN_TPU")
    wrapper = Path(__file__).parents[1] / "tools/with-libtpu"
    done = subprocess.run([wrapper, "python", "-c", FOR_LIBTPU], capture_output=True, text=True)
    assert done.stdout == "[(3, 0), (1, 0)]\n" * 3, done.stderr
