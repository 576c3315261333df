"""Propagates unreduced values, of which each device holds a partial result, through linear ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax_tenon.compiler.frontend.meshes import Axis, Sharding
from jax_tenon.compiler.frontend.partitioning.editing import kind, shape
from jax_tenon.compiler.frontend.partitioning.placement import COMBINERS, Placement, is_sharded
from jax_tenon.compiler.frontend.partitioning.rules import ShardingRule, combiner

# They only rearrange their first operand.
_VIEWS = frozenset(
    {"broadcast_in_dim", "transpose", "reshape", "slice", "dynamic_slice", "reverse", "gather"}
    | {"@LayoutConstraint", "@annotate_device_placement"}
)
_LINEAR_IN_FIRST = frozenset({"negate", "divide", "convert", "reduce_precision", "real", "imag"})
_LINEAR_IN_EITHER = frozenset({"multiply", "dot_general", "convolution", "@tenon.ragged_dot"})
# These are linear in several operands together.
_TERMS = {
    "add": slice(2),
    "subtract": slice(2),
    "pad": slice(2),
    "dynamic_update_slice": slice(2),
    "concatenate": slice(None),
    "select": slice(1, 3),
    "scatter": slice(0, 3, 2),
}


def _linear_operands(op: Any, partial: set[int], reduction: str) -> set[int]:
    """The operands that must be unreduced for the result to be, given that those in `partial` are.

    Empty if the op does not commute with the pending reduction.
    """
    name = kind(op)
    if name in ("reduce", "scatter") and combiner(op) != reduction:
        return set()
    if name in _VIEWS or name == "reduce":
        return {0} & partial
    if reduction != "add":
        return set()
    if name in _TERMS:
        terms = set(range(len(op.operands))[_TERMS[name]])
        return terms if terms & partial else set()
    is_rounded = name in ("divide", "convert") and "i" in str(op.result.type.element_type)
    if name in _LINEAR_IN_FIRST and not is_rounded:
        return {0} & partial
    return set(sorted(partial & {0, 1})[:1]) if name in _LINEAR_IN_EITHER else set()


def legalise(placement: Placement, op: Any, rule: ShardingRule, shardings: Sequence[Sharding | None]) -> None:
    """Keeps an axis unreduced only if the op produces or propagates it without a reshard.

    Operands are all-reduced along their other unreduced axes.
    """
    operands, result = shardings[: rule.operands], shardings[-1]
    kept: dict[Axis, set[int]] = {}
    meshes = {x.mesh for x in shardings if x and is_sharded(x)}
    if result is not None and len(op.results) == 1 and len(meshes) == 1 and rule.allows(shardings):
        reduction = COMBINERS[result.reduction]
        made = rule.reduction_axes(shardings) if combiner(op) == reduction else []
        alike = {i: x for i, x in enumerate(operands) if x and COMBINERS[x.reduction] == reduction}
        for axis in result.unreduced:
            if axis in made:
                kept[axis] = set()
            elif linear := _linear_operands(
                op, {i for i, x in alike.items() if axis in x.unreduced}, reduction
            ):
                kept[axis] = linear
    for position, (x, sharding) in enumerate(zip(list(op.operands), operands, strict=True)):
        axes = tuple(axis for axis, linear in kept.items() if position in linear)
        if axes and result is not None:
            dimensions = sharding.dimensions if sharding else ((),) * len(shape(x))
            op.operands[position] = placement.reshard(
                x, replace(result, dimensions=dimensions, unreduced=axes), op
            )
        elif sharding is not None:
            op.operands[position] = placement.reshard(x, replace(sharding, unreduced=()), op)
    results = [x for x in shardings[rule.operands :] if x is not None]
    if any(x.unreduced != tuple(kept) for x in results):
        placement.set_result_shardings(op, [replace(x, unreduced=tuple(kept)) for x in results])
