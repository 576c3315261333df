"""Finds out which programs ran, and where their time went."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from jax_tenon.runtime import inspection
from jax_tenon.runtime.forwarded_kernels import watch_forwarded
from jax_tenon.tools.explain.script import run_script


@dataclass
class Watched:
    recipe: inspection.Recipe
    runs: int = 0
    seconds: float = 0.0
    step_seconds: list[float] = field(default_factory=list)  # in all runs, in the order of `program.walk`


@contextmanager
def watch() -> Iterator[list[Watched]]:
    """The list is filled when the block ends."""
    watched: list[Watched] = []
    with inspection.record_runs() as runs:
        yield watched
    programs: dict[inspection.Recipe, Watched] = {}
    for run in runs:
        program = programs.setdefault(run.recipe, Watched(run.recipe, step_seconds=[0.0] * len(run.steps)))
        if len(run.steps) == len(program.step_seconds):  # unless it was tuned in between
            program.runs += 1
            program.seconds += run.nanoseconds / 1e9
            for number, step in enumerate(run.steps):
                program.step_seconds[number] += step.nanoseconds / 1e9
    watched += programs.values()


def main() -> None:
    """Runs a script. It has a process of its own, so that its memory and devices are free for the search."""
    output, script, *arguments = sys.argv[1:]
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    process = os.getpid()
    with watch() as watched, watch_forwarded() as forwarded:
        status = run_script(Path(script), Path(script).read_bytes(), arguments)
        if os.getpid() != process:  # a child that the script forked
            sys.exit(status)
    if forwarded.places:
        forwarded.processes = sys.modules["jax"].process_count()
    # The script may have made settings that decide the device's target, or where records go.
    settings = dict(os.environ)
    if folder := settings.get("TENON_TUNING_DIR"):
        settings["TENON_TUNING_DIR"] = os.path.abspath(folder)
    Path(output).write_bytes(pickle.dumps((watched, forwarded, settings)))
    sys.exit(status)
