"""The demo's model reads a prompt, or decodes after one. It mirrors `llama_cpp_model.py`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import llama
from tasks.jax_programs import warm_up

_loaded: dict[str, Any] = {}


class RoundingModel(llama.Model):
    """Rounds each block of activations to 8 bits before it meets 4-bit weights, as llama.cpp does."""

    def linear(self, x: jax.Array, matrix: Any) -> jax.Array:
        blocks = x.reshape(len(x), -1, llama.BLOCK)
        scales = jnp.maximum(jnp.abs(blocks).max(axis=2), 1e-30) / 127
        rounded = jnp.round(blocks / scales[..., None]).astype(jnp.int8)
        codes = jnp.concatenate([matrix.codes & 15, matrix.codes >> 4], axis=-1).astype(jnp.int8) - 8
        sums = jnp.einsum("mbk,nbk->mnb", rounded, codes, preferred_element_type=jnp.int32)
        return jnp.sum(sums * scales[:, None] * matrix.scales.astype(jnp.float32), axis=2)


def load(folder: str, quantize: str, slots: int, rounds: bool) -> None:
    warm_up()
    _loaded.clear()
    model, weights = llama.load(Path(folder), llama.Style(quantize=quantize))
    model = RoundingModel(**vars(model)) if rounds else model
    step = jax.jit(model.step, donate_argnames="caches")
    _loaded.update(step=step, weights=weights, caches=model.empty_caches(slots))


def _advance(tokens: Any, start: Any) -> tuple[Any, Any]:
    token, position, _loaded["caches"] = _loaded["step"](_loaded["weights"], tokens, start, _loaded["caches"])
    return token, position


def prefill(prompt: list[int]) -> tuple[Callable[[], object], list[int]]:
    def run() -> list[int]:
        return [_advance(np.array(prompt, np.int32), np.int32(0))[0].item()]

    return run, run()


def decode(prompt: list[int], count: int) -> tuple[Callable[[], object], list[int]]:
    first = _advance(np.array(prompt, np.int32), np.int32(0))

    def run() -> list[int]:
        state, tokens = first, [first[0].item()]
        for _ in range(count):
            state = _advance(*state)
            tokens.append(state[0].item())
        return tokens

    return run, run()
