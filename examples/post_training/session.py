"""The options of the three scripts, and their timing beside stock JAX."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import beside_stock
from post_training.model import Policy
from post_training.trainer import Trainer

Work = Callable[..., Callable[[], float]]  # given a policy and arguments, makes the step that is timed


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def natural(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError("must not be negative")
    return int(text)


def parser(description: str | None) -> argparse.ArgumentParser:
    result = beside_stock.parser(description)
    result.add_argument("--steps", type=positive, help="how many updates to make")
    result.add_argument("--seed", type=natural, default=1)
    return result


def progress(name: str, values: list[float], steps: int) -> None:
    """Prints the recent mean, five times in a run."""
    every = max(steps // 5, 1)
    if len(values) % every == 0:
        print(f"  step {len(values):4}  {name} {np.mean(values[-every:]):.3f}", flush=True)


def training(policy: Policy, loss: Callable[..., jax.Array], *batch: Any) -> Callable[[], float]:
    trainer = Trainer(policy, loss, rate=1e-4, steps=10)
    return lambda: trainer.step(*batch)


def measure(work: Work, policy: Policy, *arguments: Any) -> tuple[float, beside_stock.Timing]:
    step = work(jax.block_until_ready(jax.device_put(policy, jax.devices()[0])), *arguments)
    results, seconds = [], list[float]()
    while len(seconds) < 4 or sum(seconds[1:]) < 1:
        started = time.perf_counter()
        results.append(step())
        seconds.append(time.perf_counter() - started)
    return results[0], beside_stock.Timing(max(seconds[0] - min(seconds), 0), min(seconds))


def measure_at_best(work: Work, policy: Policy, *arguments: Any) -> tuple[float, beside_stock.Timing]:
    """Stock JAX may gain from having no loop over the layers."""
    runs = [measure(work, form, *arguments) for form in (policy, policy.unrolled())]
    return min(runs, key=lambda run: run[1].running)


def compare(what: str, work: Work, policy: Policy, *arguments: Any) -> None:
    jax.clear_caches()  # so that tracing counts on both sides
    found, ours = measure(work, policy, *arguments)
    expected, stock = beside_stock.on_stock(measure_at_best, work, jax.device_get(policy), *arguments)
    beside_stock.print_ratio(what, ours, stock)
    if not np.isclose(found, expected, rtol=1e-3, atol=1e-3):
        sys.exit(f"Tenon computed {found}, and stock JAX {expected}.")
