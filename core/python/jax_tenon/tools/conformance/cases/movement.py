"""Cases of the operations that make or move elements."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_tenon.tools.conformance.case import (
    Case,
    Type,
    apply,
    awkward_shape,
    combiner,
    constant,
    covers,
    listed,
    region,
    type_of,
)
from jax_tenon.tools.conformance.elements import I32, I64, Array, Operands, Shape, edges, widened


def _operands(x: Operands, min_rank: int = 0) -> tuple[Array, Array]:
    return x.mixed(3, 5, 11), x.mixed(*awkward_shape(x, min_rank))


@covers("constant")
def _constant(op: str, x: Operands) -> Iterator[Case]:
    for value in (edges(x.element), x.mixed(*awkward_shape(x))):
        yield Case(f"%r:1 = {constant(value)}", [], [type_of(value)])


@covers("iota dynamic_iota", "iufc")
def _iota(op: str, x: Operands) -> Iterator[Case]:
    longest = 2 if x.element.bits == 2 else 5 if x.element.bits <= 8 else 67
    for shape in ((3, longest, 2), (longest, 0)) if x.element.has_zero else ():
        axis, constants = shape.index(longest), [I64.array(shape)] if op == "dynamic_iota" else []
        expected = [np.indices(shape)[axis].astype(x.element.wide)]
        yield apply(
            op, [], [Type(x.element, shape)], constants=constants, expected=expected, iota_dimension=axis
        )


@covers("broadcast")
def _broadcast(op: str, x: Operands) -> Iterator[Case]:
    operand = x.mixed(*awkward_shape(x))
    result = np.broadcast_to(operand, (3, *operand.shape))
    yield apply(op, [operand], [type_of(result)], expected=[widened(result)], broadcast_sizes=[3])


@covers("broadcast_in_dim dynamic_broadcast_in_dim")
def _broadcast_in_dim(op: str, x: Operands) -> Iterator[Case]:
    any_shape = awkward_shape(x)
    for operand, shape, dimensions in (
        (x.mixed(11, 1, 3), (3, 2, 11, 5), [2, 3, 0]),
        (x.mixed(*any_shape), (*any_shape, 3), [*range(len(any_shape))]),
    ):
        constants = [I64.array(shape)] if op.startswith("dynamic") else []
        yield apply(
            op, [operand], [Type(x.element, shape)], constants=constants, broadcast_dimensions=dimensions
        )


@covers("reshape dynamic_reshape")
def _reshape(op: str, x: Operands) -> Iterator[Case]:
    for operand in _operands(x):
        shape = (1, *operand.shape[::-1])
        yield apply(
            op, [operand], [Type(x.element, shape)], constants=[I64.array(shape)] * op.startswith("dynamic")
        )


@covers("transpose")
def _transpose(op: str, x: Operands) -> Iterator[Case]:
    for operand in (x.mixed(17, 19), x.mixed(*awkward_shape(x))):
        order = [1, 0] if operand.ndim == 2 else x.random.permutation(operand.ndim).tolist()
        yield apply(op, [operand], [type_of(operand.transpose(order))], permutation=order)


@covers("reverse")
def _reverse(op: str, x: Operands) -> Iterator[Case]:
    for operand in _operands(x):
        yield apply(op, [operand], [type_of(operand)], dimensions=[*range(0, operand.ndim, 2)])


@covers("slice real_dynamic_slice")
def _slice(op: str, x: Operands) -> Iterator[Case]:
    for operand in _operands(x, 1):
        starts, strides = [n // 3 for n in operand.shape], [1 + d % 3 for d in range(operand.ndim)]
        result = operand[tuple(map(slice, starts, operand.shape, strides))]
        if op == "slice":
            yield apply(
                op,
                [operand],
                [type_of(result)],
                start_indices=starts,
                limit_indices=operand.shape,
                strides=strides,
            )
        else:
            constants = [I64.array(v) for v in (starts, operand.shape, strides)]
            yield apply(op, [operand], [type_of(result)], constants=constants, expected=[widened(result)])


@covers("pad dynamic_pad")
def _pad(op: str, x: Operands) -> Iterator[Case]:
    for shape, low, high, interior in (
        ((5, 11), (-1, 2), (3, -4), (1, 2)),
        ((0, 3), (1, 0), (1, -3), (2, 1)),
    ):
        padded = [a + b + n + max(n - 1, 0) * i for n, a, b, i in zip(shape, low, high, interior)]
        operands, results = [x.mixed(*shape), x.mixed()], [Type(x.element, padded)]
        if op == "pad":
            yield apply(
                op, operands, results, edge_padding_low=low, edge_padding_high=high, interior_padding=interior
            )
        else:
            yield apply(op, operands, results, constants=[I64.array(v) for v in (low, high, interior)])


@covers("concatenate")
def _concatenate(op: str, x: Operands) -> Iterator[Case]:
    yield apply(op, [x.mixed(3, n) for n in (11, 0, 1, 17)], [Type(x.element, (3, 29))], dimension=1)
    operand = x.mixed(*awkward_shape(x, 1))
    yield apply(op, [operand, operand], [type_of(np.concatenate([operand] * 2))], dimension=0)


@covers("get_dimension_size")
def _dimension_size(op: str, x: Operands) -> Iterator[Case]:
    yield apply(op, [x.mixed(*awkward_shape(x, 1))], [Type(I32)], dimension=0)


@covers("dynamic_slice dynamic_update_slice")
def _dynamic_slice(op: str, x: Operands) -> Iterator[Case]:
    """Starts are clamped. An integer type also serves as the type of the starts."""
    index = x.element if x.element.kind in "iu" else I32
    low, high = index.limits
    for operand in _operands(x):
        sizes = [(n + 1) // 2 for n in operand.shape]
        starts = [index.array((high, low, 1)[d % 3]) for d in range(operand.ndim)]
        expected = widened(operand)
        # The interpreter reads the greatest 64-bit unsigned start as negative.
        clamped = [min(max(int(s), 0), n - size) for s, n, size in zip(starts, operand.shape, sizes)]
        part = (*(slice(s, s + size) for s, size in zip(clamped, sizes)), ...)
        if op == "dynamic_slice":
            yield apply(
                op, [operand, *starts], [Type(x.element, sizes)], expected=[expected[part]], slice_sizes=sizes
            )
        else:
            update = x.mixed(*sizes)
            expected[part] = widened(update)
            yield apply(op, [operand, update, *starts], [type_of(operand)], expected=[expected])


def _numbers(kind: str, **fields: object) -> str:
    return f"#stablehlo.{kind}<{listed(f'{name} = {value}' for name, value in fields.items())}>"


def _indices(x: Operands, shape: Shape, low: int, high: int) -> Array:
    """The interpreter reads an unsigned index as signed, so the top bit of one stays clear."""
    index = x.element if x.element.kind in "iu" else I32
    return index.array(
        np.clip(x.integers(shape, low, high), max(index.limits[0], low), min((1 << index.bits - 1) - 1, high))
    )


@covers("gather dynamic_gather")
def _gather(op: str, x: Operands) -> Iterator[Case]:
    rows = _numbers(
        "gather", offset_dims=[1], collapsed_slice_dims=[0], start_index_map=[0], index_vector_dim=1
    )
    count = int(x.random.choice([0, 1, 13]))
    forms: list[tuple[Shape, Shape, str, Shape, Shape]] = [((7, 11), (count,), rows, (1, 11), (count, 11))]
    windows = {"offset_dims": [0, 2], "start_index_map": [2, 1], "index_vector_dim": 0}
    if op == "gather":
        batched = _numbers("gather", operand_batching_dims=[0], start_indices_batching_dims=[2], **windows)
        forms.append(((3, 5, 7), (2, 5, 3), batched, (1, 2, 3), (2, 5, 3, 3)))
    for shape, index_shape, numbers, sizes, result in forms:
        operands, results = [x.mixed(*shape), _indices(x, index_shape, -2, 9)], [Type(x.element, result)]
        if op == "gather":
            yield apply(op, operands, results, dimension_numbers=numbers, slice_sizes=sizes)
        else:
            yield apply(op, operands, results, constants=[I64.array(sizes)], dimension_numbers=numbers)
    if op == "gather" and x.element.kind in "iu":
        operand, indices = x.mixed(7, 11), edges(x.element)
        picked = operand[[min(max(int(i), 0), 6) for i in indices]]
        yield apply(
            op,
            [operand, indices],
            [type_of(picked)],
            expected=[widened(picked)],
            dimension_numbers=rows,
            slice_sizes=[1, 11],
        )


@covers("torch_index_select")
def _index_select(op: str, x: Operands) -> Iterator[Case]:
    operand, indices = x.mixed(3, 7, 5), I32.array(x.integers((2, 3), 0, 6))
    result = np.take(operand, indices, 1)
    yield apply(op, [operand, indices], [type_of(result)], expected=[widened(result)], dim=1, batch_dims=0)


@covers("scatter")
def _scatter(op: str, x: Operands) -> Iterator[Case]:
    scalar = Type(x.element)
    fold = "maximum" if x.element.is_tiny_float else "add"
    rows = _numbers(
        op,
        update_window_dims=[1],
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=[0],
        index_vector_dim=1,
    )
    count = int(x.random.choice([0, 13, 13]))
    operands = [x.whole(5, 11), _indices(x, (count,), -1, 6), x.whole(count, 11)]
    yield apply(
        op,
        operands,
        [type_of(operands[0])],
        regions=[combiner(fold, x.element)],
        scatter_dimension_numbers=rows,
    )

    # The spec, and so its interpreter, writes the part of a window that is in bounds. JAX drops it whole.
    operand, starts, updates = x.mixed(5, 7), [2, -1, 4, 5, 0], x.mixed(3, 5)
    expected = widened(operand)
    for row, start in enumerate(starts):
        if 0 <= start <= operand.shape[1] - len(updates):
            expected[row, start : start + len(updates)] = widened(updates)[:, row]
    batched = _numbers(
        op,
        update_window_dims=[0],
        input_batching_dims=[0],
        scatter_indices_batching_dims=[0],
        scatter_dims_to_operand_dims=[1],
        index_vector_dim=1,
    )
    yield apply(
        op,
        [operand, I32.array(starts), updates],
        [type_of(operand)],
        regions=[region([scalar] * 2, returned={"%p1": scalar})],
        expected=[expected],
        scatter_dimension_numbers=batched,
    )


@covers("all_gather all_reduce all_to_all collective_broadcast collective_permute reduce_scatter")
def _collective(op: str, x: Operands) -> Iterator[Case]:
    """Within a group of one device, each gives back its operand."""
    operand = x.ordinary(3, math.prod(awkward_shape(x)))
    group: dict[str, Any] = {"replica_groups": "dense<0> : tensor<1x1xi64>"}
    special: dict[str, dict[str, Any]] = {
        "all_gather": {**group, "all_gather_dim": 0},
        "all_to_all": {**group, "split_dimension": 0, "concat_dimension": 0, "split_count": 1},
        "collective_permute": {"source_target_pairs": "dense<0> : tensor<1x2xi64>"},
        "reduce_scatter": {**group, "scatter_dimension": 0},
    }
    attributes = special.get(op, group)
    regions = [combiner("add", x.element)] if "reduce" in op else []
    if operand.size:
        yield apply(
            op, [operand], [type_of(operand)], regions=regions, expected=[widened(operand)], **attributes
        )


@covers("partition_id replica_id", "u")
def _device_number(op: str, x: Operands) -> Iterator[Case]:
    if x.element.bits == 32:
        yield apply(op, [], [Type(x.element)], expected=[widened(x.scalar(0))])
