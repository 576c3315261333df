"""The frontend's entry point: parses a program, partitions it if it is sharded, and reads it into a graph."""

from __future__ import annotations

from dataclasses import field
from typing import Any, TypeVar

from jax_tenon.api.errors import InvalidProgramError, UnsupportedError
from jax_tenon.compiler.frontend import (  # noqa: F401  (importing a module registers its readers)
    contractions,
    control,
    elementwise,
    indexing,
    reductions,
    shapes,
)
from jax_tenon.compiler.frontend.parse import legalised, parse
from jax_tenon.compiler.frontend.reader import ModuleReader, device_count
from jax_tenon.compiler.frontend.survey import Survey, check_limits
from jax_tenon.compiler.graph.ir import Graph
from jax_tenon.compiler.graph.ops import Shape
from jax_tenon.executable.program import Spread
from jax_tenon.support.structs import dataclass

T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    """A program's graph, with the donations, memory kinds and shardings of its signature."""

    name: str
    graph: Graph
    donations: dict[int, int | None]  # parameter -> the result that aliases it, or None for any
    parameter_memories: tuple[str, ...]
    result_memories: tuple[str, ...]
    spread: Spread
    layouts: dict[int, Shape] = field(default_factory=dict)  # of the parameters and then the results


def read_program(code: bytes | Survey) -> Source:
    """Reads StableHLO, as text or bytecode, or a VHLO portable artifact. A survey is used up."""
    survey = code if isinstance(code, Survey) else Survey(parse(code))
    module = survey.module
    spread = Spread(device_count(module, "replicas"), device_count(module, "partitions"))
    if spread.partitions > 1:
        from jax_tenon.compiler.frontend.partitioning.pipeline import partition  # most programs never need it

        module, spread = partition(module, spread.replicas, spread.partitions)
        survey = Survey(module)
    try:
        return _read(survey, spread)
    except UnsupportedError:
        check_limits(module)
        lowered = legalised(module)
        if lowered is None:
            raise
    return _read(Survey(lowered), spread)


def _read(survey: Survey, spread: Spread) -> Source:
    reader = ModuleReader(survey)
    graph = reader.main()
    arguments = _attributes(reader.functions["main"], "arg_attrs", len(graph.parameters))
    results = _attributes(reader.functions["main"], "res_attrs", len(graph.results))
    donations: dict[int, int | None] = {}
    for position, attributes in enumerate(arguments):
        wanted = _value(attributes, "tf.aliasing_output", int)
        if wanted is not None and not 0 <= wanted < len(graph.results):
            raise InvalidProgramError(
                f"argument {position} is donated to result {wanted}, which does not exist"
            )
        if wanted is not None or _value(attributes, "jax.buffer_donor", bool):
            donations[position] = wanted
    name = _value(survey.module.operation.attributes, "sym_name", str) or "main"
    modes = [_value(x, "mhlo.layout_mode", str) for x in (*arguments, *results)]
    orders: list[Shape] = []
    if any(modes):
        from jax_tenon.compiler.frontend.layouts import read_layouts, with_layouts

        orders = read_layouts(graph, modes)
        graph = with_layouts(graph, orders[: len(arguments)], orders[len(arguments) :])
    return Source(
        name, graph, donations, _memories(arguments), _memories(results), spread, dict(enumerate(orders))
    )


def _value(attributes: Any, key: str, kind: type[T]) -> T | None:
    if key not in attributes:
        return None
    value = getattr(attributes[key], "value", None)
    if not isinstance(value, kind):
        raise InvalidProgramError(f"the attribute {key} cannot be {attributes[key]}")
    return value


def _attributes(function: Any, key: str, count: int) -> list[Any]:
    listed = list(function.attributes[key]) if key in function.attributes else []
    return listed if len(listed) == count else [{}] * count


def _memories(attributes: list[Any]) -> tuple[str, ...]:
    return tuple(_value(a, "mhlo.memory_kind", str) or "" for a in attributes)
