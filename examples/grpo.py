"""Trains a language model by asynchronous GRPO with LoRA, and times that against the synchronous loop.

python examples/grpo.py [--full] [--compare] [--max-staleness 4]

One device samples groups of answers while another learns from them. The environment's delays are simulated.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import beside_stock
from post_training import base, environment, loops, reference, session
from post_training.buffer import Buffer
from post_training.model import PAD, Batch, Policy, score
from post_training.sampler import Rollout, Weights, sample
from post_training.trainer import Trainer

GROUPS, ANSWERS, LENGTH = 4, 8, 3  # groups in an update, answers in a group, tokens in an answer
CLIP = 0.2
Sampled = tuple[environment.Task, Rollout]
Judged = tuple[Rollout, list[float]]


class Experience(NamedTuple):
    batch: Batch
    log_probabilities: np.ndarray  # as they were sampled
    rewards: np.ndarray  # [groups, answers]


def gather(groups: list[Judged]) -> Experience:
    rollouts, rewards = zip(*groups)
    prompts, answers, scores = (np.stack([rollout[field] for rollout in rollouts]) for field in range(3))
    return Experience(Batch(prompts, answers), scores, np.array(rewards, np.float32))


def loss(policy: Policy, experience: Experience) -> jax.Array:
    batch, sampled, rewards = experience
    centred = rewards - rewards.mean(axis=1, keepdims=True)
    advantages = (centred / (rewards.std(axis=1, keepdims=True) + 1e-4))[..., None]
    ratios = jnp.exp(policy.score(batch) - sampled)  # these correct for stale weights, token by token
    gains = jnp.minimum(ratios * advantages, jnp.clip(ratios, 1 - CLIP, 1 + CLIP) * advantages)
    return -jnp.mean(gains, where=batch.answers != PAD)


@dataclasses.dataclass
class Actor:
    """The rollout device's side. Only adapters cross to it, and only ids and probabilities come back."""

    model: base.Base
    seed: int

    def __post_init__(self) -> None:
        self.device = jax.devices()[1]
        self.weights = self.initial = Weights(0, jax.device_put(self.model.policy, self.device))
        self.graph, _, self.frozen = nnx.split(self.initial.policy, nnx.LoRAParam, ...)
        self.prompts = dict(zip(environment.TASKS, self.model.prompts([q for q, _ in environment.TASKS])))

    def receive(self, version: int, trainer: Trainer) -> None:
        adapters = jax.device_put(trainer.adapters, self.device)
        self.weights = Weights(version, nnx.merge(self.graph, adapters, self.frozen))  # one atomic assignment

    def roll_out(self, episode: int, task: environment.Task | None = None) -> Sampled:
        random = np.random.default_rng([self.seed, episode])
        task = task or environment.TRAINING[random.integers(len(environment.TRAINING))]
        return task, sample(lambda: self.weights, self.prompts[task], ANSWERS, LENGTH, self.model.end, random)

    def rewards(self, task: environment.Task, rollout: Rollout) -> list[float]:
        """Text is made for the judge alone."""
        end = self.model.end
        texts = [
            self.model.decode([t for t in ids if t not in (PAD, end)]) for ids in rollout.answers.tolist()
        ]
        return [environment.reward(task, text, end in ids) for text, ids in zip(texts, rollout.answers)]

    def held_out_reward(self) -> float:
        return float(
            np.mean([self.rewards(*self.roll_out(*task)) for task in enumerate(environment.HELD_OUT)])
        )


def train(
    actor: Actor,
    trainer: Trainer,
    steps: int,
    buffer: Buffer[Judged] | None,
    delay: tuple[float, float],
    log: bool = False,
) -> float:
    """Asynchronous if there is a buffer. Gives the seconds that it took, from an empty pipeline."""

    def judge(episode: int, sampled: Sampled) -> Judged:
        environment.wait(episode, *delay)
        return sampled[1], actor.rewards(*sampled)

    actor.receive(0, trainer)
    if buffer is None:
        batches = loops.synchronous(actor.roll_out, judge, GROUPS)
    else:
        batches = loops.asynchronous(actor.roll_out, judge, GROUPS, buffer, lambda s: s[1].versions[0])
    rewards, lags, mixed, started = [], [], 0, time.perf_counter()
    with contextlib.closing(batches):
        for version, groups in zip(range(steps), batches):
            experience = gather(groups)
            trainer.step(experience)
            actor.receive(version + 1, trainer)
            rewards.append(float(experience.rewards.mean()))
            lags += [version - rollout.versions[0] for rollout, _ in groups]
            mixed += sum(len(set(rollout.versions)) > 1 for rollout, _ in groups)
            if log:
                session.progress("reward", rewards, steps)
        seconds = time.perf_counter() - started
    if log and buffer:
        print(
            f"Staleness: {np.mean(lags):.1f} updates on average, {max(lags)} at most. "
            f"Groups: {len(lags)} used, {buffer.dropped} dropped, {mixed} given new weights in mid-answer."
        )
    return seconds


