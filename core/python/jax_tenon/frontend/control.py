"""Readers of calls, control flow, tuples and tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax_tenon.frontend.attributes import optional
from jax_tenon.frontend.contractions import ragged_dot
from jax_tenon.frontend.reader import Scope, leaves, nest, reads
from jax_tenon.graph import array as a
from jax_tenon.graph.builder import emit, emit_tuple
from jax_tenon.graph.ir import Value
from jax_tenon.graph.ops import Op
from jax_tenon.graph.rewrite import inline
from jax_tenon.graph.types import I32, TOKEN


def as_results(op: Any, values: Sequence[Value]) -> list[Any]:
    return nest([result.type for result in op.results], iter(values))


@reads("func.call")
def call(scope: Scope, op: Any, *operands: Any) -> list[Any]:
    return as_results(op, inline(scope.module.function(op.attributes["callee"].value), leaves(operands)))


def known_function(scope: Scope, op: Any, name: str, attributes: Any, operands: Sequence[Value]) -> Any:
    """Tenon's own form of a function that StableHLO lacks, or None if it has none."""
    match name.removeprefix("chlo.").removeprefix("mhlo."):
        case "erf" if operands[0].dtype.is_float:
            return a.elementwise(Op.ERF, *operands)
        case "tan":
            return a.elementwise(Op.TAN, *operands)
        case "top_k" | "topk" | "TopK":
            return emit_tuple(Op.TOP_K, operands[:1], scope.results(op), scope.result(op).shape[-1])
        case "ragged_dot":
            numbers = str(attributes["ragged_dot_dimension_numbers"])
            return ragged_dot(operands[0], operands[1], operands[2], numbers, scope.result(op))
    return None


@reads("composite")
def composite(scope: Scope, op: Any, *operands: Any) -> Any:
    name = op.attributes["name"].value
    if name.startswith("chlo."):
        result = known_function(scope, op, name, optional(op, "composite_attributes"), operands)
        if result is not None:
            return result
    return as_results(
        op, inline(scope.module.function(op.attributes["decomposition"].value), leaves(operands))
    )


@reads("while")
def while_loop(scope: Scope, op: Any, *carries: Any) -> list[Any]:
    regions, invariants = scope.regions(list(op.regions))
    return as_results(
        op, emit_tuple(Op.WHILE, (*leaves(carries), *invariants), scope.results(op), None, regions)
    )


@reads("case", "if")
def case(scope: Scope, op: Any, selector: Value) -> list[Any]:
    regions, operands = scope.regions(list(op.regions))
    if op.name == "stablehlo.if":
        selector, regions = a.convert(selector, I32), regions[::-1]
    return as_results(op, emit_tuple(Op.CASE, (selector, *operands), scope.results(op), None, regions))


@reads("tuple")
def make_tuple(_scope: Scope, _op: Any, *members: Any) -> tuple[Any, ...]:
    return members


@reads("get_tuple_element")
def tuple_member(_scope: Scope, op: Any, members: tuple[Any, ...]) -> Any:
    return members[op.attributes["index"].value]


@reads("optimization_barrier")
def unchanged(_scope: Scope, _op: Any, *operands: Any) -> list[Any]:
    return list(operands)


@reads("create_token", "after_all")
def token(*_: Any) -> Value:
    """Effects run in program order anyway, so one token is as good as another."""
    return emit(Op.AFTER_ALL, (), TOKEN, ())
