"""Runs programs for a time, and reports each failure as a short script."""

from __future__ import annotations

import itertools
import os
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from jax_tenon.conformance.fuzz.generator import generate
from jax_tenon.conformance.fuzz.program import Program
from jax_tenon.conformance.fuzz.shrink import shrink
from jax_tenon.conformance.fuzz.trial import IMPORTS, Failure, attempt, second_opinion
from jax_tenon.conformance.worker import describe_platform, worker_on
from jax_tenon.worker import Worker

_PROGRAMS_PER_WORKER = 50
_SHRINKING_SECONDS = 90
_THREADS = ("2", "8", "1", "3")


def fuzz(platform: str, seconds: float, first_seed: int, most: int | None, folder: Path | None) -> int:
    """Returns the number of failures."""
    programs = failures = interpreted = 0
    deadline = None
    with worker_on("cpu") as oracle:  # it only lowers programs, for the interpreter
        for settings, seeds in _shifts(first_seed, most):
            with worker_on(platform, settings) as worker:
                if deadline is None:
                    print(
                        f"Fuzzing {describe_platform(worker, platform)}, from seed {first_seed}", flush=True
                    )
                    deadline = time.monotonic() + seconds
                else:
                    print(f"{programs} programs so far, {failures} failed", file=sys.stderr, flush=True)
                for seed in seeds:
                    program = generate(seed)
                    agreed = second_opinion(oracle, program)
                    programs, interpreted = programs + 1, interpreted + (agreed is not None)
                    found: tuple[Program, Failure] | None
                    if agreed is False:
                        found = program, Failure("unchecked", "the interpreter and NumPy disagree")
                    elif (first := attempt(worker, program)) is None:
                        found = None
                    else:
                        found = _confirmed(worker, program, first)
                    if found is not None:
                        failures += 1
                        environment = {"JAX_PLATFORMS": platform, "JAX_ENABLE_X64": "1", **settings}
                        _report(*found, seed, environment, folder)
                    if time.monotonic() > deadline:
                        break
            if time.monotonic() > deadline:
                break
    print(f"{programs} programs ({interpreted} also interpreted), {failures} failures", flush=True)
    return failures


def _shifts(first_seed: int, most: int | None) -> Iterator[tuple[dict[str, str], range]]:
    """Each worker's settings and seeds. A seed always gets the same settings, unless the user set them."""
    for shift in itertools.count(first_seed // _PROGRAMS_PER_WORKER):
        start, stop = max(first_seed, shift * _PROGRAMS_PER_WORKER), (shift + 1) * _PROGRAMS_PER_WORKER
        seeds = range(start, stop if most is None else min(stop, first_seed + most))
        if not seeds:
            return
        settings = {"TENON_CPU_THREADS": _THREADS[shift % len(_THREADS)]}
        if shift % 3 == 2:
            settings["TENON_CPU_ISA"] = "baseline"
        yield (
            settings | {x: os.environ[x] for x in ("TENON_CPU_THREADS", "TENON_CPU_ISA") if x in os.environ},
            seeds,
        )


def _confirmed(worker: Worker, program: Program, first: Failure) -> tuple[Program, Failure] | None:
    worker.stop()  # an earlier program may have damaged the process
    failure = attempt(worker, program)
    if failure is not None:
        return (program, failure) if failure.kind == "hung" else _shrunk(worker, program, failure)
    if first.kind in ("raised", "hung"):
        print(f"Not counted, as it passed in a fresh process: {first.kind}: {first.detail}", flush=True)
        return None
    # A race looks like this, so a wrong answer or a crash counts even if it does not come again.
    return program, Failure(first.kind, f"{first.detail}\nIt passed when tried again in a fresh process.")


def _report(
    program: Program, failure: Failure, seed: int, environment: Mapping[str, str], folder: Path | None
) -> None:
    script = _script(program, failure, seed, environment)
    if folder is None:
        print(script, flush=True)
    else:
        (path := folder / f"seed_{seed}.py").write_text(script)
        print(f"{path}: {failure.kind}: {failure.detail.splitlines()[0][:200]}", flush=True)


def _shrunk(worker: Worker, program: Program, failure: Failure) -> tuple[Program, Failure]:
    deadline, seen = time.monotonic() + _SHRINKING_SECONDS, [failure]

    def still_fails(candidate: Program) -> bool:
        found = attempt(worker, candidate) if time.monotonic() < deadline else None
        if found is None or found.kind != failure.kind:
            return False
        seen.append(found)
        return True

    return shrink(program, still_fails), seen[-1]


def _script(program: Program, failure: Failure, seed: int, environment: Mapping[str, str]) -> str:
    comment = "".join(f"# {line}\n" for line in f"Seed {seed}, {failure.kind}: {failure.detail}".splitlines())
    setup = f"import os\n\nos.environ.update({dict(environment)})\n\n"
    return f"{comment}{setup}{IMPORTS}{program.source()}check(program, arguments, donated)\n"
