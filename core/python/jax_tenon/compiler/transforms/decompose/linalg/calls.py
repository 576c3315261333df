"""Reads LAPACK's custom calls, and replaces one by a routine in the graph IR."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from jax_tenon.compiler.graph import array as xp
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Call, Shape, Solve
from jax_tenon.compiler.transforms.decompose.linalg.signatures import is_well_formed

# Takes the call and its operands as the program wrote them, before any change of layout.
Routine: TypeAlias = Callable[..., Sequence[Value]]
_LAPACK_TARGET = re.compile(r"lapack_([sdcz])(\w+)_ffi")


def routine_name(call: Call) -> str:
    """LAPACK's name without its type letter, such as "getrf". Empty for a call that has to stay."""
    match = _LAPACK_TARGET.fullmatch(call.target)
    if not match or call.is_packed or not is_well_formed(call, match[1], match[2]):
        return ""
    # LAPACK reads memory, so in any other layout it works on other matrices than the program names.
    orders = (*call.operand_orders, *call.result_orders)
    rank = max(map(len, orders))
    lower_are_plain = all(list(order) == sorted(order) for order in orders if len(order) < rank)
    return match[2] if lower_are_plain and _is_lapacks_order(*(x for x in orders if len(x) == rank)) else ""


def letter(call: Call, name: str) -> str:
    return chr(int(call.attributes[name]))


def solve_form(trsm: Call) -> Solve:
    side, triangle, unit, transpose = (letter(trsm, name) for name in ("side", "uplo", "diag", "trans_x"))
    return Solve(side == "L", triangle == "L", unit == "U", transpose != "N", transpose == "C")


def _is_lapacks_order(*orders: Shape) -> bool:
    """Whether each layout is a row-major batch of column-major matrices."""
    return all(order == (*range(len(order) - 2), len(order) - 1, len(order) - 2) for order in orders)


def gesdd_results(call: Call, a: Value, values: Value, failed: Value, *vectors: Value) -> Sequence[Value]:
    """U and V* are filled with zeros if they are not given."""
    u, vh = vectors or [xp.full(shape, 0, dtype) for dtype, shape in call.result_types[2:4]]
    return a, values, u, vh, failed


def wide(x: Value) -> Value:
    return xp.convert(x, x.dtype.wide)


def logical_operands(value: Value) -> list[Value]:
    """A call's operands as the program wrote them, before any change of layout."""
    return [
        xp.transpose(x, [order.index(d) for d in range(x.rank)])
        for x, order in zip(value.operands, value.call.operand_orders, strict=True)
    ]


def replace_call(value: Value, routine: Routine | None) -> Sequence[Value] | None:
    if routine is None:
        return None
    call = value.call
    if not value.operands[0].size:
        return _of_empty_matrix(value)
    results = routine(call, *map(wide, logical_operands(value)))
    placed = zip(results, call.result_orders, value.types, strict=True)
    return [xp.convert(xp.transpose(x, order), type.dtype) for x, order, type in placed]


def _of_empty_matrix(value: Value) -> list[Value]:
    results = [xp.full(shape, 0, dtype) for dtype, shape in value.types]
    if value.call.target == "LuDecomposition":
        results[2] = xp.iota(results[2].shape, -1)
    return results