def check_change_of_weights(actor: Actor, trainer: Trainer) -> None:
    """Swaps the trained weights for the first ones in mid-answer. An old cache would give other numbers."""
    order = iter([actor.weights] + [actor.initial] * LENGTH)
    prompt, never = actor.prompts[environment.HELD_OUT[0]], PAD
    rollout = sample(order.__next__, prompt, ANSWERS, LENGTH, never, np.random.default_rng(0))
    batch = Batch(prompt[None], rollout.answers[None])
    trained = np.asarray(score(trainer.policy, batch))[0]
    reference.check(
        "The trainer's log-probabilities", trainer.policy, prompt, rollout.answers[-1:], trained[-1:]
    )
    expected = np.where(np.arange(LENGTH) == 0, trained, np.asarray(score(actor.model.policy, batch))[0])
    error = np.abs(rollout.log_probabilities - expected).max()
    print(f"The sampler's, across a change of weights, differ from the trainer's by at most {error:.1e}.")
    if not error < reference.TOLERANCE:
        sys.exit(f"That is more than {reference.TOLERANCE}.")


def sampling(policy: Policy, prompt: np.ndarray) -> Callable[[], float]:
    def step() -> float:
        rollout = sample(lambda: Weights(0, policy), prompt, ANSWERS, LENGTH, PAD, np.random.default_rng(0))
        return float(rollout.log_probabilities.mean())

    return step


def main() -> None:
    parser = session.parser(__doc__)
    parser.add_argument("--max-staleness", type=session.natural, default=4, help="a group's age, in updates")
    parser.add_argument("--timed-steps", type=session.positive, help="updates in each timing of a loop")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    beside_stock.require_tenon()
    if jax.device_count() < 2:
        sys.exit("This needs two devices. JAX_PLATFORMS=tenon_cpu makes them on the CPU.")
    lessons = environment.careless_lessons(np.random.default_rng(options.seed))
    model = base.smol(options.seed, environment.OPENING) if options.full else base.tiny(options.seed, lessons)
    steps, rate = (options.steps or 30, 2e-4) if options.full else (options.steps or 200, 2e-3)
    timed_steps = options.timed_steps or (8 if options.full else 40)
    actor, trainer = Actor(model, options.seed), Trainer(model.policy, loss, rate, steps)
    print(f"Training on {jax.devices()[0]}, sampling on {actor.device}")

    def buffer() -> Buffer[Judged]:
        # A group that is on time waits behind the others, so room beyond the limit would only be dropped.
        return Buffer(GROUPS * min(max(options.max_staleness, 1), 3), options.max_staleness)

    before = actor.held_out_reward()
    train(actor, trainer, steps, buffer(), (0.5 if options.full else 0.01, 1), log=True)
    after = actor.held_out_reward()
    print(f"Reward on held-out questions: {before:.2f} before, {after:.2f} after")
    check_change_of_weights(actor, trainer)
    if options.compare:
        groups = [actor.roll_out(episode) for episode in range(GROUPS)]
        experience = gather([(rollout, actor.rewards(task, rollout)) for task, rollout in groups])
        session.compare("Sampling a group", sampling, model.policy, experience.batch.prompts[0])
        session.compare("A step of GRPO", session.training, model.policy, loss, experience)
        train(actor, trainer, 1, None, (0, 0))  # compiles again what the comparison cleared

    print(f"\n{'Answers a second, with delays':40}  synchronous  asynchronous")
    mean = 1.0 if options.full else 0.02
    for name, delay in {
        "none": (0, 0),
        f"{mean} s each": (mean, 0),
        f"{mean} s on average, varying": (mean, 1),
    }.items():
        slow, fast = (
            timed_steps * GROUPS * ANSWERS / train(actor, trainer, timed_steps, own, delay)
            for own in (None, buffer())
        )
        print(f"{name:40}  {slow:11.1f}  {fast:12.1f}  {fast / slow:.2f}x", flush=True)
    if not options.steps and after < before + 0.1:
        sys.exit("The reward should have risen by 0.1.")


if __name__ == "__main__":
    main()
