"""The compiler: StableHLO in, an executable's bytes out."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from jax_tenon.api.backend import Backend
from jax_tenon.choices.options import Tuning, tuned_by
from jax_tenon.choices.winners import winners_for
from jax_tenon.compiler.bufferize.assignment import assign_buffers
from jax_tenon.compiler.bufferize.steps import StepWriter, array_type
from jax_tenon.compiler.frontend.module import Source, read_program
from jax_tenon.compiler.graph.ops import TensorType
from jax_tenon.compiler.loops.block import Item
from jax_tenon.compiler.loops.expr import Buffer
from jax_tenon.compiler.pipeline import run_passes
from jax_tenon.compiler.targets.generator import CodeGenerator
from jax_tenon.compiler.transforms.library_calls import Offer
from jax_tenon.executable.format import encode
from jax_tenon.executable.program import Output, Parameter, Program
from jax_tenon.support.dump import dump


@dataclass
class Decisions:
    """What the compiler knows about a program and the executable does not."""

    offers: list[Offer] = field(default_factory=list)
    launched: dict[int, Item] = field(default_factory=dict)  # by the step's identity
    arguments: list[Buffer] = field(default_factory=list)


def compile_program(backend: Backend, code: bytes, target: str, decisions: Decisions | None = None) -> bytes:
    winners = winners_for(backend, target)
    with _without_collection(), tuned_by(Tuning(winners) if winners else None):
        program = build_program(read_program(code), backend.code_generator(target), decisions)
        for compiled in program.objects:
            dump("object.bin", partial(bytes, compiled))
        return encode(program)


@contextmanager
def _without_collection() -> Iterator[None]:
    """The compiler makes many objects, and each full collection that they set off walks all of JAX's."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def build_program(source: Source, generator: CodeGenerator, decisions: Decisions | None = None) -> Program:
    decisions = decisions or Decisions()
    argument_types = [x.type for x in source.graph.parameters]
    result_types = [x.type for x in source.graph.results]
    block = run_passes(source.graph, generator, decisions.offers)

    arguments = [Buffer(_bytes(type), f"argument {i}") for i, type in enumerate(argument_types)]
    donors = _donors(source, argument_types, result_types)
    results = [
        arguments[donors[i]] if i in donors else Buffer(_bytes(type), f"result {i}")
        for i, type in enumerate(result_types)
    ]
    donated = set(donors.values())
    assign_buffers(block, arguments, [arguments[i] for i in donated], results)

    writer = StepWriter(generator)
    parameters = tuple(
        Parameter(array_type(type), writer.slot(arguments[i]), i in donated, source.parameter_memories[i])
        for i, type in enumerate(argument_types)
    )
    outputs = tuple(
        Output(array_type(type), writer.slot(results[i]), source.result_memories[i])
        for i, type in enumerate(result_types)
    )
    steps = writer.steps(block)
    decisions.launched, decisions.arguments = writer.launched, arguments
    return Program(source.name, writer.objects(), writer.slots(), parameters, outputs, steps, source.spread)


def _bytes(type: TensorType) -> int:
    return math.prod(type.shape) * type.dtype.size


def _donors(source: Source, arguments: list[TensorType], results: list[TensorType]) -> dict[int, int]:
    """For each result that takes over an argument's memory, that argument."""
    donors: dict[int, int] = {}
    for argument, wanted in sorted(source.donations.items(), key=lambda pair: pair[1] is None):
        candidates = range(len(results)) if wanted is None else range(len(results))[wanted : wanted + 1]
        fitting = (
            i for i in candidates if i not in donors and _bytes(results[i]) == _bytes(arguments[argument])
        )
        if (result := next(fitting, None)) is not None:
            donors[result] = argument
    return donors
