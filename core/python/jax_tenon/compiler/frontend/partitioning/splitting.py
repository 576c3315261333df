"""Keeps Shardy's choices to those that give the right answer. Shardy reshards between the two steps."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jaxlib.mlir import ir

from jax_tenon.compiler.frontend.meshes import Axis, Sharding
from jax_tenon.compiler.frontend.partitioning import unreduced
from jax_tenon.compiler.frontend.partitioning.editing import (
    discard,
    kind,
    operations,
    producer,
    shape,
    stand_in,
    substitute,
)
from jax_tenon.compiler.frontend.partitioning.placement import (
    COLLECTIVES,
    JOIN,
    MANUAL,
    OFF_MESH,
    TO_UNREDUCED,
    UNREDUCED,
    Placement,
    all_reduce,
    even,
    is_spread,
)
from jax_tenon.compiler.frontend.partitioning.rules import Rule, combiner, rule_of

_RULE = "tenon.rule"  # an op's place in the list of rules
COMBINER = "tenon.combiner"  # on a reduction or scatter whose results are partial
_MOVES = frozenset({"sdy.reshard", *TO_UNREDUCED, *COLLECTIVES})
# Their values may have any sharding: each source is moved to where its target is, or there is no source.
_FREE = frozenset(
    {"while", "case", "optimization_barrier", "return", "sdy.return", "func.return", "func.func"}
    | {"sdy.constant", "@AllocateBuffer", OFF_MESH, UNREDUCED, MANUAL, *_MOVES}
)


def _is_free(placement: Placement, op: Any) -> bool:
    name = kind(op)
    if name in ("iota", "sdy.constant") and (sharding := placement.of(op.result)) is not None:
        mesh = sharding.mesh
        if sharding.unreduced:
            return False
        if mesh.order or any(axis not in mesh.axes for axes in sharding.dimensions for axis in axes):
            return False  # older versions misnumber these shards
    if name == "iota":  # a shard adds its offset in the element type, which must not round
        return re.fullmatch(r"u?i(8|16|32|64)|f32|f64", str(op.result.type.element_type)) is not None
    return name in _FREE or JOIN in op.attributes


def _spread_ops(placement: Placement, ops: Iterator[Any]) -> Iterator[tuple[Any, list[Sharding | None]]]:
    for op in ops:
        if not _is_free(placement, op):
            shardings = [*map(placement.of, op.operands), *placement.of_results(op)]
            if any(map(is_spread, shardings)):
                yield op, shardings


def _redo_move(placement: Placement, op: Any) -> None:
    x, (target,) = op.operands[0], placement.of_results(op)
    # Going straight there saves the exchanges for a stop on the way.
    while (earlier := producer(x)) is not None and earlier.name == "sdy.reshard":
        stop = placement.of(x)
        if stop is None or stop.unreduced or not is_spread(stop):  # a gathered copy has every shard already
            break
        x = earlier.operands[0]
    substitute(op, [placement.moved(x, target, op)])


def restrict(module: Any) -> list[Rule]:
    """Leaves each op only the factors that it can be split along, evenly. Returns those rules."""
    placement = Placement(module)
    rules: list[Rule] = []
    for op in operations(module.operation):
        placement.make_even(op)
        if op.name == "sdy.propagation_barrier":
            substitute(op, list(op.operands))
        elif op.name in _MOVES:
            _redo_move(placement, op)
        else:
            for position, sharding in enumerate(placement.expected_by(op)):
                op.operands[position] = placement.moved(op.operands[position], sharding, op)
    for op, shardings in _spread_ops(placement, operations(module.operation)):
        rule = rule_of(op)
        if rule is None:
            discard(op, "sdy.sharding_rule")
            placement.run_whole(op)
            continue
        op.attributes["sdy.sharding_rule"] = rule.attribute()
        op.attributes[_RULE] = ir.Attribute.parse(str(len(rules)))
        rules.append(rule)
        if any(sharding and sharding.unreduced for sharding in shardings):
            unreduced.settle(placement, op, rule, shardings)
    return rules


def verify(module: Any, rules: list[Rule]) -> None:
    """Runs whole what Shardy left with shards that do not match, and joins partial results rightly."""
    placement, ops = Placement(module), list(operations(module.operation))
    ruled = [op for op in ops if _RULE in op.attributes]
    for op in [op for op in ops if JOIN in op.attributes]:
        if (earlier := producer(op.operands[0])) is not None and earlier.name == "sdy.all_reduce":
            substitute(earlier, list(earlier.operands))  # Shardy does not see that `op` does this
    for op in ruled:
        rule = rules[op.attributes[_RULE].value]
        shardings = [*map(placement.of, op.operands), *placement.of_results(op)]
        if rule.reduced:
            _drop_sums(placement, op)
        meshes = {x.mesh for x, tensor in zip(shardings, rule.tensors, strict=True) if x and tensor}
        summed = rule.summed_axes(shardings)
        if not rule.allows(shardings) or (summed and len(meshes) > 1):
            placement.run_whole(op)
        elif summed:
            result = shardings[-1] if is_spread(shardings[-1]) else None
            result = result or Sharding(meshes.pop(), ((),) * len(shape(op.result)))
            _join(placement, op, result, summed)
    for op in operations(module.operation):
        if op.name in _MOVES:
            _redo_move(placement, op)


def _join(placement: Placement, op: Any, result: Sharding, summed: list[Axis]) -> None:
    name = combiner(op)
    assert name is not None
    if len(op.regions):
        op.attributes[COMBINER] = ir.StringAttr.get(name)
    if kind(op) == "scatter":  # what is added to must count once
        op.operands[0] = placement.moved(
            op.operands[0], replace(result, unreduced=_merged(result, summed)), op
        )
    if axes := [axis for axis in summed if axis not in result.unreduced]:
        placeholder = stand_in(op, op.result)
        substitute(placeholder, [all_reduce(op.result, result, axes, name, placeholder)])


def _merged(sharding: Sharding, axes: list[Axis]) -> tuple[Axis, ...]:
    """Its unreduced axes and these, in the mesh's order."""
    return tuple(sharding.mesh.others(sharding.mesh.others(list({*sharding.unreduced, *axes}))))


def _drop_sums(placement: Placement, op: Any) -> None:
    """Shardy joins partial results by adding them, whatever the op."""
    for result, sharding in zip(op.results, placement.of_results(op), strict=True):
        for user in [use.owner.operation for use in result.uses]:
            if user.name == "sdy.all_reduce":
                (after,) = placement.of_results(user)
                if after is not None and after.unreduced == (sharding.unreduced if sharding else ()):
                    substitute(user, [result])


def avoid_uneven_steps(module: Any) -> bool:
    """Sends through a gathered copy what Shardy would move by way of uneven shards. Says if there was any."""
    placement, gathered = Placement(module), set()
    for op in operations(module.operation):
        if op.name in COLLECTIVES:
            x, (target,) = op.operands[0], placement.of_results(op)
            assert target is not None
            is_even = even(target, shape(x)) == target
            if x in gathered or not is_even:
                x = placement.moved(x, target if is_even else target.whole(), op)
                substitute(op, [x])
                if not is_even:
                    gathered.add(x)
    return bool(gathered)
