"""Readers of collectives. The module has already been through SPMD partitioning."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from jax_tenon.api.errors import InvalidProgramError, UnsupportedError
from jax_tenon.compiler.frontend.attributes import optional, read_elements, read_type
from jax_tenon.compiler.frontend.reader import ModuleReader, Nested, Scope, reads
from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph import bodies, collectives
from jax_tenon.compiler.graph.collectives import ReplicaGroups
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.rounding import keeps_order
from jax_tenon.compiler.graph.types import I32, U32


def _rows(module: ModuleReader, attribute: Any) -> list[list[int]]:
    """The ids in each replica group or source-target pair, without the padding of -1."""
    if not isinstance(attribute, ir.DenseElementsAttr):
        return module.meshes.groups(attribute)
    type = read_type(attribute.type)
    rows = np.broadcast_to(read_elements(attribute, type), type.shape).tolist() if all(type.shape) else []
    return [[number for number in row if number >= 0] for row in rows]


def _has_channel(op: Any) -> bool:
    handle = optional(op, "channel_handle")
    return handle is not None and "handle = 0," not in str(handle)


def _as_ranks(module: ModuleReader, rows: list[list[int]], of_partitions: bool) -> list[list[int]]:
    """Turns groups of partition ids into ranks, once for each replica, or the reverse for replica ids."""
    replicas, partitions = module.replicas, module.partitions
    count = partitions if of_partitions else replicas
    if any(number >= count for row in rows for number in row):
        raise InvalidProgramError(f"it names a device that the program lacks, which has {count}")
    if of_partitions:
        return [[r * partitions + p for p in row] for r in range(replicas) for row in rows]
    return [[r * partitions + p for r in row] for p in range(partitions) for row in rows]


def _require_all_ranks(module: ModuleReader, groups: ReplicaGroups) -> ReplicaGroups:
    devices = module.replicas * module.partitions
    if sorted(rank for group in groups for rank in group) != list(range(devices)):
        raise InvalidProgramError(f"its groups do not name each of the program's {devices} devices once")
    return groups


def _require_equal_sizes(groups: ReplicaGroups) -> ReplicaGroups:
    if len(set(map(len, groups))) > 1:
        raise UnsupportedError("its groups differ in size")
    return groups


def _groups_along(module: ModuleReader, listed: Any, of_partitions: bool) -> ReplicaGroups:
    """The groups of StableHLO's `cross_partition` mode, or else of its `cross_replica` mode."""
    all_ids = [list(range(module.partitions if of_partitions else module.replicas))]
    return _require_all_ranks(
        module, _as_ranks(module, (listed is not None and _rows(module, listed)) or all_ids, of_partitions)
    )


def _replica_groups(module: ModuleReader, op: Any) -> ReplicaGroups:
    """Those of an all-gather, an all-reduce or a reduce-scatter, as ranks.

    StableHLO's modes are, in order: `cross_replica`, `flattened_ids` and `cross_replica_and_partition`.
    """
    listed = op.attributes["replica_groups"]
    if not _has_channel(op):
        return _groups_along(module, listed, of_partitions=False)
    if optional(op, "use_global_device_ids") is not None:
        return _require_all_ranks(module, _rows(module, listed))
    rows, partitions = _rows(module, listed) or [list(range(module.replicas))], module.partitions
    return _require_all_ranks(
        module, [[r * partitions + p for p in range(partitions) for r in row] for row in rows]
    )


def _checked(scope: Scope, op: Any, results: list[Value]) -> list[Value]:
    if [x.type for x in results] != scope.results(op):
        raise InvalidProgramError("its results do not suit the size of its groups")
    return results


def _divisible(x: Value, axis: int, groups: ReplicaGroups) -> Value:
    if x.shape[axis] % len(groups[0]):
        raise InvalidProgramError("the size of its groups does not divide the axis that it splits")
    return x


