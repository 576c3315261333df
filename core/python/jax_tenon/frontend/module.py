"""Reads a whole program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

from jax_tenon.errors import InvalidProgramError
from jax_tenon.frontend import (  # noqa: F401  (importing a module registers its readers)
    collectives,
    contractions,
    control,
    custom_calls,
    elementwise,
    indexing,
    reductions,
    shapes,
)
from jax_tenon.frontend.parse import parse
from jax_tenon.frontend.reader import ModuleReader
from jax_tenon.graph.ir import Graph


@dataclass(frozen=True)
class Source:
    name: str
    graph: Graph
    donations: dict[int, int | None]  # parameter -> the result that it should become, or None for any
    parameter_memories: tuple[str, ...]
    result_memories: tuple[str, ...]


def read_program(code: bytes) -> Source:
    """Reads StableHLO, as text or bytecode, or a VHLO portable artifact."""
    module = parse(code)
    reader = ModuleReader(module)
    if "main" not in reader.functions:
        raise InvalidProgramError("the program has no function named main")
    graph = reader.function("main")
    arguments = _attributes(reader.functions["main"], "arg_attrs", len(graph.parameters))
    results = _attributes(reader.functions["main"], "res_attrs", len(graph.results))
    donations: dict[int, int | None] = {}
    for position, attributes in enumerate(arguments):
        if "tf.aliasing_output" in attributes:
            donations[position] = attributes["tf.aliasing_output"].value
        elif "jax.buffer_donor" in attributes and attributes["jax.buffer_donor"].value:
            donations[position] = None
    named = module.operation.attributes
    name = ir.StringAttr(named["sym_name"]).value if "sym_name" in named else "main"
    return Source(name, graph, donations, _memories(arguments), _memories(results))


def _attributes(function: Any, key: str, count: int) -> list[Any]:
    listed = list(function.attributes[key]) if key in function.attributes else []
    return listed if len(listed) == count else [{}] * count


def _memories(attributes: list[Any]) -> tuple[str, ...]:
    return tuple(a["mhlo.memory_kind"].value if "mhlo.memory_kind" in a else "" for a in attributes)
