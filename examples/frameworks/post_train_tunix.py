"""Post-trains a language model with Tunix: SFT, DPO, and GRPO with its rollout on a device of its own."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import checkpoint
import comparison
import jax
import numpy as np
import optax
from transformers import AutoTokenizer
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl import rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig
from tunix.sft import hooks, peft_trainer, utils
from tunix.sft.dpo import dpo_trainer

BATCH, LENGTH, COMPLETION = 4, 32, 16
RATE = 1e-3


class Progress(hooks.TrainingHooks):  # type: ignore[misc]
    def __init__(self) -> None:
        self.values: list[float] = []
        self.times: list[float] = []

    def on_train_step_end(self, _: Any, train_step: int, train_loss: float) -> None:
        self.values.append(float(train_loss))

    def _ignore(self, *_: Any) -> None:
        pass

    on_train_start = on_train_end = on_train_step_start = on_eval_step_start = on_eval_step_end = _ignore

    def timed(self, batches: list[Any]) -> Any:
        for batch in batches:
            self.times.append(time.perf_counter())
            yield batch

    def outcome(self) -> comparison.Outcome:
        seconds = statistics.median(np.diff(self.times)[len(self.times) // 2 :])
        return {"values": self.values, "seconds": float(seconds), "is_tenon": comparison.is_tenon()}


def sums(step: int) -> list[tuple[str, int]]:
    pairs = np.random.default_rng(step).integers(10, 99, (BATCH, 2))
    return [(f"What is {a} plus {b}? The answer is", a + b) for a, b in pairs]


def mesh(device: int) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array([[jax.devices()[device]]]), ("fsdp", "tp"))


def sft(load: Callable[[], Any], tokenizer: Any, steps: int) -> comparison.Outcome:
    def batch(step: int) -> dict[str, Any]:
        texts = [f"{question} {answer}." for question, answer in sums(step)]
        encoded = tokenizer(texts, padding="max_length", max_length=LENGTH, return_tensors="np")
        mask = encoded["attention_mask"].astype(bool)
        return {
            "input_tokens": encoded["input_ids"].astype(np.int32),
            "input_mask": mask,
            "positions": np.asarray(utils.build_positions_from_mask(mask)),
            "attention_mask": np.asarray(utils.make_causal_attn_mask(mask)),
        }

    config = peft_trainer.TrainingConfig(
        eval_every_n_steps=steps, max_steps=steps, max_inflight_computations=1
    )
    model = load()
    flops = 6 * BATCH * LENGTH * sum(x.size for x in jax.tree.leaves(model))
    outcome = _train(peft_trainer.PeftTrainer(model, optax.sgd(RATE), config), list(map(batch, range(steps))))
    outcome["flops"] = flops
    return outcome


def dpo(load: Callable[[], Any], tokenizer: Any, steps: int) -> comparison.Outcome:
    def batch(step: int) -> Any:
        questions, answers = zip(*sums(step)[: BATCH // 2], strict=True)
        return dpo_trainer.DataInput(
            prompts=list(questions),
            chosen_responses=[f" {n}." for n in answers],
            rejected_responses=[f" {n + 1}." for n in answers],
        )

    config = dpo_trainer.DPOTrainingConfig(
        eval_every_n_steps=steps,
        max_steps=steps,
        max_inflight_computations=1,
        max_prompt_length=LENGTH - 8,
        max_response_length=8,
    )
    trainer = dpo_trainer.DPOTrainer(load(), load(), optax.sgd(RATE), config, tokenizer)
    return _train(trainer, list(map(batch, range(steps))))


def _train(trainer: Any, batches: list[Any]) -> comparison.Outcome:
    progress = Progress()
    trainer.with_training_hooks(progress)
    with mesh(0):
        trainer.train(progress.timed(batches))
    return progress.outcome()


def grpo(load: Callable[[], Any], tokenizer: Any, steps: int) -> comparison.Outcome:
    progress, role = Progress(), rl_cluster.Role

    def digits(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        """Prefers answers that keep to numbers."""
        rewards = [sum(map(str.isdigit, text)) / 4 - len(text) / 100 for text in completions]
        progress.times.append(time.perf_counter())
        progress.values += rewards
        return rewards

    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.sgd(RATE / 10), eval_every_n_steps=steps, max_steps=steps, mini_batch_size=1
    )
    rollout = RolloutConfig(
        max_tokens_to_generate=COMPLETION, max_prompt_length=LENGTH, kv_cache_size=LENGTH + COMPLETION + 16
    )
    cluster = rl_cluster.RLCluster(
        actor=load(),
        reference=load(),
        tokenizer=tokenizer,
        cluster_config=rl_cluster.ClusterConfig(
            role_to_mesh={role.ACTOR: mesh(0), role.REFERENCE: mesh(0), role.ROLLOUT: mesh(1)},
            training_config=training,
            rollout_config=rollout,
        ),
    )
    learner = GRPOLearner(cluster, GRPOConfig(num_generations=BATCH), [digits])
    cluster.actor_trainer.with_training_hooks(progress)
    with mesh(0):
        learner.train([{"prompts": np.array([sums(step)[0][0]])} for step in range(steps)])
    return progress.outcome()


METHODS = {"SFT": sft, "DPO": dpo, "GRPO": grpo}


def run(options: argparse.Namespace) -> comparison.Outcomes:
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as folder:
        given = checkpoint.write_copy(options.model, Path(folder), options.layers)
        config = llama.ModelConfig(
            num_layers=given["num_hidden_layers"],
            vocab_size=given["vocab_size"],
            embed_dim=given["hidden_size"],
            hidden_dim=given["intermediate_size"],
            num_heads=given["num_attention_heads"],
            head_dim=given["head_dim"],
            num_kv_heads=given["num_key_value_heads"],
            rope_theta=given["rope_theta"],
            norm_eps=given["rms_norm_eps"],
            weight_tying=given["tie_word_embeddings"],
        )
        load = partial(create_model_from_safe_tensors, folder, config, mesh(0), np.float32)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        return {name: METHODS[name](load, tokenizer, options.steps) for name in options.methods}


if __name__ == "__main__":
    parser = comparison.parser(__doc__)
    parser.add_argument("--model", default=checkpoint.MODEL, help="a Llama-style model's name or folder")
    parser.add_argument("--layers", type=int, help="keep only this many, for a quick check")
    parser.add_argument("--steps", type=int, default=4, choices=range(3, 10_000), metavar="3 or more")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    comparison.report(options, lambda: run(options), "steps", tolerance=2e-3)
