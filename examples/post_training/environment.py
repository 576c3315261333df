"""A generated task with a checkable reward, and a judge that takes its time."""

from __future__ import annotations

import itertools
import time

import numpy as np

Task = tuple[str, str]  # a question and its answer
TASKS = [(f"Which is larger, {a} or {b}?", str(max(a, b))) for a, b in itertools.permutations(range(10), 2)]
OPENING = "The answer is "  # SmolLM2 continues this, or it would start by explaining
HELD_OUT = TASKS[3::7]
TRAINING = [task for task in TASKS if task not in HELD_OUT]


def careless_lessons(random: np.random.Generator) -> list[Task]:
    """Pretraining for the tiny model: answers of the right form, of which most are wrong."""
    return [
        (question, answer if random.random() < 0.35 else str(random.integers(10)))
        for question, answer in TRAINING * 40
    ]


def reward(task: Task, text: str, ended: bool) -> float:
    """A half for starting with the right digit, and another for stopping there."""
    text = text.strip().removesuffix(".")
    return 0.5 * (text[:1] == task[1]) + 0.5 * (text == task[1] and ended)


def wait(episode: int, mean: float, spread: float) -> None:
    """Simulates a tool or a test suite, with a log-normal delay. An episode waits as long in either loop."""
    time.sleep(mean * np.random.default_rng(episode).lognormal(-(spread**2) / 2, spread))
