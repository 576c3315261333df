"""Runs programs for a time, and reports each failure as a short script."""

from __future__ import annotations

import itertools
import os
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

from jax_tenon.support.worker import Worker
from jax_tenon.tools.conformance.fuzz.trial import Finding
from jax_tenon.tools.conformance.worker import describe_platform, worker_on

_PROGRAMS_PER_WORKER = 50
_THREADS = ("2", "8", "1", "3")
_VARIED = ("TENON_CPU_THREADS", "TENON_CPU_ISA", "JAX_NUM_CPU_DEVICES")


class Mode(Protocol):
    """A kind of program, and the way to judge one."""

    def settings(self, shift: int) -> dict[str, str]:
        """What it adds to the environment of the nth worker."""

    def examine(self, worker: Worker, stock: Worker, seed: int) -> Finding | None: ...

    def tally(self) -> str:
        """Its own counts, for the last line."""


def fuzz(
    mode: Mode, platform: str, seconds: float, first_seed: int, most: int | None, folder: Path | None
) -> int:
    """Returns the number of failures."""
    programs = failures = 0
    deadline = None
    with worker_on("cpu") as stock:
        for settings, seeds in _shifts(mode, first_seed, most):
            with worker_on(platform, settings) as worker:
                if deadline is None:
                    print(
                        f"Fuzzing {describe_platform(worker, platform)}, from seed {first_seed}", flush=True
                    )
                    deadline = time.monotonic() + seconds
                else:
                    print(f"{programs} programs so far, {failures} failed", file=sys.stderr, flush=True)
                for seed in seeds:
                    programs += 1
                    if (finding := mode.examine(worker, stock, seed)) is not None:
                        failures += 1
                        environment = {"JAX_PLATFORMS": platform, "JAX_ENABLE_X64": "1", **settings}
                        _report(finding, seed, environment, folder)
                    if time.monotonic() > deadline:
                        break
            if time.monotonic() > deadline:
                break
    print(f"{programs} programs ({mode.tally()}), {failures} failures", flush=True)
    return failures


def _shifts(mode: Mode, first_seed: int, most: int | None) -> Iterator[tuple[dict[str, str], range]]:
    """Each worker's settings and seeds. A seed always gets the same settings, unless the user set them."""
    for shift in itertools.count(first_seed // _PROGRAMS_PER_WORKER):
        start, stop = max(first_seed, shift * _PROGRAMS_PER_WORKER), (shift + 1) * _PROGRAMS_PER_WORKER
        seeds = range(start, stop if most is None else min(stop, first_seed + most))
        if not seeds:
            return
        settings = {"TENON_CPU_THREADS": _THREADS[shift % len(_THREADS)]}
        if shift % 3 == 2:
            settings["TENON_CPU_ISA"] = "baseline"
        settings |= mode.settings(shift)
        yield settings | {x: os.environ[x] for x in _VARIED if x in os.environ}, seeds


def _report(finding: Finding, seed: int, environment: Mapping[str, str], folder: Path | None) -> None:
    kind, detail = finding.failure
    comment = "".join(f"# {line}\n" for line in f"Seed {seed}, {kind}: {detail}".splitlines())
    script = f"{comment}import os\n\nos.environ.update({dict(environment)})\n\n{finding.source}"
    if folder is None:
        print(script, flush=True)
    else:
        (path := folder / f"seed_{seed}.py").write_text(script)
        print(f"{path}: {kind}: {detail.splitlines()[0][:200]}", flush=True)
