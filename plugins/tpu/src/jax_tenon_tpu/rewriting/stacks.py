"""Weights that are one layer of a stack, as in a `scan` over layers.

A kernel's operand is a whole array, so a slice would be copied. The grouped kernel can take the stack
itself: each layer is an expert, and all tokens go to one of them.
"""

from __future__ import annotations

from dataclasses import replace

from jaxlib.mlir import ir

from jax_tenon_tpu.rewriting import values as v
from jax_tenon_tpu.rewriting.matching import Match
from jax_tenon_tpu.rewriting.values import Value


def over_stacks(match: Match) -> Match | None:
    """The same MLP with stacks for weights, if all are sliced at one index."""
    projections = (*match.branches, match.down)
    if match.down.group_sizes is not None or any(each.columns for each in projections):
        return None
    found = [pair for each in projections if (pair := _stack_and_index(each.weights))]
    if len(found) < len(projections):
        return None
    stack, index = found[0]
    if not all(v.shape(x)[0] == v.shape(stack)[0] and v.same(i, index) for x, i in found):
        return None
    *branches, down = (replace(each, weights=x) for each, (x, _) in zip(projections, found, strict=True))
    return replace(match, branches=tuple(branches), down=down, layer=index)


def _stack_and_index(weights: Value) -> tuple[Value, Value] | None:
    op = v.producer(v.behind(weights, "reshape"))
    if op is None or v.kind(op) not in ("slice", "dynamic_slice"):
        return None
    stack = op.operands[0]
    if v.shape(op.result) != (1, *v.shape(weights)) or v.shape(stack)[1:] != v.shape(weights):
        return None
    if v.kind(op) == "dynamic_slice":  # the other starts are clamped to 0
        return stack, op.operands[1]
    # As an operand, so that the layers share one kernel.
    with ir.InsertionPoint(op):
        return stack, v.integer(next(iter(op.attributes["start_indices"])), ir.IntegerType.get_signless(32))
