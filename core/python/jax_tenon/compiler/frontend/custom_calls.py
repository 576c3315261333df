"""Reads custom calls: XLA's built-in ones, and calls to FFI handlers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax_tenon.api.errors import InvalidProgramError, UnsupportedError
from jax_tenon.compiler.frontend.attributes import flag, optional, read_dtype, read_elements, read_type
from jax_tenon.compiler.frontend.control import as_results, read_builtin
from jax_tenon.compiler.frontend.reader import Nested, ReadResults, Scope, leaves, reads
from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph import bodies
from jax_tenon.compiler.graph.bodies import Body
from jax_tenon.compiler.graph.builder import emit_tuple
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Call, Op, Shape, TensorType
from jax_tenon.compiler.graph.types import BOOL

# On a batched call: the elements of its first operand before partitioning.
GLOBAL_SIZE = "tenon.global_size"
# Hints about placement, layout and order, which change no value on one device with one memory.
_ANNOTATIONS = frozenset(
    {"Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape", "LayoutConstraint"}
    | {"annotate_device_placement", "MoveToHost", "MoveToDevice", "Pin", "Unpin", "control_dep"}
)
_ARRAY_TYPES = {"I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8", "F32": "f4", "F64": "f8", "Bool": "?"}


@reads("custom_call")
def custom_call(scope: Scope, op: Any, *nested: Nested) -> ReadResults:
    target, operands, types = op.attributes["call_target_name"].value, leaves(nested), scope.results(op)
    if target in _ANNOTATIONS or target.startswith("xla.sdy."):
        return list(nested[: len(op.results)])
    if target in ("AllocateBuffer", "CreateBuffer"):
        return [a.full(shape, 0, dtype) for dtype, shape in types]
    if target == "shape_assertion" or target.startswith("stablehlo.dynamic_"):
        raise UnsupportedError("shapes must be known when the program is compiled")
    if target == "tenon.ragged_dot":
        lhs, rhs, sizes = operands
        from jax_tenon.compiler.frontend.ragged import ragged_dot

        return ragged_dot(lhs, rhs, sizes, op.attributes["dimension_numbers"], types[0])
    if target == "tenon.threefry2x32":
        from jax_tenon.compiler.frontend.randomness import threefry

        return threefry(*operands)
    if target == "tenon.shard":
        from jax_tenon.compiler.frontend.collectives import shard

        return shard(scope, op, *operands)
    if target == "tenon.unreduced":
        from jax_tenon.compiler.frontend.collectives import unreduced

        return unreduced(scope, op, *operands)
    if target == "ragged_all_to_all":
        from jax_tenon.compiler.frontend.collectives import ragged_all_to_all

        return ragged_all_to_all(scope, op.attributes["backend_config"], operands)
    if target == "ApproxTopK":
        return _exact_top_k(scope, op, operands, types)
    if target.startswith("mhlo.") or target == "TopK":
        result = read_builtin(scope, op, target, optional(op, "mhlo.attributes"), operands)
        if result is not None:
            return result
    operand_types = tuple(x.type for x in operands)
    operand_orders = _layouts(op, "operand_layouts", operand_types)
    result_orders = _layouts(op, "result_layouts", types)
    orders, has_effect = (operand_orders, result_orders), flag(op, "has_side_effect")
    call = Call(target, _configuration(op), operand_types, tuple(types), *orders, _aliases(op), has_effect)
    if (whole := optional(op, GLOBAL_SIZE)) is not None and operands[0].size:
        call = replace(call, shards=whole.value // operands[0].size)
    stored = [
        TensorType(t, tuple(s[d] for d in order)) for (t, s), order in zip(types, result_orders, strict=True)
    ]
    results = emit_tuple(Op.CUSTOM_CALL, map(_transposed, operands, operand_orders), stored, call)
    inverses = ([order.index(d) for d in range(len(order))] for order in result_orders)
    return as_results(op, list(map(_transposed, results, inverses)))


def _transposed(x: Value, order: Sequence[int]) -> Value:
    return a.transpose(x, order) if x.rank > 1 else x


def _exact_top_k(scope: Scope, op: Any, operands: list[Value], types: list[TensorType]) -> list[Value]:
    """ApproxTopK(xs)  ->  slice(sort(xs))."""
    axis, arrays = int(_configuration(op)["reduction_dim"]), operands[: len(types)]
    comparator = scope.module.function(op.attributes["called_computations"][0].value)
    expected = [TensorType(x.dtype, ()) for x in arrays for _ in range(2)], [TensorType(BOOL, ())]
    if ([x.type for x in comparator.parameters], [x.type for x in comparator.results]) != expected:
        raise InvalidProgramError("its comparator has the wrong types")
    if len({x.shape for x in arrays}) != 1:
        raise InvalidProgramError("its arrays differ in shape")
    ordered = bodies.sort(Body(comparator).simplified(), arrays, range(arrays[0].rank)[axis])
    return [a.along(x, axis, slice(types[0].shape[axis])) for x in ordered]


def _layouts(op: Any, name: str, types: Sequence[TensorType]) -> tuple[Shape, ...]:
    """Each array's axes from major to minor. XLA lists them from minor to major."""
    layouts = optional(op, name)
    if layouts is None or len(layouts) != len(types):
        return tuple(tuple(range(len(type.shape))) for type in types)
    return tuple(tuple(int(layout[i]) for i in reversed(range(len(layout)))) for layout in layouts)


def _aliases(op: Any) -> tuple[tuple[int, int], ...]:
    aliases = map(stablehlo.OutputOperandAlias, optional(op, "output_operand_aliases") or ())
    return tuple((alias.operand_index, next(iter(alias.output_tuple_indices), 0)) for alias in aliases)


def _configuration(op: Any) -> dict[str, Any]:
    for name in ("mhlo.backend_config", "backend_config"):
        attribute = optional(op, name)
        if isinstance(attribute, ir.DictAttr):
            return dict(_ffi_attribute(attribute))
    return (
        {"backend_config": attribute.value_bytes} if attribute is not None and attribute.value_bytes else {}
    )


def _ffi_attribute(attribute: Any) -> Any:
    if isinstance(attribute, ir.DictAttr):
        return {
            entry.name: _ffi_attribute(entry.attr)
            for entry in map(attribute.__getitem__, range(len(attribute)))
        }
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes
    if isinstance(attribute, ir.BoolAttr):
        return np.bool_(attribute.value)
    if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr):
        dtype = read_dtype(attribute.type)
        return dtype.numpy.type(dtype.wrap(attribute.value) if dtype.is_integer else attribute.value)
    if isinstance(attribute, ir.DenseElementsAttr):
        type = read_type(attribute.type)
        return np.broadcast_to(read_elements(attribute, type), type.shape).flatten()
    for name, code in _ARRAY_TYPES.items():
        if isinstance(attribute, getattr(ir, f"Dense{name}ArrayAttr")):
            return np.array(list(attribute), code)
    raise UnsupportedError(f"the attribute {attribute}, which the XLA FFI cannot pass")
