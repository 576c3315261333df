"""Compiles a program in the child process, to learn which of its launches belong to which tunable kernel."""

from __future__ import annotations

import functools
import pickle
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jax_tenon.choices.options import Candidate, Tuning, tuned_by
from jax_tenon.compiler import compilation as compiler
from jax_tenon.compiler.frontend.module import read_program
from jax_tenon.compiler.loops.block import Item
from jax_tenon.compiler.loops.expr import Array
from jax_tenon.compiler.targets.generator import CodeGenerator
from jax_tenon.compiler.transforms.library_calls.sites import PatternSite
from jax_tenon.executable.program import walk
from jax_tenon.runtime.inspection import Recipe
from jax_tenon.runtime.installed import load_backend
from jax_tenon.runtime.winners import winners_for
from jax_tenon.tools.autotune.programs.replay import open_device
from jax_tenon.tools.autotune.programs.synthetic_inputs import Use, index_uses


@dataclass(frozen=True)
class Job:
    """A program to tune. Its StableHLO may be large, so it goes to each child by way of a file."""

    recipe_file: Path

    @property
    def recipe(self) -> Recipe:
        return _recipe(self.recipe_file)

    def generator(self) -> CodeGenerator:
        return load_backend(self.recipe.backend).code_generator(self.recipe.target)


@functools.lru_cache(maxsize=1)
def _recipe(file: Path) -> Recipe:
    recipe: Recipe = pickle.loads(file.read_bytes())
    return recipe


class Compilation:
    """A program compiled with the stored winners, which `changes` overrides."""

    def __init__(self, job: Job, changes: Mapping[str, Candidate]) -> None:
        recipe, decisions = job.recipe, compiler.Decisions()
        self.builders: dict[str, Any] = {}
        self.winners = {**winners_for(load_backend(recipe.backend), recipe.target), **changes}
        with tuned_by(Tuning(self.winners, self.builders)):
            self.program = compiler.build_program(read_program(recipe.source), job.generator(), decisions)
        self.launched = decisions.launched
        sites = (x for x in self.builders.values() if isinstance(x, PatternSite))
        self._patterns = {origin: site.name for site in sites for origin in site.origins}
        stages = [stage for item in self.launched.values() for x in _parts(item) for stage in x.stages]
        # Building an isolated kernel gives its arrays other buffers, so what these tell is noted now.
        numbers = {buffer: number for number, buffer in enumerate(decisions.arguments)}
        self.arguments: dict[Array, int] = {
            x: numbers[x.buffer.final]
            for stage in stages
            for x in stage.reads
            if hasattr(x, "buffer") and x.buffer.final in numbers
        }
        self.argument_uses: dict[int, Use] = {
            self.arguments[x]: use for x, use in index_uses(stages).items() if x in self.arguments
        }

    def shares(self, launch_identity: int) -> dict[str, float]:
        """The tunable kernels in a launch. In a loop that is one launch, they share its time by work.

        A generated kernel that does a pattern's work counts in full for both.
        """
        parts = _parts(self.launched[launch_identity]) if launch_identity in self.launched else []
        works = [1 + sum(s.trips(s.loop_axes) * s.repeats for s in x.stages) for x in parts]
        shares = defaultdict[str, float](float)
        for x, work in zip(parts, works, strict=True):
            names = {self._patterns[y] for y in (x.origin, *x.fused) if y in self._patterns}
            for name in sorted(names) + ([x.chooser.kernel] if x.chooser else []):
                shares[name] += work / sum(works)
        return shares


def _parts(item: Item) -> list[Item]:
    return [x for x in (item, *item.inner_items()) if not x.blocks]


@functools.lru_cache(maxsize=1)
def as_it_ran(job: Job) -> Compilation:
    return Compilation(job, {})


class Found(NamedTuple):
    label: str
    steps: dict[int, float]  # by number, its share of the step's time


class Survey(NamedTuple):
    device: str
    step_count: int
    kernels: dict[str, Found]


def survey(job: Job) -> Survey:
    compilation, steps = as_it_ran(job), defaultdict[str, dict[int, float]](dict)
    walked = list(walk(compilation.program.steps))
    for number, step in enumerate(walked):
        in_step = compilation.shares(id(step))
        for name, share in in_step.items():
            steps[name][number] = share / max(1, sum(in_step.values()))
    kernels = {name: Found(compilation.builders[name].label, shares) for name, shares in steps.items()}
    return Survey(open_device(job.recipe.backend, job.recipe.target).name, len(walked), kernels)