def _reduce(scope: Scope, op: Any, x: Value, groups: ReplicaGroups, axis: int | None = None) -> Value:
    """An all-reduce or, with an axis, a reduce-scatter."""
    body = scope.body(op.regions[0])
    x, monoid = a.convert(x, body.graph.results[0].dtype), a.monoid_of(body.graph)

    def reducer(stack: Value) -> Value:
        if monoid is not None:
            return a.reduce(monoid, stack, 0)
        (stack,) = bodies.reduce_pairwise(body, [stack])
        rows = (a.along(stack, 0, i) for i in range(stack.shape[0]))
        return reduce(lambda accumulator, row: bodies.apply(body, [accumulator, row], row.shape)[0], rows)

    if monoid is not None and keeps_order(monoid, x.dtype) and len(set(map(len, groups))) == 1:
        return collectives.reduce_product(x, groups, axis)
    if axis is None:
        return collectives.all_reduce(x, groups, reducer, monoid is Op.ADD)
    return collectives.reduce_scatter(x, axis, groups, reducer, monoid is Op.ADD)


@reads("all_reduce")
def all_reduce(scope: Scope, op: Any, *operands: Value) -> list[Value]:
    groups = _replica_groups(scope.module, op)
    return [_reduce(scope, op, x, groups) for x in operands]


@reads("cross-replica-sum")
def cross_replica_sum(scope: Scope, op: Any, x: Value) -> Value:
    return collectives.all_reduce(
        x, _replica_groups(scope.module, op), lambda s: a.reduce(Op.ADD, s, 0), True
    )


@reads("reduce_scatter")
def reduce_scatter(scope: Scope, op: Any, operand: Value) -> list[Value]:
    groups, axis = (
        _require_equal_sizes(_replica_groups(scope.module, op)),
        op.attributes["scatter_dimension"].value,
    )
    return _checked(scope, op, [_reduce(scope, op, _divisible(operand, axis, groups), groups, axis)])


@reads("all_gather")
def all_gather(scope: Scope, op: Any, *operands: Value) -> list[Value]:
    groups, axis = (
        _require_equal_sizes(_replica_groups(scope.module, op)),
        op.attributes["all_gather_dim"].value,
    )
    return _checked(scope, op, [collectives.all_gather(x, axis, groups) for x in operands])


@reads("all_to_all")
def all_to_all(scope: Scope, op: Any, *operands: Value) -> list[Value]:
    groups = _require_equal_sizes(
        _groups_along(scope.module, op.attributes["replica_groups"], _has_channel(op))
    )
    split, concat = (op.attributes[name].value for name in ("split_dimension", "concat_dimension"))
    results = [collectives.all_to_all(_divisible(x, split, groups), split, concat, groups) for x in operands]
    return _checked(scope, op, results)


def _permute(scope: Scope, op: Any, x: Value, pairs: list[list[int]]) -> Value:
    module, of_partitions = scope.module, _has_channel(op)
    source_of = {target: source for source, target in _as_ranks(module, pairs, of_partitions)}
    return collectives.permute(x, _groups_along(module, None, of_partitions), source_of)


@reads("collective_permute")
def permute(scope: Scope, op: Any, x: Value) -> Value:
    return _permute(scope, op, x, _rows(scope.module, op.attributes["source_target_pairs"]))


@reads("collective_broadcast")
def broadcast(scope: Scope, op: Any, *operands: Value) -> list[Value]:
    """collective_broadcast(x)  ->  collective_permute(x) from the first rank of each group to all of it."""
    module = scope.module
    all_ids = [list(range(module.partitions if _has_channel(op) else module.replicas))]
    rows = _rows(module, op.attributes["replica_groups"]) or all_ids
    if len(operands) != len(op.results) and len(all_ids[0]) > 1:
        raise UnsupportedError("a root that is chosen at run time")
    pairs = [[row[0], member] for row in rows for member in row]
    return [_permute(scope, op, x, pairs) for x in operands[: len(op.results)]]


