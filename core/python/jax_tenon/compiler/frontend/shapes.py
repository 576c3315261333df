"""Readers of static data movement: broadcast, reshape, transpose, slice, reverse, pad and concatenate."""

from __future__ import annotations

import math
from typing import Any

from jax_tenon.api.errors import InvalidProgramError, UnsupportedError
from jax_tenon.compiler.frontend.attributes import integers
from jax_tenon.compiler.frontend.reader import Scope, reads
from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.types import I32


@reads("broadcast_in_dim", "dynamic_broadcast_in_dim")
def broadcast_in_dim(scope: Scope, op: Any, x: Value, *_shape: Value) -> Value:
    return a.broadcast_in(x, scope.result(op).shape, integers(op, "broadcast_dimensions"))


@reads("broadcast")
def broadcast(scope: Scope, op: Any, x: Value) -> Value:
    return a.broadcast_to(x, scope.result(op).shape)


@reads("reshape", "dynamic_reshape")
def reshape(scope: Scope, op: Any, x: Value, *_shape: Value) -> Value:
    shape = scope.result(op).shape
    if math.prod(shape) != x.size:
        raise InvalidProgramError("it changes the number of elements")
    return a.reshape(x, shape)


@reads("dynamic_iota")
def dynamic_iota(scope: Scope, op: Any, _shape: Value) -> Value:
    dtype, shape = scope.result(op)
    return a.iota(shape, op.attributes["iota_dimension"].value, dtype)


@reads("transpose")
def transpose(_scope: Scope, op: Any, x: Value) -> Value:
    return a.transpose(x, integers(op, "permutation"))


@reads("slice")
def slice_(_scope: Scope, op: Any, x: Value) -> Value:
    return a.at(
        x, *map(slice, *(integers(op, name) for name in ("start_indices", "limit_indices", "strides")))
    )


@reads("reverse")
def reverse(_scope: Scope, op: Any, x: Value) -> Value:
    axes = integers(op, "dimensions")
    return a.at(x, *(slice(None, None, -1 if d in axes else 1) for d in range(x.rank)))


@reads("pad")
def pad(_scope: Scope, op: Any, x: Value, filler: Value) -> Value:
    low, high, gaps = (integers(op, n) for n in ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return a.pad(x, filler, zip(low, high, gaps, strict=True))


@reads("concatenate")
def concatenate(_scope: Scope, op: Any, *parts: Value) -> Value:
    return a.concatenate(parts, op.attributes["dimension"].value)


@reads("set_dimension_size")
def set_dimension_size(scope: Scope, op: Any, x: Value, size: Value) -> Value:
    if scope.result(op) != x.type or size.splat != x.shape[op.attributes["dimension"].value]:
        raise UnsupportedError("shapes must be known when the program is compiled")
    return x


@reads("get_dimension_size")
def dimension_size(_scope: Scope, op: Any, x: Value) -> Value:
    return a.full((), x.shape[op.attributes["dimension"].value], I32)
