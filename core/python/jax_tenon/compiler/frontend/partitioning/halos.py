"""Halo exchange for a convolution whose input is sharded in space.

The shards become an axis of their own, each is extended by slabs of its neighbours, and that axis then joins
the batch. Only the slabs cross between devices.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax_tenon.compiler.frontend.attributes import optional
from jax_tenon.compiler.frontend.meshes import Sharding
from jax_tenon.compiler.frontend.partitioning.editing import create, replace_op, shape, table


def exchange_halos(op: Any, sharding: Sharding | None) -> None:
    """`sharding` is that of the input. An axis stays as it is unless its shards and their halos are even."""
    numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    if sharding is None or op.attributes["batch_group_count"].value > 1 or 0 in shape(op.result):
        return
    if any(np.ravel(optional(op, "window_reversal") or ())):
        return
    for spatial, axis in enumerate(numbers.input_spatial_dimensions):
        if sharding.parts[axis] > 1:
            with op.location:
                op = _along(op, numbers, spatial, sharding.parts[axis])


def _along(op: Any, numbers: Any, spatial: int, parts: int) -> Any:
    """The convolution that replaces `op`, or `op` itself."""
    (x, kernel), rank = op.operands, len(numbers.input_spatial_dimensions)
    axis, taps_axis, out_axis = (
        getattr(numbers, f"{name}_spatial_dimensions")[spatial] for name in ("input", "kernel", "output")
    )
    stride, spacing, dilation = (
        list(optional(op, name) or [1] * rank)[spatial]
        for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    given = optional(op, "padding")
    padding = np.zeros((rank, 2), np.int64) if given is None else np.array(given)
    length, taps, outputs = shape(x)[axis], shape(kernel)[taps_axis], shape(op.result)[out_axis]
    # In a kernel's gradient it is the window that is as long as the input, and so is cut with it.
    cuts_window = taps > outputs and op.attributes["feature_group_count"].value == 1
    count, step = (taps, dilation) if cuts_window else (outputs, stride)
    if length % parts or count % parts or count * step != length * spacing:
        return op
    taps, outputs = (taps // parts, outputs) if cuts_window else (taps, outputs // parts)
    own, low, span = (
        length // parts,
        int(padding[spatial, 0]),
        (outputs - 1) * stride + (taps - 1) * dilation + 1,
    )
    before, after = max(0, low // spacing), max(0, (span - 1 - low) // spacing - own + 1)
    if max(before, after) > own:
        return op
    low -= before * spacing
    padding[spatial] = low, span - low - ((before + own + after - 1) * spacing + 1)

    build = _Builder(op)
    extended = build.with_halos(build.split(x, axis, parts), axis, before, after)
    sizes = list(shape(op.result))
    if cuts_window:
        x = build.folded(extended, axis, numbers.input_feature_dimension)
        kernel = build.folded(
            build.split(kernel, taps_axis, parts), taps_axis, numbers.kernel_input_feature_dimension
        )
    else:
        x, batch = build.folded(extended, axis, numbers.input_batch_dimension), numbers.output_batch_dimension
        sizes[batch], sizes[out_axis] = sizes[batch] * parts, outputs
    attributes = {a.name: a.attr for a in map(op.attributes.__getitem__, range(len(op.attributes)))}
    attributes.pop("sdy.sharding", None)
    type = ir.RankedTensorType.get(sizes, op.result.type.element_type)
    local = create(op, "convolution", [x, kernel], [type], attributes | {"padding": table(padding)})
    result = (
        local.result
        if cuts_window
        else build.folded(build.split(local.result, batch, parts), batch, out_axis)
    )
    if (wanted := optional(op, "sdy.sharding")) is not None:
        result.owner.attributes["sdy.sharding"] = wanted
    replace_op(op, [result])
    return local


class _Builder:
    def __init__(self, before: Any) -> None:
        self._before = before

    def _make(self, name: str, operands: Sequence[Any], sizes: Sequence[int], **lists: Sequence[int]) -> Any:
        type = ir.RankedTensorType.get(list(sizes), operands[0].type.element_type)
        attributes = {key: ir.DenseI64ArrayAttr.get(list(values)) for key, values in lists.items()}
        return create(self._before, name, operands, [type], attributes).result

    def split(self, x: Any, axis: int, parts: int) -> Any:
        """The parts of an axis become a new one, just before it."""
        sizes = shape(x)
        return self._make("reshape", [x], (*sizes[:axis], parts, sizes[axis] // parts, *sizes[axis + 1 :]))

    def folded(self, x: Any, axis: int, into: int) -> Any:
        """Makes an axis the major part of another, which is numbered as if the first were gone."""
        order = [d for d in range(len(shape(x))) if d != axis]
        order.insert(into, axis)
        sizes = [shape(x)[d] for d in order]
        moved = self._make("transpose", [x], sizes, permutation=order)
        return self._make(
            "reshape", [moved], (*sizes[:into], sizes[into] * sizes[into + 1], *sizes[into + 2 :])
        )

    def with_halos(self, x: Any, axis: int, before: int, after: int) -> Any:
        """`axis` counts the shards, and the next runs along each."""
        sizes = list(shape(x))
        own = sizes[axis + 1]
        pieces = [self._slab(x, axis, own - before, own, 1)] if before else []
        pieces += [x, self._slab(x, axis, 0, after, -1)] if after else [x]
        sizes[axis + 1] = before + own + after
        type = ir.RankedTensorType.get(sizes, x.type.element_type)
        return create(self._before, "concatenate", pieces, [type], {"dimension": str(axis + 1)}).result

    def _slab(self, x: Any, axis: int, start: int, stop: int, shift: int) -> Any:
        """Each shard gets this part of the one `shift` before it, or zeros."""
        unit = np.eye(len(shape(x)), dtype=int)
        sizes = [stop - start if d == axis + 1 else n for d, n in enumerate(shape(x))]
        starts = start * unit[axis + 1]
        slab = self._make(
            "slice", [x], sizes, start_indices=starts, limit_indices=starts + sizes, strides=[1] * len(sizes)
        )
        scalar, element = ir.RankedTensorType.get([], x.type.element_type), str(x.type.element_type)
        text = "(0.0, 0.0)" if element.startswith("complex") else "0.0" if "f" in element else "0"
        zero = create(self._before, "constant", [], [scalar], {"value": f"dense<{text}> : {scalar}"}).result
        edge = shift * unit[axis]
        return self._make(
            "pad",
            [slab, zero],
            sizes,
            edge_padding_low=edge,
            edge_padding_high=-edge,
            interior_padding=0 * edge,
        )
