"""Queries and changes the shardings of a module's values, while they still have their global shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from jax_tenon.compiler.frontend.attributes import optional
from jax_tenon.compiler.frontend.meshes import Axis, Meshes, Sharding, axes_in
from jax_tenon.compiler.frontend.partitioning.editing import (
    collective_attributes,
    create,
    discard,
    fill_combiner,
    placeholder_for,
    replace_op,
    shape,
    table,
)

# Strips the sharding from a replicated value, so that it can be resharded to any mesh.
OFF_MESH = "@tenon.off_mesh"
UNREDUCED = "@tenon.unreduced"
COMBINES_PARTIALS = "tenon.join"  # on an all-reduce that completes partial results
COLLECTIVES = frozenset(
    f"sdy.{name}"
    for name in (
        "all_gather",
        "all_slice",
        "all_to_all",
        "collective_permute",
        "all_reduce",
        "reduce_scatter",
    )
)
TO_UNREDUCED = frozenset({"sdy.sharded_to_unreduced", "sdy.replicated_to_unreduced"})
MANUAL = "sdy.manual_computation"
_KEYS = {
    **dict.fromkeys(COLLECTIVES | TO_UNREDUCED, "out_sharding"),
    MANUAL: "out_shardings",
    **dict.fromkeys(("sdy.reshard", "sdy.sharding_constraint"), "sharding"),
}
COMBINERS = {"": "add", "sum": "add", "max": "maximum", "min": "minimum"}


def is_sharded(sharding: Sharding | None) -> bool:
    """Whether a value is not fully replicated: it has a sharded dimension or an unreduced axis."""
    return sharding is not None and (any(sharding.dimensions) or bool(sharding.unreduced))


def per_value(*shardings: Sharding) -> dict[str, str]:
    return {"sdy.sharding": f"#sdy.sharding_per_value<[{', '.join(map(str, shardings))}]>"}


def even(sharding: Sharding, sizes: Sequence[int]) -> Sharding:
    """Drops minor mesh axes from each dimension until the number of shards divides its size."""
    dimensions = []
    for axes, size in zip(sharding.dimensions, sizes, strict=True):
        count = len(axes)
        while size % math.prod(axis.size for axis in axes[:count]):
            count -= 1
        dimensions.append(axes[:count])
    return replace(sharding, dimensions=tuple(dimensions))


def _without(axes: Sequence[Axis], others: Sequence[Axis]) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if axis not in others)


def _inside(computation: Any, outside: Sharding) -> Sharding:
    """A sharding as the body of a manual computation sees it: without the manual axes."""
    manual = axes_in(outside.mesh, str(optional(computation, "manual_axes"))) if outside.mesh.axes else ()
    free = tuple(_without(axes, manual) for axes in outside.dimensions)
    return replace(outside, dimensions=free, unreduced=_without(outside.unreduced, manual))


class Placement:
    """The shardings of a module's values. None stands for replicated, on no particular mesh."""

    def __init__(self, module: Any) -> None:
        self.meshes = Meshes(module)
        self._lists: dict[Any, list[Sharding]] = {}

    def listed(self, attribute: Any) -> list[Sharding]:
        if attribute not in self._lists:
            is_one = sdy.TensorShardingAttr.isinstance(attribute)
            members = [attribute] if is_one else sdy.TensorShardingPerValueAttr(attribute).shardings
            self._lists[attribute] = [self.meshes.sharding(member) for member in members]
        return self._lists[attribute]

    def of_results(self, op: Any) -> Sequence[Sharding | None]:
        attribute = optional(op, _KEYS.get(op.name, "sdy.sharding"))
        return [None] * len(op.results) if attribute is None else self.listed(attribute)

    def of_signature(self, function: Any, key: str, position: int) -> Sharding | None:
        listed = optional(function, key)
        if listed is None or "sdy.sharding" not in listed[position]:
            return None
        return self.meshes.sharding(listed[position]["sdy.sharding"])

    def of(self, value: Any) -> Sharding | None:
        owner = value.owner
        if not isinstance(owner, ir.Block):
            return self.of_results(owner.operation)[int(ir.OpResult(value).result_number)]
        op, position = owner.owner.operation, int(ir.BlockArgument(value).arg_number)
        if op.name == "func.func":
            return self.of_signature(op, "arg_attrs", position)
        if op.name == "stablehlo.while":
            return self.of_results(op)[position]
        if op.name != MANUAL:
            return None
        return _inside(op, self.listed(op.attributes["in_shardings"])[position])

    def expected_by(self, op: Any) -> Sequence[Sharding | None]:
        """The operand shardings that a data-flow op, such as a loop, requires. Empty for other ops."""
        name = op.name
        if name in ("stablehlo.while", "stablehlo.optimization_barrier"):
            return self.of_results(op)
        if name == MANUAL:
            return self.listed(op.attributes["in_shardings"])
        if not name.endswith(".return"):
            return ()
        parent = op.parent.operation
        if name == "func.return":
            return [self.of_signature(parent, "res_attrs", position) for position in range(len(op.operands))]
        if name == "sdy.return":
            return [sharding and _inside(parent, sharding) for sharding in self.of_results(parent)]
        is_body = parent.name == "stablehlo.while" and op.block == parent.regions[1].blocks[0]
        return self.of_results(parent) if is_body or parent.name == "stablehlo.case" else ()

    def make_even(self, op: Any) -> None:
        for key, values in ((_KEYS.get(op.name, "sdy.sharding"), op.results), ("in_shardings", op.operands)):
            attribute = optional(op, key)
            given = [] if attribute is None else self.listed(attribute)
            if not any(map(is_sharded, given)):
                continue
            evened = [even(sharding, shape(x)) for sharding, x in zip(given, values, strict=True)]
            if evened != given:
                is_one = sdy.TensorShardingAttr.isinstance(attribute)
                text = f"#sdy.sharding{evened[0]}" if is_one else per_value(*evened)["sdy.sharding"]
                op.attributes[key] = ir.Attribute.parse(text)

    def replicate(self, op: Any) -> None:
        """op(x)  ->  slice(op(all_gather(x))), so that every device computes the whole result."""
        for position, x in enumerate(op.operands):
            op.operands[position] = self.reshard(x, None, op)
        self.set_result_shardings(op, None)

    def set_result_shardings(self, op: Any, actual: Sequence[Sharding] | None) -> None:
        """Annotates the results with their actual shardings, and reshards them to what their users expect."""
        expected = self.of_results(op)
        discard(op, "sdy.sharding")
        if actual:
            op.attributes["sdy.sharding"] = ir.Attribute.parse(per_value(*actual)["sdy.sharding"])
        for result, sharding in zip(op.results, expected, strict=False):
            placeholder = placeholder_for(op, result)
            replace_op(placeholder, [self.reshard(result, sharding, placeholder)])

    def reshard(self, x: Any, target: Sharding | None, before: Any) -> Any:
        """Inserts the ops that give `x` the target sharding, and returns the new value.

        Shardy's reshards are sound only on one mesh and with the same unreduced axes, so other changes
        are made by explicit ops.
        """
        source = self.of(x)
        if source == target or not (is_sharded(source) or is_sharded(target)):
            return x
        if 0 in shape(x):
            return create(before, "@AllocateBuffer", [], [x.type], per_value(target) if target else {}).result
        if source is None:
            assert target is not None
            source = replace(target.whole(), unreduced=())
        elif target is None or target.mesh != source.mesh:
            x = self.reshard(x, replace(source.whole(), unreduced=()), before)
            return self.reshard(create(before, OFF_MESH, [x], [x.type]).result, target, before)
        assert target is not None
        kept = target.unreduced if COMBINERS[source.reduction] == COMBINERS[target.reduction] else ()
        if dropped := _without(source.unreduced, kept):
            source = replace(source, unreduced=_without(source.unreduced, dropped))
            x = all_reduce(x, source, dropped, COMBINERS[source.reduction], before)
        gained = _without(target.unreduced, source.unreduced)
        is_sum = COMBINERS[target.reduction] == "add"
        dimensions = tuple(
            now if is_sum and _without(now, gained) == wanted == now[: len(wanted)] else wanted
            for now, wanted in zip(source.dimensions, target.dimensions, strict=True)
        )
        if dimensions != source.dimensions:
            source = replace(source, dimensions=dimensions)
            x = create(before, "sdy.reshard", [x], [x.type], {"sharding": f"#sdy.sharding{source}"}).result
        return _unreduced(x, source, target, gained if is_sum else (), before) if gained else x


def all_reduce(x: Any, result: Sharding, axes: Sequence[Axis], combiner: str, before: Any) -> Any:
    attributes = {
        **collective_attributes(result.mesh.groups(axes)),
        "use_global_device_ids": "unit",
        **per_value(result),
    }
    attributes[COMBINES_PARTIALS] = "unit"
    op = create(before, "all_reduce", [x], [x.type], attributes, regions=1)
    fill_combiner(op, combiner)
    return op.result


def _unreduced(x: Any, source: Sharding, target: Sharding, summed: Sequence[Axis], before: Any) -> Any:
    """Makes `x` unreduced: each device pads its shard with zeros. Later replicas of a shard get all zeros."""
    mesh = target.mesh
    merged = [now[len(wanted) :] for now, wanted in zip(source.dimensions, target.dimensions, strict=True)]
    copies = _without(summed, [axis for axes in merged for axis in axes])
    places = table(np.stack([mesh.index(axes) for axes in (copies, *merged)], 1))
    return create(before, UNREDUCED, [x], [x.type], {"places": places, **per_value(target)}).result
