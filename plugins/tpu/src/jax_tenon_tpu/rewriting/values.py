"""Small questions about MLIR values and ops."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

Op: TypeAlias = Any
Value: TypeAlias = Any

_DTYPES: dict[str, Any] = {"bf16": jnp.bfloat16, "f8E4M3FN": jnp.float8_e4m3fn, "i1": np.bool_}
_KINDS = {"f": "float", "i": "int", "ui": "uint"}
_REPEATED = frozenset(
    {"constant", "convert", "reshape", "add", "compare", "select", "sdy.sharding_constraint"}
)
_DEFINING_ATTRIBUTES = ("value", "comparison_direction", "compare_type")


class MismatchError(Exception):
    """Why a candidate stays as it is, in words for the user."""


def shape(value: Value) -> tuple[int, ...]:
    return tuple(ir.RankedTensorType(value.type).shape)


def element(value: Value) -> str:
    return str(ir.RankedTensorType(value.type).element_type)


def dtype(value: Value) -> np.dtype:
    name = element(value)
    if plain := re.fullmatch(r"(f|i|ui)(8|16|32|64)", name):
        return np.dtype(_KINDS[plain[1]] + plain[2])
    if name not in _DTYPES:
        raise MismatchError(f"the kernel does not take {name}")
    known: np.dtype = np.dtype(_DTYPES[name])
    return known


def byte_count(value: Value) -> int:
    return math.prod(shape(value)) * dtype(value).itemsize


def producer(value: Value) -> Op | None:
    """None for the argument of a block."""
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def users(value: Value) -> list[Op]:
    return [use.owner.operation for use in value.uses]


def attribute(op: Op, name: str) -> Any:
    return op.attributes[name] if name in op.attributes else None  # noqa: SIM401 (older maps have no `get`)


def kind(op: Op | None) -> str:
    """The op's name without "stablehlo.". A composite or a custom call goes by what it stands for."""
    if op is None:
        return "argument"
    name: str = op.name.removeprefix("stablehlo.")
    if name not in ("composite", "custom_call"):
        return name
    target: str = op.attributes["name" if name == "composite" else "call_target_name"].value
    return target if "." in target else f"@{target}"  # a user's own "tanh" is not StableHLO's


def body(function: Op) -> Any:
    return function.regions[0].blocks[0]


def ops_of(block: Any) -> list[Op]:
    return [op.operation for op in block.operations]


def keeps_rows(op: Op | None) -> bool:
    """Whether the result is the operand, when both are seen as [tokens, channels]."""
    if op is not None and kind(op) == "reshape":
        return shape(op.operands[0])[-1:] == shape(op.result)[-1:]
    return kind(op) == "sdy.sharding_constraint"


def behind(value: Value, *kinds: str) -> Value:
    """The value before any run of ops of these kinds."""
    while (op := producer(value)) is not None and kind(op) in kinds:
        value = op.operands[0]
    return value


def unbroadcast(value: Value) -> tuple[Value, list[int]]:
    """The value before it was broadcast, and the axes of `value` that its own long axes became."""
    axes = {axis: axis for axis, length in enumerate(shape(value)) if length != 1}
    while True:
        value = behind(value, "sdy.sharding_constraint")
        if (op := producer(value)) is None or kind(op) != "broadcast_in_dim":
            return value, list(axes.values())
        value, targets = op.operands[0], list(op.attributes["broadcast_dimensions"])
        axes = {axis: axes[targets[axis]] for axis, length in enumerate(shape(value)) if length != 1}


def splat(value: Value) -> float | None:
    """The number that fills a constant, which may have been broadcast and converted."""
    op = producer(unbroadcast(value)[0])
    if op is not None and kind(op) == "convert":
        number = splat(op.operands[0])
        if number is None or element(value) not in ("bf16", "f32"):
            return None
        return float(np.array(number).astype(dtype(value)))
    if op is None or kind(op) != "constant" or not isinstance(op.attributes["value"], ir.DenseElementsAttr):
        return None
    numbers = op.attributes["value"]
    first = numbers.get_splat_value() if numbers.is_splat else None
    return float(first.value) if isinstance(first, ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr) else None


def integer(number: int, element_type: Any) -> Value:
    """A new scalar constant, at the current insertion point."""
    scalar = ir.RankedTensorType.get((), element_type)
    return stablehlo.constant(
        ir.DenseElementsAttr.get_splat(scalar, ir.IntegerAttr.get(element_type, number))
    )


def same(first: Value, second: Value, depth: int = 6) -> bool:
    """Each layer may convert the one input, or work out the one index, for itself."""
    if first == second:
        return True
    one, other = producer(first), producer(second)
    if one is None or other is None or not depth or first.type != second.type:
        return False
    if kind(one) != kind(other) or kind(one) not in _REPEATED:
        return False
    if any(attribute(one, name) != attribute(other, name) for name in _DEFINING_ATTRIBUTES):
        return False
    return all(same(x, y, depth - 1) for x, y in zip(one.operands, other.operands, strict=True))


def erase_unused(ops: Iterable[Op]) -> None:
    """The ops have no effects, and come in the order of their block."""
    for op in reversed(list(ops)):
        if not any(users(result) for result in op.results):
            op.erase()
