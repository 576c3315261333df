"""Corrects Shardy's partitioning: `restrict` runs before it inserts reshards, and `verify` after."""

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
    placeholder_for,
    producer,
    replace_op,
    shape,
)
from jax_tenon.compiler.frontend.partitioning.placement import (
    COLLECTIVES,
    COMBINES_PARTIALS,
    MANUAL,
    OFF_MESH,
    TO_UNREDUCED,
    UNREDUCED,
    Placement,
    all_reduce,
    even,
    is_sharded,
)
from jax_tenon.compiler.frontend.partitioning.preparation import runs_on_shards
from jax_tenon.compiler.frontend.partitioning.rules import ShardingRule, combiner, rule_of

_RULE = "tenon.rule"  # an op's place in the list of rules
COMBINER = "tenon.combiner"  # on a reduction or scatter whose results are partial
_RESHARDS = frozenset({"sdy.reshard", *TO_UNREDUCED, *COLLECTIVES})
# These need no rule: their operands are resharded to match their results, or they have no operands.
_ANY_SHARDING = frozenset(
    {"while", "case", "optimization_barrier", "return", "sdy.return", "func.return", "func.func"}
    | {"sdy.constant", "@AllocateBuffer", OFF_MESH, UNREDUCED, MANUAL, *_RESHARDS}
)


def _takes_any_sharding(placement: Placement, op: Any) -> bool:
    name = kind(op)
    if name in ("iota", "sdy.constant") and (sharding := placement.of(op.result)) is not None:
        mesh = sharding.mesh
        if sharding.unreduced:
            return False
        if mesh.order or any(axis not in mesh.axes for axes in sharding.dimensions for axis in axes):
            return False  # older versions misnumber these shards
    if name == "iota":  # a shard adds its offset in the element type, which must not round
        return re.fullmatch(r"u?i(8|16|32|64)|f32|f64", str(op.result.type.element_type)) is not None
    return name in _ANY_SHARDING or COMBINES_PARTIALS in op.attributes or runs_on_shards(op)


def _sharded_ops(placement: Placement, ops: Iterator[Any]) -> Iterator[tuple[Any, list[Sharding | None]]]:
    for op in ops:
        if not _takes_any_sharding(placement, op):
            shardings = [*map(placement.of, op.operands), *placement.of_results(op)]
            if any(map(is_sharded, shardings)):
                yield op, shardings


def _redo_reshard(placement: Placement, op: Any) -> None:
    """reshard(reshard(x))  ->  reshard(x), rebuilt from the sound steps of `Placement.reshard`."""
    x, (target,) = op.operands[0], placement.of_results(op)
    # Skipping an intermediate sharding saves its collectives.
    while (earlier := producer(x)) is not None and earlier.name == "sdy.reshard":
        intermediate = placement.of(x)
        if (
            intermediate is None or intermediate.unreduced or not is_sharded(intermediate)
        ):  # a gathered copy has every shard already
            break
        x = earlier.operands[0]
    replace_op(op, [placement.reshard(x, target, op)])


def restrict(module: Any) -> list[ShardingRule]:
    """Makes shardings even, and limits each op's rule to the factors that are safe. Returns the rules."""
    placement = Placement(module)
    rules: list[ShardingRule] = []
    for op in operations(module.operation):
        placement.make_even(op)
        if op.name == "sdy.propagation_barrier":
            replace_op(op, list(op.operands))
        elif op.name in _RESHARDS:
            _redo_reshard(placement, op)
        else:
            for position, sharding in enumerate(placement.expected_by(op)):
                op.operands[position] = placement.reshard(op.operands[position], sharding, op)
    for op, shardings in _sharded_ops(placement, operations(module.operation)):
        rule = rule_of(op)
        if rule is None:
            discard(op, "sdy.sharding_rule")
            placement.replicate(op)
            continue
        op.attributes["sdy.sharding_rule"] = rule.attribute()
        op.attributes[_RULE] = ir.Attribute.parse(str(len(rules)))
        rules.append(rule)
        if any(sharding and sharding.unreduced for sharding in shardings):
            unreduced.legalise(placement, op, rule, shardings)
    return rules


def verify(module: Any, rules: list[ShardingRule]) -> None:
    """Replicates each op whose shardings still break its rule, and all-reduces partial results."""
    placement, ops = Placement(module), list(operations(module.operation))
    ruled = [op for op in ops if _RULE in op.attributes]
    for op in [op for op in ops if COMBINES_PARTIALS in op.attributes]:
        if (earlier := producer(op.operands[0])) is not None and earlier.name == "sdy.all_reduce":
            replace_op(earlier, list(earlier.operands))  # Shardy does not see that `op` does this
    for op in ruled:
        rule = rules[op.attributes[_RULE].value]
        shardings = [*map(placement.of, op.operands), *placement.of_results(op)]
        if rule.reduced:
            _drop_all_reduces(placement, op)
        meshes = {x.mesh for x, tensor in zip(shardings, rule.tensors, strict=True) if x and tensor}
        summed = rule.reduction_axes(shardings)
        if not rule.allows(shardings) or (summed and len(meshes) > 1):
            placement.replicate(op)
        elif summed:
            result = shardings[-1] if is_sharded(shardings[-1]) else None
            result = result or Sharding(meshes.pop(), ((),) * len(shape(op.result)))
            _combine_partials(placement, op, result, summed)
    for op in operations(module.operation):
        if op.name in _RESHARDS:
            _redo_reshard(placement, op)


def _combine_partials(placement: Placement, op: Any, result: Sharding, summed: list[Axis]) -> None:
    """op(x)  ->  all_reduce(op(x)) by the op's own combiner, along the axes that must not stay unreduced."""
    name = combiner(op)
    assert name is not None
    if len(op.regions):
        op.attributes[COMBINER] = ir.StringAttr.get(name)
    if kind(op) == "scatter":  # the operand must enter the sum on only one device
        op.operands[0] = placement.reshard(
            op.operands[0], replace(result, unreduced=_merged(result, summed)), op
        )
    if axes := [axis for axis in summed if axis not in result.unreduced]:
        placeholder = placeholder_for(op, op.result)
        replace_op(placeholder, [all_reduce(op.result, result, axes, name, placeholder)])


def _merged(sharding: Sharding, axes: list[Axis]) -> tuple[Axis, ...]:
    """Its unreduced axes and these, in the mesh's order."""
    return tuple(sharding.mesh.others(sharding.mesh.others(list({*sharding.unreduced, *axes}))))


def _drop_all_reduces(placement: Placement, op: Any) -> None:
    """sdy.all_reduce(op(x))  ->  op(x). Shardy always adds partial results, whatever the combiner."""
    for result, sharding in zip(op.results, placement.of_results(op), strict=True):
        for user in [use.owner.operation for use in result.uses]:
            if user.name == "sdy.all_reduce":
                (after,) = placement.of_results(user)
                if after is not None and after.unreduced == (sharding.unreduced if sharding else ()):
                    replace_op(user, [result])


def avoid_uneven_shards(module: Any) -> bool:
    """Reshards through an all-gather where Shardy would make uneven shards. Says if there were any."""
    placement, gathered = Placement(module), set()
    for op in operations(module.operation):
        if op.name in COLLECTIVES:
            x, (target,) = op.operands[0], placement.of_results(op)
            assert target is not None
            is_even = even(target, shape(x)) == target
            if x in gathered or not is_even:
                x = placement.reshard(x, target if is_even else target.whole(), op)
                replace_op(op, [x])
                if not is_even:
                    gathered.add(x)
    return bool(gathered)
