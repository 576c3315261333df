"""The records of a user's kernel, and what must hold before one is believed."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from importlib import metadata

import jax

from jax_tenon.choices.options import Candidate
from jax_tenon.choices.records import Record, digest, stored_for
from jax_tenon.choices.trial import Trial
from jax_tenon.support.worker import Worker
from jax_tenon.tools.autotune.kernels.inputs import signature
from jax_tenon.tools.autotune.kernels.parameters import SOURCE
from jax_tenon.tools.autotune.kernels.task import Task
from jax_tenon.tools.autotune.searching import Outcome, Search


def record_of(task: Task, kernel: str, reference: str) -> Record:
    """The listings are hashed, so that an export holds none of the user's code."""
    versions = f"jax {jax.__version__}"
    if "triton" in kernel:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions += f" triton {metadata.version('triton')}"
    problem = {
        "kernel": digest(kernel),
        "reference": digest(reference),
        "inputs": signature(task.examples),
        "space": task.parameters.space,
        "tolerance": task.tolerance,
        "settings": numeric_settings(),
    }
    return Record(f"tune_kernel {versions}", problem, task.place.name, task.place.platform)


def with_rewrites(record: Record) -> Record:
    """The separate record that holds rewrites, so that a call which has not opted in never reads one."""
    return replace(record, problem={**record.problem, "rewrites": True})


def numeric_settings() -> dict[str, str]:
    """JAX's settings that change what a kernel computes, as environment variables."""
    values = {name: getattr(jax.config, name) for name in ("jax_enable_x64", "jax_default_matmul_precision")}
    return {name.upper(): str(value) for name, value in values.items() if value is not None}


def recall(record: Record, task: Task, worker: Worker, timeout: float | None) -> Outcome | None:
    stored = stored_for(record)
    if stored is None or (best := stored.choice) is None or task.parameters.objection(best):
        return None
    if SOURCE in best and (failure := _failure_alone(best, task, worker, timeout)):
        record.add(failure)
        return None
    timed = [x for x in record.trials() if x.seconds]
    before, after = (next((x.seconds for x in timed if x.candidate == which), None) for which in ({}, best))
    seconds = stored.seconds or 0
    return Outcome(best, seconds, seconds * before / after if before and after else seconds, ())


def confirm(outcome: Outcome, record: Record, task: Task, worker: Worker, timeout: float | None) -> Outcome:
    """Checks a winning rewrite again in a new process, since another rewrite may have altered the old one."""
    best = outcome.best or {}
    if SOURCE not in best or (failure := _failure_alone(best, task, worker, timeout)) is None:
        return outcome
    record.add(failure)
    trials = tuple(failure if x.candidate == best else x for x in outcome.trials)
    own = next((x for x in trials if x.failure is None and SOURCE not in x.candidate), None)
    seconds = own.seconds if own else None
    return Outcome(own.candidate if own else None, seconds, seconds, trials, outcome.interrupted)


def _failure_alone(candidate: Candidate, task: Task, worker: Worker, timeout: float | None) -> Trial | None:
    worker.stop()
    outcome = Search(task, worker, {}, None, timeout).run(0, 1, [candidate], None)
    if outcome.interrupted:
        raise KeyboardInterrupt
    return outcome.trials[0] if outcome.best is None else None
