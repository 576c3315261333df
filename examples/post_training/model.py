"""A Llama-style model in Flax, with a LoRA adapter on every matrix of every block.

A row holds one prompt and several answers to it, so the prompt is read once for all of them: the labels
of a text, the two sides of a preference, or a group of rollouts. Prompts are padded on the left. After the
prompt come the first tokens of all answers, then their second tokens, and so on.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import llama

PAD = -1
RANK = 8
Arrays = dict[str, np.ndarray]  # named and laid out as Hugging Face stores them
Array = jax.Array | np.ndarray


class Batch(NamedTuple):
    prompts: Array  # [rows, tokens]
    answers: Array  # [rows, answers, tokens]

    def rows(self, chosen: np.ndarray) -> Batch:
        return Batch(self.prompts[chosen], self.answers[chosen])


def padded(sequences: Sequence[Sequence[int]], left: bool = False) -> np.ndarray:
    width = max(map(len, sequences))
    fills = ([PAD] * (width - len(tokens)) for tokens in sequences)
    return np.array([[*f, *t] if left else [*t, *f] for f, t in zip(fills, sequences)], np.int32)


def arrange(prompts: Array, answers: int, length: int) -> tuple[jax.Array, jax.Array]:
    """The position of each slot of a row, and which slots each one sees: [rows, slots, slots]."""
    width, later = prompts.shape[1], np.arange(answers * (length - 1))  # an answer's last token is not read
    positions = np.concatenate([np.arange(width), width + later // answers])
    owner = np.concatenate([np.full(width, -1), later % answers])
    visible = (positions <= positions[:, None]) & ((owner == -1) | (owner == owner[:, None]))
    real = jnp.pad(prompts != PAD, ((0, 0), (0, len(later))), constant_values=True)
    return jnp.asarray(positions), visible & real[:, None]


@functools.partial(jax.checkpoint, prevent_cse=False)  # cheaper to compute again than to keep
def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


class Adapted(nnx.Module):
    def __init__(self, matrix: np.ndarray, random: np.random.Generator) -> None:
        outputs, inputs = matrix.shape
        self.matrix = nnx.Param(np.ascontiguousarray(matrix.T))  # sampling reads this order faster
        self.down = nnx.LoRAParam(random.normal(0, inputs**-0.5, (RANK, inputs)).astype(np.float32))
        self.up = nnx.LoRAParam(np.zeros((RANK, outputs), np.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.asarray(x @ self.matrix[...] + x @ self.down[...].T @ self.up[...])


class Block(nnx.Module):
    def __init__(self, arrays: Arrays, random: np.random.Generator) -> None:
        self.norms = nnx.Dict({name: nnx.Param(a) for name, a in arrays.items() if a.ndim == 1})
        self.maps = nnx.Dict({name: Adapted(a, random) for name, a in sorted(arrays.items()) if a.ndim == 2})


class Policy(nnx.Module):
    def __init__(self, shape: llama.Model, arrays: Arrays, seed: int) -> None:
        random, blocks = np.random.default_rng(seed), []
        for index in range(shape.layers):
            prefix = f"model.layers.{index}."
            layer = {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
            blocks.append(Block(layer, random))
        self.shape = shape
        self.blocks = jax.tree.map(lambda *parts: np.stack(parts), *blocks)
        self.embedding = nnx.Param(np.ascontiguousarray(arrays[llama.EMBEDDING].T))  # also the head
        self.norm = nnx.Param(arrays["model.norm"])

    def read(
        self,
        tokens: Array,
        positions: jax.Array,
        visible: jax.Array,
        cache: llama.Cache | None = None,
        start: jax.Array | int = 0,
    ) -> tuple[jax.Array, llama.Cache | None]:
        """The last hidden states. A cache, [layers, rows, heads, slots, size], is written from `start`."""
        shape, (rows, count) = self.shape, tokens.shape

        def layer(
            x: jax.Array, own: tuple[Block, llama.Cache | None]
        ) -> tuple[jax.Array, llama.Cache | None]:
            block, past = own
            h = shape.norm(x, block.norms["input_layernorm"][...])
            queries, keys, values = (
                block.maps[f"self_attn.{name}_proj"](h)
                .reshape(rows, count, -1, shape.head_size)
                .swapaxes(1, 2)
                for name in "qkv"
            )
            queries, keys = shape.rotate(queries, positions), shape.rotate(keys, positions)
            if past is not None:
                keys = jax.lax.dynamic_update_slice_in_dim(past.keys, keys, start, axis=2)
                values = jax.lax.dynamic_update_slice_in_dim(past.values, values, start, axis=2)
                past = llama.Cache(keys, values)
            queries = queries.reshape(rows, shape.kv_heads, -1, count, shape.head_size)
            scores = jnp.einsum("bhgtd,bhsd->bhgts", queries, keys) * shape.head_size**-0.5
            # A finite mask, since padding sees nothing at all.
            attention = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -1e30))
            mixed = jnp.einsum("bhgts,bhsd->bthgd", attention, values).reshape(rows, count, -1)
            x += block.maps["self_attn.o_proj"](mixed)
            h = shape.norm(x, block.norms["post_attention_layernorm"][...])
            gated = swiglu(block.maps["mlp.gate_proj"](h), block.maps["mlp.up_proj"](h))
            return x + block.maps["mlp.down_proj"](gated), past

        x = jnp.moveaxis(self.embedding[:, jnp.maximum(tokens, 0)], 0, -1)
        if isinstance(self.blocks, Block):
            return jax.lax.scan(layer, x, (self.blocks, cache))
        pasts = []
        for index, block in enumerate(self.blocks):
            x, past = layer(x, (block, jax.tree.map(operator.itemgetter(index), cache)))
            pasts.append(past)
        return x, jax.tree.map(lambda *parts: jnp.stack(parts), *pasts)

    def unrolled(self) -> Policy:
        """The same model with no loop over its layers. It takes much longer to compile."""
        result: Policy = nnx.clone(self)
        layers = range(self.shape.layers)
        result.blocks = nnx.List(jax.tree.map(operator.itemgetter(index), self.blocks) for index in layers)
        return result

    def logits(self, hidden: jax.Array) -> jax.Array:
        return jnp.asarray(self.shape.norm(hidden, self.norm[...]) @ self.embedding[...])

    def score(self, batch: Batch) -> jax.Array:
        """The log-probability of each token of each answer; zero for padding."""
        (rows, answers, length), width = batch.answers.shape, batch.prompts.shape[1]
        wanted = jnp.swapaxes(batch.answers, 1, 2).reshape(rows, -1)
        tokens = jnp.concatenate([batch.prompts, wanted[:, :-answers]], axis=1)
        hidden, _ = self.read(tokens, *arrange(batch.prompts, answers, length))
        logits = self.logits(hidden[:, width - 1 :])
        source = np.maximum(np.arange(answers * length) - answers + 1, 0)  # first tokens share one slot
        picked = logits[np.arange(rows)[:, None], source, jnp.maximum(wanted, 0)]
        scores = jnp.where(wanted == PAD, 0, picked - jax.nn.logsumexp(logits, axis=-1)[:, source])
        return scores.reshape(rows, length, answers).swapaxes(1, 2)

    def merged(self) -> Arrays:
        """The weights, with the adapters added in."""
        host = jax.device_get(self)
        stacks = {name: scale[...] for name, scale in host.blocks.norms.items()}
        for name, part in host.blocks.maps.items():
            stacks[name] = part.matrix[...].mT + part.up[...].mT @ part.down[...]
        arrays = {
            f"model.layers.{i}.{name}": a for name, stack in stacks.items() for i, a in enumerate(stack)
        }
        return arrays | {llama.EMBEDDING: host.embedding[...].T, "model.norm": host.norm[...]}


score = jax.jit(Policy.score)


def mean_loss(policy: Policy, batch: Batch) -> jax.Array:
    """The cross-entropy of a token of an answer. Prompts do not count."""
    return -policy.score(batch).sum() / jnp.sum(batch.answers != PAD)


def score_answers(policy: Policy, batch: Batch, rows: int = 8) -> np.ndarray:
    """The log-probability of each whole answer, a few rows at a time."""
    count = len(batch.prompts)
    rows = min(rows, count)
    parts = [score(policy, batch.rows(np.arange(at, at + rows) % count)) for at in range(0, count, rows)]
    return np.asarray(np.concatenate(parts)[:count].sum(axis=-1))
