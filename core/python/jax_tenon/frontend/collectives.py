"""Readers of sharding and communication. A program runs on one device, which is its only peer."""

from __future__ import annotations

from typing import Any

from jax_tenon.errors import UnsupportedError
from jax_tenon.frontend.reader import Scope, reads
from jax_tenon.graph import array as a
from jax_tenon.graph.ir import Value
from jax_tenon.graph.types import U32


@reads("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "cross-replica-sum")
@reads("collective_broadcast", "collective_reduce")
@reads("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier", "sdy.all_reduce")
@reads("sdy.all_gather", "sdy.all_slice", "sdy.all_to_all", "sdy.collective_permute", "sdy.reduce_scatter")
@reads("sdy.sharded_to_unreduced", "sdy.replicated_to_unreduced")
def exchange_with_self(scope: Scope, op: Any, *operands: Value) -> list[Value]:
    types = scope.results(op)
    if [x.shape for x in operands] != [type.shape for type in types]:
        raise UnsupportedError("it needs more than one device")
    return [a.convert(x, type.dtype) for x, type in zip(operands, types, strict=True)]


@reads("collective_permute")
def permute(_scope: Scope, op: Any, x: Value) -> Value:
    return x if len(op.attributes["source_target_pairs"]) else a.full(x.shape, 0, x.dtype)


@reads("async_start")
def start(scope: Scope, op: Any, *operands: Value) -> tuple[Any, ...]:
    """The work is done at once, and the future is the tuple of its results."""
    block = op.regions[0].blocks[0]
    return tuple(scope.read_block(block, operands[: len(block.arguments)]))


@reads("async_done")
def finish(_scope: Scope, _op: Any, future: tuple[Any, ...]) -> list[Any]:
    return list(future)


@reads("infeed", "outfeed", "send", "recv")
def transfer(*_: Any) -> Value:
    raise UnsupportedError("there are no feeds or channels; use jax.experimental.io_callback")


@reads("replica_id", "partition_id")
def device_number(*_: Any) -> Value:
    return a.full((), 0, U32)


@reads("sdy.sharding_group")
def sharding_group(*_: Any) -> list[Value]:
    return []


@reads("sdy.manual_computation", "sdy.named_computation")
def local_computation(scope: Scope, op: Any, *operands: Value) -> list[Any]:
    block = op.regions[0].blocks[0]
    if [x.type for x in operands] != scope.module.leaf_types([x.type for x in block.arguments]):
        raise UnsupportedError("it needs more than one device")
    return scope.read_block(block, operands)
