"""Trains a small Llama-style model twice, in bfloat16 and in MXFP4, and plots both losses.

python examples/train_mxfp4.py [--steps 600] [--seed 0] [--plot losses.svg]

The text is the manual that comes with Python, read as bytes.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
from matplotlib.figure import Figure

import llama
from jax_tenon import mxfp4_matmul

LAYERS, HEADS, HEAD_SIZE, HIDDEN, VOCABULARY = 2, 4, 32, 256, 256
WIDTH = HEADS * HEAD_SIZE
BATCH, LENGTH = 8, 64
LEARNING_RATE = 3e-3
TOLERANCE = 0.05
STEPS_PER_POINT = 10
PRODUCTS: dict[str, Callable[..., jax.Array]] = {"bfloat16": jnp.matmul, "MXFP4": mxfp4_matmul}


@dataclasses.dataclass(frozen=True)
class Learner(llama.Model):
    """Reads whole batches with no cache. `multiply` does every linear map but the last."""

    multiply: Callable[[jax.Array, jax.Array], jax.Array]

    def linear(self, x: jax.Array, matrix: jax.Array) -> jax.Array:
        return self.multiply(x.astype(jnp.bfloat16), matrix.astype(jnp.bfloat16)).astype(jnp.float32)

    def block(self, x: jax.Array, layer: llama.Weights) -> tuple[jax.Array, None]:
        projected = self.linear(self.norm(x, layer["input_layernorm"]), layer["self_attn.qkv_proj"])
        queries, keys, values = projected.reshape(*x.shape[:2], 3, HEADS, HEAD_SIZE).transpose(2, 0, 3, 1, 4)
        queries, keys = (self.rotate(heads, jnp.arange(LENGTH)) for heads in (queries, keys))
        scores = jnp.where(jnp.tri(LENGTH, dtype=bool), queries @ keys.mT * HEAD_SIZE**-0.5, -jnp.inf)
        mixed = (jax.nn.softmax(scores) @ values).swapaxes(1, 2).reshape(x.shape)
        x += self.linear(mixed, layer["self_attn.o_proj"])
        return x + self.feed_forward(layer, self.norm(x, layer["post_attention_layernorm"])), None

    def loss(self, weights: dict[str, Any], windows: jax.Array) -> jax.Array:
        x, _ = jax.lax.scan(self.block, weights["embedding"][windows[:, :-1]], weights["layers"])
        logits = self.norm(x, weights["norm"]) @ weights["head"]
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]))


class Run(NamedTuple):
    training_losses: np.ndarray
    final_loss: float  # on text that it never trained on


def initial_weights(random: np.random.Generator) -> dict[str, Any]:
    def normal(*shape: int) -> np.ndarray:
        return random.normal(0, 0.04, shape).astype(np.float32)

    layers = {
        "input_layernorm": np.ones((LAYERS, WIDTH), np.float32),
        "self_attn.qkv_proj": normal(LAYERS, WIDTH, 3 * WIDTH),
        "self_attn.o_proj": normal(LAYERS, WIDTH, WIDTH),
        "post_attention_layernorm": np.ones((LAYERS, WIDTH), np.float32),
        "mlp.gate_proj": normal(LAYERS, WIDTH, HIDDEN),
        "mlp.up_proj": normal(LAYERS, WIDTH, HIDDEN),
        "mlp.down_proj": normal(LAYERS, HIDDEN, WIDTH),
    }
    ends = {"embedding": normal(VOCABULARY, WIDTH), "head": normal(WIDTH, VOCABULARY)}
    return {**ends, "layers": layers, "norm": np.ones(WIDTH, np.float32)}


def batches(random: np.random.Generator, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Windows of text for each step, and others that are held out."""
    # The topics quote each other, and a held-out paragraph must not be trained on under another name.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = np.frombuffer("\n\n".join(paragraphs).encode(), np.uint8).astype(np.int32)
    windows = random.permutation(text[: len(text) - len(text) % (LENGTH + 1)].reshape(-1, LENGTH + 1))
    held_out, rest = np.split(windows, [32 * BATCH])
    return np.resize(rest, (steps, BATCH, LENGTH + 1)), held_out.reshape(-1, BATCH, LENGTH + 1)


def train(multiply: Callable[..., jax.Array], steps: int, seed: int) -> Run:
    random = np.random.default_rng(seed)
    weights, (training, held_out) = initial_weights(random), batches(random, steps)
    model = Learner(LAYERS, HEADS, HEAD_SIZE, LENGTH, 1e4, 1e-5, llama.Style(layout="in_out"), multiply)
    schedule = optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, steps // 10, steps)
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.95))

    def step(carry: tuple[Any, Any], windows: jax.Array) -> tuple[tuple[Any, Any], jax.Array]:
        weights, state = carry
        loss, gradients = jax.value_and_grad(model.loss)(weights, windows)
        updates, state = optimiser.update(gradients, state, weights)
        return (optax.apply_updates(weights, updates), state), loss

    @jax.jit
    def run(weights: dict[str, Any], training: jax.Array, held_out: jax.Array) -> tuple[jax.Array, jax.Array]:
        (trained, _), losses = jax.lax.scan(step, (weights, optimiser.init(weights)), training)
        return losses, jax.lax.map(lambda windows: model.loss(trained, windows), held_out).mean()

    losses, final_loss = run(weights, training, held_out)
    return Run(np.asarray(losses), float(final_loss))


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, (losses, final_loss) in runs.items():
        points = len(losses) // STEPS_PER_POINT
        means = losses[: points * STEPS_PER_POINT].reshape(points, -1).mean(1)
        axes.plot(np.arange(1, points + 1) * STEPS_PER_POINT, means, label=f"{name}: {final_loss:.3f}")
    axes.set(xlabel="Step", ylabel="Training loss, nats per byte")
    axes.legend(title="Final held-out loss", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("build/mxfp4.svg"), help="default: %(default)s")
    options = parser.parse_args()
    if options.steps < STEPS_PER_POINT or options.seed < 0:
        parser.error(f"--steps must be at least {STEPS_PER_POINT}, and --seed at least 0")
    print(f"Training for {options.steps} steps on {jax.devices()[0].client.platform_version}")
    runs = {}
    for name, multiply in PRODUCTS.items():
        start = time.perf_counter()
        runs[name] = train(multiply, options.steps, options.seed)
        print(f"{name:>8}: final loss {runs[name].final_loss:.3f} in {time.perf_counter() - start:.0f} s")
    plot(runs, options.plot)
    gap = runs["MXFP4"].final_loss / runs["bfloat16"].final_loss - 1
    print(f"Drew {options.plot}. MXFP4's loss is {gap:+.1%} from bfloat16's.")
    if not abs(gap) <= TOLERANCE:
        sys.exit(f"That is not within {TOLERANCE:.0%}.")
    print(f"That is within {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
