"""Watches the compiler and the core while the user's code runs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from jax_tenon.compiler.compilation import Decisions, observing
from jax_tenon.compiler.graph.ir import Origin
from jax_tenon.compiler.loops.block import Branch, Call, Item, Loop
from jax_tenon.compiler.transforms.library_calls import Offer
from jax_tenon.executable.format import encode
from jax_tenon.executable.program import Program, walk
from jax_tenon.runtime import inspection


@dataclass(frozen=True)
class Contents:
    """What the compiler knows about a launch and the executable does not."""

    fused: tuple[Origin, ...] = ()
    schedule: str = ""
    work_is_known: bool = True


@dataclass
class Captured:
    contents: dict[int, Contents] = field(default_factory=dict)  # by step; empty if it was compiled elsewhere
    runs: list[inspection.Run] = field(default_factory=list)
    offers: list[Offer] = field(default_factory=list)


def _contents(item: Item) -> Contents:
    inner = [x for block in item.blocks for x in block.walk()]
    fused = tuple(dict.fromkeys(origin for x in (inner or [item]) for origin in x.fused))
    schedule = item.describe_schedule()
    if isinstance(item, Loop) and not schedule:
        schedule = "a whole loop" + f" of {item.trips} trips" * (item.trips is not None) + " in one function"
    elif isinstance(item, Branch):
        schedule = "a whole branch in one function"
    elif isinstance(item, Call):
        schedule = f"a kernel from {item.call.target}"
    depends_on_data = any(
        isinstance(x, Branch) or (isinstance(x, Loop) and x.trips is None) for x in (item, *inner)
    )
    return Contents(fused, schedule, not depends_on_data)


@contextmanager
def capture() -> Iterator[dict[bytes, Captured]]:
    """Yields the programs by their encoding. Their runs are added when the block ends."""
    # A cache hit skips the compiler, which would leave nothing to observe.
    os.environ.update(TENON_CACHE="off", JAX_ENABLE_COMPILATION_CACHE="false")
    programs: dict[bytes, Captured] = {}

    def observe(program: Program, decisions: Decisions) -> None:
        items = (decisions.launched.get(id(step)) for step in walk(program.steps))
        contents = {n: _contents(item) for n, item in enumerate(items) if item is not None}
        programs.setdefault(encode(program), Captured(contents, offers=decisions.offers))

    with observing(observe), inspection.record_runs() as runs:
        yield programs
    for run in runs:
        programs.setdefault(run.encoded_program, Captured()).runs.append(run)
