"""The independent answer: the model in NumPy and float64, one sequence at a time, with no cache."""

from __future__ import annotations

import numpy as np

import llama
from post_training.model import PAD, Array, Arrays, Policy

TOLERANCE = 2e-3  # in a token's log-probability


def log_probabilities(shape: llama.Model, arrays: Arrays, prompt: Array, answer: Array) -> np.ndarray:
    prompt, answer = (np.asarray(tokens)[np.asarray(tokens) != PAD] for tokens in (prompt, answer))
    tokens = np.concatenate([prompt, answer[:-1]])
    count, half = len(tokens), shape.head_size // 2
    turns = np.exp(1j * np.arange(count)[:, None] * shape.rope_theta ** -(np.arange(half) / half))

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + shape.norm_epsilon) * arrays[name])

    x = arrays[llama.EMBEDDING][tokens].astype(np.float64)
    for layer in (f"model.layers.{index}." for index in range(shape.layers)):
        h = norm(x, layer + "input_layernorm")
        q, k, v = (
            (h @ arrays[f"{layer}self_attn.{name}_proj"].T).reshape(count, -1, 2 * half).swapaxes(0, 1)
            for name in "qkv"
        )
        q, k = ((heads[..., :half] + 1j * heads[..., half:]) * turns for heads in (q, k))
        k, v = (heads.repeat(len(q) // len(heads), axis=0) for heads in (k, v))
        scores = np.where(np.tri(count), (q @ k.conj().mT).real / np.sqrt(2 * half), -np.inf)
        mixed = np.exp(scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)) @ v
        x = x + mixed.swapaxes(0, 1).reshape(count, -1) @ arrays[layer + "self_attn.o_proj"].T
        h = norm(x, layer + "post_attention_layernorm")
        gate, up = (h @ arrays[f"{layer}mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ arrays[layer + "mlp.down_proj"].T
    logits = norm(x[-len(answer) :], "model.norm") @ arrays[llama.EMBEDDING].T
    return np.asarray(logits[np.arange(len(answer)), answer] - np.logaddexp.reduce(logits, axis=-1))


def check(what: str, policy: Policy, prompt: Array, answers: Array, found: Array) -> None:
    """Exits unless `found` holds the log-probabilities of the tokens of `answers`."""
    arrays, errors = policy.merged(), []
    for answer, ours in zip(answers, np.asarray(found)):
        expected = log_probabilities(policy.shape, arrays, prompt, answer)
        errors.append(np.abs(ours[: len(expected)] - expected).max())
    print(f"{what} differ from NumPy's in float64 by at most {np.max(errors):.1e}.")
    if not np.max(errors) < TOLERANCE:
        raise SystemExit(f"That is more than {TOLERANCE}.")
