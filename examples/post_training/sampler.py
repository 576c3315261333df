"""Samples a group of answers with a KV cache, while the trainer may replace the weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import llama
from post_training.model import PAD, Policy, arrange


class Weights(NamedTuple):
    version: int  # how many updates made them
    policy: Policy


class Rollout(NamedTuple):
    """What the trainer learns from. Ids and no text, which might not tokenise back to the same ids."""

    prompt: np.ndarray  # [tokens]
    answers: np.ndarray  # [answers, tokens]
    log_probabilities: np.ndarray  # of each token, under the weights that chose it
    versions: list[int]  # of those weights, for each column of `answers`


def draw(logits: jax.Array, uniform: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Inverts the distribution in two levels, which needs two random numbers a token and no long scan."""
    scores = jax.nn.log_softmax(logits)
    blocks = jnp.exp(jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % 128)), constant_values=-jnp.inf))
    blocks, rows = blocks.reshape(len(scores), -1, 128), jnp.arange(len(scores))

    def pick(masses: jax.Array, share: jax.Array) -> jax.Array:
        totals = jnp.cumsum(masses, axis=1)
        return jnp.argmax((totals >= share[:, None] * totals[:, -1:]) & (masses > 0), axis=1)

    block = pick(blocks.sum(axis=2), uniform[0])
    tokens = block * 128 + pick(blocks[rows, block], uniform[1])
    return tokens, scores[rows, tokens]


@functools.partial(jax.jit, static_argnames="length")
def begin(
    policy: Policy, prompt: jax.Array, uniform: jax.Array, length: int
) -> tuple[jax.Array, jax.Array, llama.Cache]:
    shape, width, answers = policy.shape, len(prompt), uniform.shape[1]
    positions, visible = arrange(prompt[None], answers, length)
    empty = jnp.zeros((shape.layers, 1, shape.kv_heads, len(positions), shape.head_size))
    hidden, cache = policy.read(
        prompt[None], positions[:width], visible[:, :width], llama.Cache(empty, empty)
    )
    assert cache is not None
    return *draw(policy.logits(hidden[0, -1:]).repeat(answers, axis=0), uniform), cache


@functools.partial(jax.jit, static_argnames="length", donate_argnames="cache")
def extend(
    policy: Policy,
    prompt: jax.Array,
    uniform: jax.Array,
    length: int,
    last: jax.Array,
    column: int,
    cache: llama.Cache,
) -> tuple[jax.Array, jax.Array, llama.Cache]:
    """Reads `last`, the answers' tokens in `column`, and draws the next ones."""
    start = len(prompt) + column * len(last)
    positions, visible = arrange(prompt[None], len(last), length)
    positions = jax.lax.dynamic_slice_in_dim(positions, start, len(last))
    visible = jax.lax.dynamic_slice_in_dim(visible, start, len(last), axis=1)
    hidden, updated = policy.read(last[None], positions, visible, cache, start)
    assert updated is not None
    return *draw(policy.logits(hidden[0]), uniform), updated


def sample(
    newest: Callable[[], Weights],
    prompt: np.ndarray,
    count: int,
    length: int,
    end: int,
    random: np.random.Generator,
) -> Rollout:
    """Draws `count` answers of at most `length` tokens, each token from the newest weights."""
    answers, scores = np.full((count, length), PAD, np.int32), np.zeros((count, length), np.float32)
    running, versions = np.ones(count, bool), list[int]()
    for column in range(length):
        version, policy = newest()
        uniform = random.random((2, count), np.float32)
        unread = column - 1
        if not versions or version != versions[-1]:
            # Keys and values belong to the weights that made them. New weights read everything again,
            # or the next token would come from a mixture whose probability the trainer cannot compute.
            tokens, drawn, cache = begin(policy, prompt, uniform, length)
            unread = 0
        for past in range(unread, column):
            tokens, drawn, cache = extend(
                policy, prompt, uniform, length, answers[:, past].copy(), past, cache
            )
        answers[running, column], scores[running, column] = (
            np.asarray(tokens)[running],
            np.asarray(drawn)[running],
        )
        versions.append(version)
        running &= answers[:, column] != end
        if not running.any():
            break
    return Rollout(prompt, answers, scores, versions)
