"""Workarounds before and after `sdy-convert-global-to-local`, which gives values their per-device shapes."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxlib.mlir import ir

from jax_tenon.compiler.frontend.attributes import optional
from jax_tenon.compiler.frontend.meshes import axes_in
from jax_tenon.compiler.frontend.partitioning.editing import (
    CHANNEL,
    collective_attributes,
    create,
    fill_combiner,
    kind,
    operations,
    placeholder_for,
    producer,
    replace_op,
    shape,
    table,
)
from jax_tenon.compiler.frontend.partitioning.placement import (
    COMBINES_PARTIALS,
    MANUAL,
    OFF_MESH,
    Placement,
    per_value,
)
from jax_tenon.compiler.frontend.partitioning.preparation import FOREIGN, OWNER
from jax_tenon.compiler.frontend.partitioning.splitting import COMBINER

# The conversion aborts on valid forms of these, or fails to update their attributes. Wrapped in a custom
# call, an op only has its types changed. Partial reductions are wrapped too, or some versions would
# all-reduce them a second time.
_WRAPPED_OPS = frozenset({"dot_general", "convolution", "pad", "dynamic_slice"})
_WRAPPER = "@tenon.disguised."
_LOOP = "@tenon.loop"
_RNG_GROUPS = "tenon.copies"  # on an `rng`: the groups of devices that must get the same numbers


def before_conversion(module: Any, partitions: int) -> None:
    """Lowers the ops that the conversion gets wrong, or wraps them in custom calls."""
    placement = Placement(module)
    for op in operations(module.operation):
        if kind(op) == "rng":
            op.attributes[_RNG_GROUPS] = table(_replicated_groups(placement, op, partitions))
        elif op.name == "sdy.collective_permute":
            _lower_permute(placement, op)
        elif op.name == "sdy.all_slice" and not _form_reduce_scatter(placement, op):
            _lower_all_slice(placement, op)
    for op in [
        x for x in operations(module.operation) if kind(x) in _WRAPPED_OPS or COMBINER in x.attributes
    ]:
        own = {x.name: x.attr for x in map(op.attributes.__getitem__, range(len(op.attributes)))}
        own.pop("sdy.sharding_rule", None)
        attributes = {"sdy.sharding": own.pop("sdy.sharding")} if "sdy.sharding" in own else {}
        attributes["own"] = ir.DictAttr.get(own)
        replace_op(op, create(op, _WRAPPER + kind(op), op.operands, [op.result.type], attributes).results)
    for op in [
        x for x in operations(module.operation) if kind(x) == "while" and "sdy.sharding" in x.attributes
    ]:
        _while_to_case(op)


def _replicated_groups(placement: Placement, op: Any, partitions: int) -> list[list[int]]:
    """The groups of devices that differ only along mesh axes that are not manual around the op."""
    manual, shardings = "", []
    while (op := op.parent.operation).name != "func.func":
        if op.name == MANUAL:
            manual += str(op.attributes["manual_axes"])
            shardings += [*placement.expected_by(op), *placement.of_results(op)]
    mesh = next((x.mesh for x in shardings if x and x.mesh.axes), None)
    if mesh is not None and mesh.size == partitions:
        return mesh.groups(mesh.others(axes_in(mesh, manual)))
    return [[number] for number in range(partitions)] if manual else [list(range(partitions))]


def _lower_permute(placement: Placement, op: Any) -> None:
    """sdy.collective_permute  ->  collective_permute. Older Shardy misnumbers shards along a sub-axis."""
    source, (target,) = placement.of(op.operands[0]), placement.of_results(op)
    assert source is not None and target is not None
    pairs = list(zip(source.partitions(), target.partitions(), strict=True))
    attributes = {"source_target_pairs": table(pairs), "channel_handle": CHANNEL, **per_value(target)}
    replace_op(op, create(op, "collective_permute", op.operands, [op.result.type], attributes).results)


def _form_reduce_scatter(placement: Placement, op: Any) -> bool:
    """all_slice(all_reduce(x))  ->  reduce_scatter(x), which moves half the data. Says if it matched."""
    x, (target,) = op.operands[0], placement.of_results(op)
    all_reduce, source = producer(x), placement.of(x)
    if (
        all_reduce is None
        or COMBINES_PARTIALS not in all_reduce.attributes
        or len(list(x.uses)) > 1
        or not source
        or not target
    ):
        return False
    pairs = list(zip(source.dimensions, target.dimensions, strict=True))
    dimension, *others = (d for d, (old, new) in enumerate(pairs) if old != new)
    old, new = pairs[dimension]
    groups = target.mesh.groups(new[len(old) :])
    reduced_groups = np.array(all_reduce.attributes["replica_groups"]).tolist()
    if others or new[: len(old)] != old or set(map(frozenset, groups)) != set(map(frozenset, reduced_groups)):
        return False
    if all_reduce.block != op.block:  # the collective could sink into a loop
        return False
    own = {
        **collective_attributes(groups),
        "channel_handle": all_reduce.attributes["channel_handle"],
        "use_global_device_ids": ir.UnitAttr.get(),
        "scatter_dimension": ir.Attribute.parse(str(dimension)),
        COMBINER: ir.StringAttr.get(_ends(all_reduce.regions[0].blocks[0])[0].name),
    }
    attributes = {"own": ir.DictAttr.get(own), **per_value(target)}
    replace_op(op, create(op, _WRAPPER + "reduce_scatter", all_reduce.operands, [x.type], attributes).results)
    all_reduce.erase()
    return True


def _lower_all_slice(placement: Placement, op: Any) -> None:
    """sdy.all_slice  ->  tenon.shard. Older Shardy misnumbers shards along a sub-axis."""
    (target,) = placement.of_results(op)
    assert target is not None
    source = placement.of(op.operands[0]) or target.whole()
    finer = zip(target.dimensions, target.parts, source.parts, strict=True)
    places = np.stack([target.mesh.index(axes) % (parts // before) for axes, parts, before in finer], 1)
    attributes = {"places": table(places), **per_value(target)}
    replace_op(op, create(op, "@tenon.shard", op.operands, [op.result.type], attributes).results)


def _while_to_case(loop: Any) -> None:
    """while  ->  case, which has no block arguments. Older Shardy leaves those with global shapes."""
    types, sharding = [x.type for x in loop.results], {"sdy.sharding": loop.attributes["sdy.sharding"]}
    start = create(loop, _LOOP, loop.operands, [ir.Type.parse("tensor<i32>")])
    case = create(loop, "case", start.results, types, sharding, regions=2)
    for old, new in zip(loop.regions, case.regions, strict=True):
        old.blocks[0].append_to(new)
        block = new.blocks[0]
        carried = create(block.operations[0].operation, "@tenon.carried", [], types, sharding)
        for result in carried.results:
            block.arguments[0].replace_all_uses_with(result)
            block.erase_argument(0)
    first, last = _ends(case.regions[0].blocks[0])
    create(last, "@tenon.condition", last.operands, [])
    create(last, "return", first.results, [])
    last.erase()
    replace_op(loop, case.results)


def _case_to_while(start: Any) -> None:
    """case  ->  while: the inverse of `_while_to_case`."""
    (case,) = (use.owner.operation for use in start.result.uses)
    loop = create(case, "while", start.operands, [x.type for x in case.results], regions=2)
    for old, new in zip(case.regions, loop.regions, strict=True):
        old.blocks[0].append_to(new)
        block = new.blocks[0]
        carried, _ = _ends(block)
        replace_op(carried, [block.add_argument(x.type, loop.location) for x in carried.results])
    block = loop.regions[0].blocks[0]
    _ends(block)[1].erase()
    _, condition = _ends(block)
    create(block, "return", condition.operands, [])
    condition.erase()
    replace_op(case, loop.results)
    start.erase()


def _ends(block: Any) -> tuple[Any, Any]:
    return block.operations[0].operation, block.operations[len(block.operations) - 1].operation


def after_conversion(module: Any, partitions: int) -> None:
    """Unwraps what `before_conversion` and `prepare` wrapped, and adds the broadcasts that they marked."""
    for start in [op for op in operations(module.operation) if kind(op) == _LOOP]:
        _case_to_while(start)
    for op in operations(module.operation):
        name = kind(op)
        if name == OFF_MESH:
            replace_op(op, list(op.operands))
        elif name.startswith(_WRAPPER):
            own = op.attributes["own"]
            attributes = {x.name: x.attr for x in map(own.__getitem__, range(len(own)))}
            if "slice_sizes" in attributes:
                attributes["slice_sizes"] = ir.DenseI64ArrayAttr.get(shape(op.result))
            name, combiner = name.removeprefix(_WRAPPER), attributes.get(COMBINER)
            real = create(op, name, op.operands, [op.result.type], attributes, int(combiner is not None))
            if combiner is not None:
                fill_combiner(real, combiner.value)
            replace_op(op, real.results)
        elif name == "rng":
            _broadcast_rng(op)
        elif name.startswith(FOREIGN):
            op.attributes["call_target_name"] = ir.StringAttr.get(name.removeprefix(FOREIGN))
            if (owner := optional(op, OWNER)) is not None:
                _run_on_owner(op, owner.value, partitions)


def _broadcast_rng(op: Any) -> None:
    """rng()  ->  collective_broadcast(rng()), since replicas of a value must get the same numbers."""
    groups = np.array(op.attributes[_RNG_GROUPS]).tolist()
    if len(groups[0]) > 1:
        after = placeholder_for(op, op.result)
        replace_op(
            after,
            create(
                after, "collective_broadcast", [op.result], [op.result.type], collective_attributes(groups)
            ).results,
        )


def _run_on_owner(call: Any, owner: int, partitions: int) -> None:
    """call(x)  ->  collective_broadcast(call(x) if partition_id == owner else uninitialised)."""
    number, types = ir.Type.parse("tensor<ui32>"), [x.type for x in call.results]
    partition_id = create(call, "partition_id", [], [number]).result
    chosen = create(call, "constant", [], [number], {"value": f"dense<{owner}> : {number}"}).result
    equal = {"comparison_direction": "#stablehlo<comparison_direction EQ>"}
    is_owner = create(call, "compare", [partition_id, chosen], [ir.Type.parse("tensor<i1>")], equal).result
    branch = create(call, "if", [is_owner], types, regions=2)
    group = collective_attributes([sorted(range(partitions), key=lambda partition: partition != owner)])
    own, other = (region.blocks.append() for region in branch.regions)
    blanks = []
    for old, new in zip(call.results, branch.results, strict=True):
        is_array = isinstance(new.type, ir.RankedTensorType)
        shared = create(call, "collective_broadcast", [new], [new.type], group).result if is_array else new
        old.replace_all_uses_with(shared)
        blanks.append(create(other, "@AllocateBuffer" if is_array else "create_token", [], [new.type]).result)
    create(other, "return", blanks, [])
    call.move_before(create(own, "return", call.results, []))
