"""Finds, makes and replaces MLIR operations. The module's context must be the current one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from jax_tenon.compiler.frontend.attributes import optional

# With a channel, a collective is among partitions and not replicas.
CHANNEL = "#stablehlo.channel_handle<handle = 1, type = 1>"


def operations(parent: Any) -> Iterator[Any]:
    """Walks the nested ops in pre-order. The caller may replace the current one."""
    for region in parent.regions:
        for block in region.blocks:
            for op in [view.operation for view in block.operations]:
                has_regions = len(op.regions)
                yield op
                if has_regions:
                    yield from operations(op)


def kind(op: Any) -> str:
    """The name without "stablehlo.", or "@" and the target of a custom call."""
    name: str = op.name.removeprefix("stablehlo.")
    return "@" + op.attributes["call_target_name"].value if name == "custom_call" else name


def shape(value: Any) -> tuple[int, ...]:
    type = value.type
    return tuple(type.shape) if isinstance(type, ir.RankedTensorType) else ()


def producer(value: Any) -> Any:
    """The defining op, or None for a block argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def discard(op: Any, *names: str) -> None:
    for name in names:
        if optional(op, name) is not None:
            del op.attributes[name]


def create(
    before: Any,
    name: str,
    operands: Sequence[Any],
    types: Sequence[Any],
    attributes: Mapping[str, Any] | None = None,
    regions: int = 0,
) -> Any:
    """Inserts an op before `before`, or at its end if that is a block.

    `name` has the form that `kind` returns. An attribute that is a string is parsed as MLIR.
    """
    parsed = {
        key: ir.Attribute.parse(x) if isinstance(x, str) else x for key, x in (attributes or {}).items()
    }
    if name.startswith("@"):
        name, parsed["call_target_name"] = "custom_call", ir.StringAttr.get(name[1:])
    location = (before.owner if isinstance(before, ir.Block) else before).location
    name = name if "." in name else f"stablehlo.{name}"
    made = ir.Operation.create(
        name, list(types), list(operands), parsed, regions=regions, loc=location, ip=ir.InsertionPoint(before)
    )
    return made.operation


def fill_combiner(op: Any, name: str) -> None:
    """Makes the op's empty region apply a binary op."""
    with op.location:
        scalar = ir.RankedTensorType.get([], op.result.type.element_type)
        block = op.regions[0].blocks.append(scalar, scalar)
    create(block, "return", create(block, name, block.arguments, [scalar]).results, [])


def replace_op(op: Any, values: Sequence[Any]) -> None:
    """Replaces all uses of the op's results, and erases it."""
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def placeholder_for(op: Any, value: Any) -> Any:
    """Moves the uses of `value` to a placeholder after `op`, so that new ops can go between the two."""
    placeholder = create(op, "@tenon.placeholder", [], [value.type])
    placeholder.move_after(op)
    value.replace_all_uses_with(placeholder.result)
    return placeholder


def table(rows: Any) -> Any:
    return ir.DenseElementsAttr.get(np.ascontiguousarray(rows, np.int64))


def collective_attributes(groups: Sequence[Sequence[int]]) -> dict[str, Any]:
    """The attributes of a collective over these groups of partitions."""
    return {"replica_groups": table(groups), "channel_handle": CHANNEL}
