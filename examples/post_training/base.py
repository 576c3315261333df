"""The model that post-training starts from: SmolLM2, or a tiny one that is pretrained on the spot."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
from flax import nnx
from tokenizers import Tokenizer

import generate
import llama
from post_training.model import Arrays, Batch, Policy, mean_loss, padded
from post_training.trainer import Trainer

TINY = llama.Model(
    layers=2,
    kv_heads=2,
    head_size=32,
    max_positions=512,
    rope_theta=1e4,
    norm_epsilon=1e-5,
    style=llama.Style(),
)
PRETRAINING_STEPS = 400


@dataclasses.dataclass
class Base:
    policy: Policy
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    template: str  # a question, and the opening words of its answer if they are given
    end: int  # of an answer
    folder: Path | None = None  # that it was read from

    def prompts(self, questions: Sequence[str]) -> np.ndarray:
        return padded([self.encode(self.template.format(question)) for question in questions], left=True)

    def answers(self, texts: Sequence[str]) -> np.ndarray:
        return padded([[*self.encode(text), self.end] for text in texts])


def smol(seed: int, opening: str = "") -> Base:
    folder = generate.find_model(generate.MODEL)
    shape, weights = llama.load(folder, llama.Style("float32"))
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    # The model's chat format. Its optional system message would double the length of these prompts.
    template = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n" + opening
    policy = jax.device_put(Policy(shape, jax.device_get(weights), seed), jax.devices()[0])
    return Base(policy, encode, tokenizer.decode, template, encode("<|im_end|>")[0], folder)


def random_weights(random: np.random.Generator, width: int = 64, hidden: int = 128) -> Arrays:
    shared = TINY.kv_heads * TINY.head_size
    block = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        **{f"self_attn.{name}_proj": (shared if name in "kv" else width, width) for name in "qkvo"},
        **{f"mlp.{name}_proj": (hidden, width) for name in ("gate", "up")},
        "mlp.down_proj": (width, hidden),
    }
    shapes = {f"model.layers.{i}.{name}": shape for i in range(TINY.layers) for name, shape in block.items()}
    return {
        name: (random.normal(0, 0.06, shape) if len(shape) == 2 else np.ones(shape)).astype(np.float32)
        for name, shape in (shapes | {llama.EMBEDDING: (256, width), "model.norm": (width,)}).items()
    }


def tiny(seed: int, lessons: Sequence[tuple[str, str]] = ()) -> Base:
    """Reads bytes. It learns from Python's manual, and from the questions and answers in `lessons`."""
    random = np.random.default_rng(seed)
    base = Base(
        policy=jax.device_put(Policy(TINY, random_weights(random), seed), jax.devices()[0]),
        encode=lambda text: list(text.encode()),
        decode=lambda ids: bytes(ids).decode(errors="replace"),
        template="{}\n",
        end=0,
    )
    manual = np.array(base.encode(" ".join(" ".join(topics.values()).split())), np.int32)
    questions, answers = zip(*lessons) if lessons else ((), ())
    taught = [Batch(base.prompts(questions), base.answers(answers)[:, None])] if lessons else []

    def loss(policy: Policy, *batches: Batch) -> jax.Array:
        return jax.numpy.stack([mean_loss(policy, batch) for batch in batches]).sum()

    trainer = Trainer(base.policy, loss, 5e-3, PRETRAINING_STEPS, trained=nnx.Not(nnx.LoRAParam))
    for _ in range(PRETRAINING_STEPS):
        windows = manual[random.integers(len(manual) - 65, size=(8, 1)) + np.arange(65)]
        extra = [batch.rows(random.integers(len(lessons), size=32)) for batch in taught]
        trainer.step(Batch(windows[:, :1], windows[:, None, 1:]), *extra)
    return dataclasses.replace(base, policy=trainer.policy)
