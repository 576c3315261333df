"""A small transformer's training step: data parallel over "data", tensor parallel over "model"."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec


@dataclass(frozen=True)
class Sizes:
    batch: int = 4
    length: int = 8
    width: int = 16
    heads: int = 4
    hidden: int = 32
    words: int = 24
    layers: int = 2


SMALL = Sizes()
SPECS = {
    "embedding": PartitionSpec(),
    "qkv": PartitionSpec(None, None, None, "model"),
    "out": PartitionSpec(None, "model"),
    "up": PartitionSpec(None, None, "model"),
    "down": PartitionSpec(None, "model"),
    "head": PartitionSpec(None, "model"),
}


def mesh_of(devices, data, model):
    return jax.sharding.Mesh(np.array(devices[: data * model]).reshape(data, model), ("data", "model"))


def inputs(mesh, sizes=SMALL):
    """Weights and tokens, the same on every mesh. Each process places only its own shards."""
    random, s = np.random.default_rng(0), sizes
    shapes = {
        "embedding": (s.words, s.width),
        "qkv": (s.layers, 3, s.width, s.heads, s.width // s.heads),
        "out": (s.layers, s.heads, s.width // s.heads, s.width),
        "up": (s.layers, s.width, s.hidden),
        "down": (s.layers, s.hidden, s.width),
        "head": (s.width, s.words),
    }

    def placed(x, spec):
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)

    weights = {
        name: placed(random.standard_normal(shape, np.float32) * s.width**-0.5, SPECS[name])
        for name, shape in shapes.items()
    }
    tokens = random.integers(s.words, size=(s.batch, s.length + 1), dtype=np.int32)
    return weights, placed(tokens, PartitionSpec("data"))


def _normalised(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def _layer(x, w):
    q, k, v = jnp.einsum("btd,cdhe->cbhte", _normalised(x), w["qkv"])
    scores = jnp.einsum("bhte,bhse->bhts", q, k) * q.shape[-1] ** -0.5
    attention = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e30))
    x = x + jnp.einsum("bhte,hed->btd", attention @ v, w["out"])
    return x + jax.nn.gelu(_normalised(x) @ w["up"]) @ w["down"], None


def loss(weights, tokens):
    layers = {name: weights[name] for name in ("qkv", "out", "up", "down")}
    x, _ = jax.lax.scan(_layer, weights["embedding"][tokens[:, :-1]], layers)
    scores = jax.nn.log_softmax(_normalised(x) @ weights["head"])
    return -jnp.mean(jnp.sum(scores * jax.nn.one_hot(tokens[:, 1:], scores.shape[-1]), -1))


def training_step(mesh, rate=0.1):
    """A function of weights and tokens that gives the loss, the gradients and the next weights."""

    def step(weights, tokens):
        value, gradients = jax.value_and_grad(loss)(weights, tokens)
        return value, gradients, jax.tree.map(lambda w, g: w - rate * g, weights, gradients)

    shardings = {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}
    return jax.jit(step, out_shardings=(NamedSharding(mesh, PartitionSpec()), shardings, shardings))
