"""The steps around Shardy's conversion from global shapes to those of one device."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxlib.mlir import ir

from jax_tenon.compiler.frontend.attributes import optional
from jax_tenon.compiler.frontend.meshes import axes_in
from jax_tenon.compiler.frontend.partitioning.editing import (
    CHANNEL,
    among,
    create,
    fill_combiner,
    kind,
    operations,
    producer,
    shape,
    stand_in,
    substitute,
    table,
)
from jax_tenon.compiler.frontend.partitioning.placement import JOIN, MANUAL, OFF_MESH, Placement, per_value
from jax_tenon.compiler.frontend.partitioning.preparation import FOREIGN, OWNER
from jax_tenon.compiler.frontend.partitioning.splitting import COMBINER

# The conversion aborts on valid forms of these, or leaves their attributes behind. As custom calls,
# they only have their types changed. So it is with partial reductions, which some versions join again.
_DISGUISED = frozenset({"dot_general", "convolution", "pad", "dynamic_slice"})
_DISGUISE = "@tenon.disguised."
_LOOP = "@tenon.loop"
_COPIES = "tenon.copies"  # on a stateful draw: the groups of devices that must get the same numbers


def disguise(module: Any, partitions: int) -> None:
    placement = Placement(module)
    for op in operations(module.operation):
        if kind(op) == "rng":
            op.attributes[_COPIES] = table(_copies(placement, op, partitions))
        elif op.name == "sdy.collective_permute":
            _spell_out_permute(placement, op)
        elif op.name == "sdy.all_slice" and not _scatter_while_reducing(placement, op):
            _spell_out_slice(placement, op)
    for op in [x for x in operations(module.operation) if kind(x) in _DISGUISED or COMBINER in x.attributes]:
        own = {x.name: x.attr for x in map(op.attributes.__getitem__, range(len(op.attributes)))}
        own.pop("sdy.sharding_rule", None)
        attributes = {"sdy.sharding": own.pop("sdy.sharding")} if "sdy.sharding" in own else {}
        attributes["own"] = ir.DictAttr.get(own)
        substitute(op, create(op, _DISGUISE + kind(op), op.operands, [op.result.type], attributes).results)
    for op in [
        x for x in operations(module.operation) if kind(x) == "while" and "sdy.sharding" in x.attributes
    ]:
        _disguise_loop(op)


def _copies(placement: Placement, op: Any, partitions: int) -> list[list[int]]:
    """The groups of devices that only differ along axes which are not manual around the op."""
    manual, shardings = "", []
    while (op := op.parent.operation).name != "func.func":
        if op.name == MANUAL:
            manual += str(op.attributes["manual_axes"])
            shardings += [*placement.expected_by(op), *placement.of_results(op)]
    mesh = next((x.mesh for x in shardings if x and x.mesh.axes), None)
    if mesh is not None and mesh.size == partitions:
        return mesh.groups(mesh.others(axes_in(mesh, manual)))
    return [[number] for number in range(partitions)] if manual else [list(range(partitions))]


def _spell_out_permute(placement: Placement, op: Any) -> None:
    """Older versions misnumber the shards along a part of an axis, here and in a slice."""
    source, (target,) = placement.of(op.operands[0]), placement.of_results(op)
    assert source is not None and target is not None
    pairs = list(zip(source.partitions(), target.partitions(), strict=True))
    attributes = {"source_target_pairs": table(pairs), "channel_handle": CHANNEL, **per_value(target)}
    substitute(op, create(op, "collective_permute", op.operands, [op.result.type], attributes).results)


def _scatter_while_reducing(placement: Placement, op: Any) -> bool:
    """An all-reduce of which each member keeps a different slice moves half as much as a reduce-scatter."""
    x, (target,) = op.operands[0], placement.of_results(op)
    join, source = producer(x), placement.of(x)
    if join is None or JOIN not in join.attributes or len(list(x.uses)) > 1 or not source or not target:
        return False
    pairs = list(zip(source.dimensions, target.dimensions, strict=True))
    dimension, *others = (d for d, (old, new) in enumerate(pairs) if old != new)
    old, new = pairs[dimension]
    groups = target.mesh.groups(new[len(old) :])
    joined = np.array(join.attributes["replica_groups"]).tolist()
    if others or new[: len(old)] != old or set(map(frozenset, groups)) != set(map(frozenset, joined)):
        return False
    if join.block != op.block:  # it would be done again at each turn of a loop
        return False
    own = {
        **among(groups),
        "channel_handle": join.attributes["channel_handle"],
        "use_global_device_ids": ir.UnitAttr.get(),
        "scatter_dimension": ir.Attribute.parse(str(dimension)),
        COMBINER: ir.StringAttr.get(_ends(join.regions[0].blocks[0])[0].name),
    }
    attributes = {"own": ir.DictAttr.get(own), **per_value(target)}
    substitute(op, create(op, _DISGUISE + "reduce_scatter", join.operands, [x.type], attributes).results)
    join.erase()
    return True


def _spell_out_slice(placement: Placement, op: Any) -> None:
    (target,) = placement.of_results(op)
    assert target is not None
    source = placement.of(op.operands[0]) or target.whole()
    finer = zip(target.dimensions, target.parts, source.parts, strict=True)
    places = np.stack([target.mesh.index(axes) % (parts // before) for axes, parts, before in finer], 1)
    attributes = {"places": table(places), **per_value(target)}
    substitute(op, create(op, "@tenon.shard", op.operands, [op.result.type], attributes).results)


def _disguise_loop(loop: Any) -> None:
    """Older versions leave a loop's block arguments global. As a `case` it has none."""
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
    substitute(loop, case.results)


