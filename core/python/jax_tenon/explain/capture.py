"""Watches the compiler and the core while the user's code runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

from jax_tenon import compiler, inspection
from jax_tenon.frontend.module import Source
from jax_tenon.graph.ir import Origin
from jax_tenon.loops.block import Branch, Item, Loop
from jax_tenon.loops.expr import Buffer
from jax_tenon.passes.generator import CodeGenerator
from jax_tenon.program import Launch, Program, walk
from jax_tenon.program_format import encode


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


def _contents(item: Item) -> Contents:
    inner = [x for block in item.blocks for x in block.walk()]
    fused = tuple(dict.fromkeys(origin for x in (inner or [item]) for origin in x.fused))
    schedule = item.describe_schedule()
    if isinstance(item, Loop):
        schedule = "a whole loop" + f" of {item.trips} trips" * (item.trips is not None) + " in one function"
    elif isinstance(item, Branch):
        schedule = "a whole branch in one function"
    depends_on_data = any(
        isinstance(x, Branch) or (isinstance(x, Loop) and x.trips is None) for x in (item, *inner)
    )
    return Contents(fused, schedule, not depends_on_data)


class _WatchedGenerator:
    def __init__(self, generator: CodeGenerator) -> None:
        self._generator = generator
        self.contents: dict[int, Contents] = {}  # by the launch's identity, since equal launches differ

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)

    def launch(self, item: Item, slot_of: Callable[[Buffer], int]) -> Launch | None:
        launch = self._generator.launch(item, slot_of)
        if launch is not None:
            self.contents[id(launch)] = _contents(item)
        return launch


@contextmanager
def capture() -> Iterator[dict[bytes, Captured]]:
    """Yields the programs by their encoding. Their runs are added when the block ends."""
    # A program that comes from a cache never meets the compiler.
    os.environ.update(TENON_CACHE="off", JAX_ENABLE_COMPILATION_CACHE="false")
    programs: dict[bytes, Captured] = {}
    build_program = compiler.build_program

    def build_and_watch(source: Source, generator: CodeGenerator) -> Program:
        watched = _WatchedGenerator(generator)
        program = build_program(source, cast(CodeGenerator, watched))
        known = watched.contents
        contents = {n: known[id(step)] for n, step in enumerate(walk(program.steps)) if id(step) in known}
        programs.setdefault(encode(program), Captured(contents))
        return program

    compiler.build_program = build_and_watch
    try:
        with inspection.record_runs() as runs:
            yield programs
    finally:
        compiler.build_program = build_program
    for run in runs:
        programs.setdefault(run.encoded_program, Captured()).runs.append(run)
