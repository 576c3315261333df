"""Checks a graph's invariants, so that a faulty pass is caught where it ran."""

from __future__ import annotations

from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.ops import ELEMENTWISE, Op, Shape, Window
from jax_tenon.compiler.graph.types import BOOL


class MalformedGraphError(AssertionError):
    pass


def verify(graph: Graph) -> None:
    defined = set(graph.parameters)
    for value in graph.values:
        fault = "uses a value that is not defined before it"
        if not defined.issuperset(value.operands) or (fault := _fault(value)):
            raise MalformedGraphError(f"{value} of {list(value.operands)} {fault}")
        for region in value.regions:
            verify(region)
        defined.add(value)
    if not defined.issuperset(graph.results):
        raise MalformedGraphError("a graph returns a value that it does not define")


def _fault(value: Value) -> str:
    """The invariant that the op breaks, as the end of a sentence, or an empty string."""
    op, operands = value.op, value.operands
    if op in ELEMENTWISE:
        if any(x.shape != value.shape for x in operands):
            return "mixes shapes"
        if len({x.dtype for x in operands[op is Op.SELECT :]}) > 1:
            return "mixes types"
        if op is Op.SELECT and operands[0].dtype is not BOOL:
            return "selects by a non-boolean"
    if op is Op.RESHAPE and value.size != operands[0].size:
        return "changes the number of elements"
    if op in (Op.VIEW, Op.GATHER) and not _in_bounds(value.window, value.shape, operands[0].shape):
        return "reads out of bounds"
    if op is Op.SCATTER and not _in_bounds(value.window, operands[1].shape, value.shape):
        return "writes out of bounds"
    if op in (Op.WHILE, Op.CASE):
        passed = [x.type for x in operands[op is Op.CASE :]]
        if any([p.type for p in region.parameters] != passed for region in value.regions):
            return "passes its regions the wrong types"
        if any(tuple(x.type for x in r.results) != value.types for r in value.regions[op is Op.WHILE :]):
            return "gets the wrong types from its regions"
    return ""


def _in_bounds(window: Window, shape: Shape, array: Shape) -> bool:
    if 0 in shape:
        return True
    for d, (offset, terms, size) in enumerate(zip(window.offsets, window.terms, array, strict=True)):
        reach = [step * (shape[axis] - 1) for axis, step in terms]
        reach += [limit for axis, limit in window.dynamic if axis == d]
        if offset + sum(min(r, 0) for r in reach) < 0 or offset + sum(max(r, 0) for r in reach) >= size:
            return False
    return True