def _restore_loop(start: Any) -> None:
    (case,) = (use.owner.operation for use in start.result.uses)
    loop = create(case, "while", start.operands, [x.type for x in case.results], regions=2)
    for old, new in zip(case.regions, loop.regions, strict=True):
        old.blocks[0].append_to(new)
        block = new.blocks[0]
        carried, _ = _ends(block)
        substitute(carried, [block.add_argument(x.type, loop.location) for x in carried.results])
    block = loop.regions[0].blocks[0]
    _ends(block)[1].erase()
    _, condition = _ends(block)
    create(block, "return", condition.operands, [])
    condition.erase()
    substitute(case, loop.results)
    start.erase()


def _ends(block: Any) -> tuple[Any, Any]:
    return block.operations[0].operation, block.operations[len(block.operations) - 1].operation


def finish(module: Any, partitions: int) -> None:
    for start in [op for op in operations(module.operation) if kind(op) == _LOOP]:
        _restore_loop(start)
    for op in operations(module.operation):
        name = kind(op)
        if name == OFF_MESH:
            substitute(op, list(op.operands))
        elif name.startswith(_DISGUISE):
            own = op.attributes["own"]
            attributes = {x.name: x.attr for x in map(own.__getitem__, range(len(own)))}
            if "slice_sizes" in attributes:
                attributes["slice_sizes"] = ir.DenseI64ArrayAttr.get(shape(op.result))
            name, combiner = name.removeprefix(_DISGUISE), attributes.get(COMBINER)
            real = create(op, name, op.operands, [op.result.type], attributes, int(combiner is not None))
            if combiner is not None:
                fill_combiner(real, combiner.value)
            substitute(op, real.results)
        elif name == "rng":
            _share_draw(op)
        elif name.startswith(FOREIGN):
            op.attributes["call_target_name"] = ir.StringAttr.get(name.removeprefix(FOREIGN))
            if (owner := optional(op, OWNER)) is not None:
                _run_once(op, owner.value, partitions)


def _share_draw(op: Any) -> None:
    """Each device has drawn other numbers, and those of the first in each group count."""
    groups = np.array(op.attributes[_COPIES]).tolist()
    if len(groups[0]) > 1:
        after = stand_in(op, op.result)
        substitute(
            after, create(after, "collective_broadcast", [op.result], [op.result.type], among(groups)).results
        )


def _run_once(call: Any, owner: int, partitions: int) -> None:
    """The owner makes the call, and sends the results to the others."""
    number, types = ir.Type.parse("tensor<ui32>"), [x.type for x in call.results]
    me = create(call, "partition_id", [], [number]).result
    chosen = create(call, "constant", [], [number], {"value": f"dense<{owner}> : {number}"}).result
    equal = {"comparison_direction": "#stablehlo<comparison_direction EQ>"}
    is_owner = create(call, "compare", [me, chosen], [ir.Type.parse("tensor<i1>")], equal).result
    branch = create(call, "if", [is_owner], types, regions=2)
    group = among([sorted(range(partitions), key=lambda partition: partition != owner)])
    own, other = (region.blocks.append() for region in branch.regions)
    blanks = []
    for old, new in zip(call.results, branch.results, strict=True):
        is_array = isinstance(new.type, ir.RankedTensorType)
        shared = create(call, "collective_broadcast", [new], [new.type], group).result if is_array else new
        old.replace_all_uses_with(shared)
        blanks.append(create(other, "@AllocateBuffer" if is_array else "create_token", [], [new.type]).result)
    create(other, "return", blanks, [])
    call.move_before(create(own, "return", call.results, []))
