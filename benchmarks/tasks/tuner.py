"""Runs Tenon's tuner: on a whole program, and on one product from a poor start."""

import dataclasses
import functools
import math
import pickle
import random
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax_tenon.tools.autotune.evolution import Evolution
from jax_tenon.tools.autotune.programs.isolated_kernel import IsolatedKernel
from jax_tenon.tools.autotune.programs.survey import Job, survey
from jax_tenon.tools.autotune.programs.watching import watch
from jax_tenon.tuning import Candidate, Contender, Proposer, Space, Trial, search, tune

from tasks import jax_programs, matrices

POOR: Candidate = {
    "tasks": 1,
    "register vectors": 1,
    "register rows": 7,
    "depth": 8,
    "rows": 7,
    "packs left": True,
    "packs right": False,
    "depth unrolling": 1,
}
_CALLS = 5
_JUDGING_ROUNDS = 400


def _product_operations(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        name, shapes = equation.primitive.name, [x.aval.shape for x in (*equation.invars, *equation.outvars)]
        if name == "dot_general":
            depth = math.prod(shapes[0][axis] for axis in equation.params["dimension_numbers"][0][0])
            yield 2 * depth * math.prod(shapes[-1])
        elif name == "ragged_dot_general":
            yield 2 * shapes[0][-1] * math.prod(shapes[-1])
        elif name == "conv_general_dilated":
            outputs = shapes[1][equation.params["dimension_numbers"].rhs_spec[0]]
            yield 2 * math.prod(shapes[1]) // outputs * math.prod(shapes[-1])
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from (n * equation.params.get("length", 1) for n in _product_operations(inner))


def tuned(workloads: str, name: str, budget: float) -> dict[str, Any]:
    function, arguments = jax_programs.make(workloads, name, 1)
    arguments, compiled = jax.device_put(arguments), jax.jit(function)
    jax.block_until_ready(compiled(*arguments))
    report = tune(
        lambda: [jax.block_until_ready(compiled(*arguments)) for _ in range(_CALLS)],
        budget=budget,
        progress=False,
    )
    return {
        "text": str(report),
        "winners": sum(kernel.winner is not None for kernel in report.kernels),
        "trials": sum(kernel.trials for kernel in report.kernels),
        "operations": sum(_product_operations(jax.make_jaxpr(function)(*arguments).jaxpr)),
        "bytes": sum(x.nbytes for x in jax.tree.leaves(arguments)),
    }


@dataclasses.dataclass
class PoorProduct(IsolatedKernel):
    """What a candidate leaves out is as in `POOR`."""

    def build(self, candidate: Candidate) -> Contender:
        built = super().build({**POOR, **candidate})
        space, defaults = built.choices()
        built.choices = lambda: (space, {**defaults, **POOR})  # type: ignore[method-assign]
        return built


class Chance(Proposer):
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def propose(self, space: Space, trials: Sequence[Trial]) -> Candidate:
        return {name: self._random.choice(options) for name, options in space.items()}


_folder = functools.cache(tempfile.TemporaryDirectory)


@functools.cache
def _product(size: int) -> tuple[Job, str]:
    with watch() as watched:
        jnp.matmul(*matrices.operands(size)).block_until_ready()
    job = Job(Path(_folder().name, str(size)))
    job.recipe_file.write_bytes(pickle.dumps(max(watched, key=lambda x: x.seconds).recipe))
    (name,) = survey(job).kernels
    return job, name


def searched(size: int, trials: int, evolves: bool, seed: int) -> Candidate:
    proposer = Evolution(seed) if evolves else Chance(seed)
    outcome = search(PoorProduct(*_product(size)), {}, budget=math.inf, trials=trials, proposer=proposer)
    return {**POOR, **(outcome.best or {})}


def judged(size: int, candidates: list[Candidate]) -> list[float]:
    """Each one's time over the default schedule's. All take turns, as ranks change with the load."""
    subject = IsolatedKernel(*_product(size))
    subject.expected()
    default, *others = built = [subject.build(x) for x in ({}, *candidates)]
    order = random.Random(0)
    rounds = [{x: x.time(2) for x in order.sample(built, len(built))} for _ in range(_JUDGING_ROUNDS)]
    return [statistics.median(times[x] / times[default] for times in rounds) for x in others]


def poor() -> Candidate:
    return POOR