def ragged_all_to_all(scope: Scope, configuration: Any, operands: list[Value]) -> Value:
    x, output, starts, sizes, targets, _received = operands
    groups = _groups_along(scope.module, configuration["replica_groups"], "channel_id" in configuration)
    _require_equal_sizes(groups)
    if x.dtype is not output.dtype or x.shape[1:] != output.shape[1:]:
        raise InvalidProgramError("its operand's rows differ from its output's")
    if sizes.rank != 1 or {starts.shape, targets.shape} != {sizes.shape} or sizes.size % len(groups[0]):
        raise InvalidProgramError("it needs as many offsets and sizes for each device of a group")
    return collectives.ragged_all_to_all(x, output, starts, sizes, targets, groups)


def _own_row(scope: Scope, op: Any) -> list[Value]:
    """This rank's row of the op's `places` table, as scalars."""
    places = np.array(_rows(scope.module, op.attributes["places"]), np.int32)
    rank = collectives.rank(scope.module.replicas * scope.module.partitions)
    return [
        a.reshape(a.dynamic_slice(a.constant(column, I32), [rank], (1,)), ())
        if column.any()
        else a.full((), 0, I32)
        for column in places.T
    ]


def shard(scope: Scope, op: Any, x: Value) -> Value:
    """tenon.shard(x)  ->  dynamic_slice(x). `places` gives each rank's shard index in each dimension."""
    shape = scope.result(op).shape
    return a.dynamic_slice(
        x, [number * size for number, size in zip(_own_row(scope, op), shape, strict=True)], shape
    )


def unreduced(scope: Scope, op: Any, x: Value) -> Value:
    """tenon.unreduced(x)  ->  dynamic_update(zeros, x) on the first copy of a shard, and zeros on others.

    `places` gives each rank's copy index, then its shard index in each dimension.
    """
    (copy, *place), (dtype, shape) = _own_row(scope, op), scope.result(op)
    starts = [number * size for number, size in zip(place, x.shape, strict=True)]
    zeros = a.full(shape, 0, dtype)
    return a.where(copy.eq(0), a.dynamic_update(zeros, x, starts) if starts else x, zeros)


@reads("replica_id", "partition_id")
def device_id(scope: Scope, op: Any) -> Value:
    module = scope.module
    rank = a.convert(collectives.rank(module.replicas * module.partitions), U32)
    if op.name == "stablehlo.replica_id":
        return rank / module.partitions
    return rank % module.partitions if module.replicas > 1 else rank


@reads("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier", "sdy.all_reduce")
@reads("sdy.all_gather", "sdy.all_slice", "sdy.all_to_all", "sdy.collective_permute", "sdy.reduce_scatter")
@reads("sdy.sharded_to_unreduced", "sdy.replicated_to_unreduced", "collective_reduce")
def single_device_collective(scope: Scope, op: Any, *operands: Value) -> list[Value]:
    """collective(x)  ->  x, on one device."""
    module, types = scope.module, scope.results(op)
    devices = module.partitions if op.name.startswith("sdy.") else module.replicas * module.partitions
    if devices > 1 or [x.shape for x in operands] != [type.shape for type in types]:
        raise UnsupportedError("it needs more than one device")
    return [a.convert(x, type.dtype) for x, type in zip(operands, types, strict=True)]


@reads("async_start")
def async_start(scope: Scope, op: Any, *operands: Value) -> Nested:
    """Runs the region synchronously. The future is the tuple of its results."""
    block = op.regions[0].blocks[0]
    return tuple(scope.read_block(block, operands[: len(block.arguments)]))


@reads("async_done")
def async_done(_scope: Scope, _op: Any, future: tuple[Nested, ...]) -> list[Nested]:
    return list(future)


@reads("infeed", "outfeed", "send", "recv")
def transfer(*_: Any) -> Value:
    raise UnsupportedError("there are no feeds or channels; use jax.experimental.io_callback")


@reads("sdy.sharding_group")
def sharding_group(*_: Any) -> list[Value]:
    return []


@reads("sdy.manual_computation", "sdy.named_computation")
def local_computation(scope: Scope, op: Any, *operands: Value) -> list[Nested]:
    """Inlines the region, if its local shapes equal the global ones."""
    block = op.regions[0].blocks[0]
    if [x.type for x in operands] != scope.module.leaf_types([x.type for x in block.arguments]):
        raise UnsupportedError("it needs more than one device")
    return scope.read_block(block, operands)
