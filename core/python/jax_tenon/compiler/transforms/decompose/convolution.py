"""Convolutions as implicit GEMMs: the im2col patches are an overlapping view of the padded input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import emit
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import DotAxes, Op, Window
from jax_tenon.compiler.graph.rewrite import RuleTable
from jax_tenon.compiler.graph.types import I32
from jax_tenon.compiler.transforms.decompose.polyphase import Phases, Polyphase, polyphase
from jax_tenon.compiler.transforms.operand_layout import innermost_axis, laid_out
from jax_tenon.support.structs import NamedTuple

RULES = RuleTable()

_MANY_CELLS = 6  # for a narrow matmul, which gains most from having all its phases side by side
_VECTOR = 16  # output features that fill one
_WIDE = 128  # output features that keep a microkernel busy

# The names of the axes of a convolution's matmul. Cells, taps and phases are paired with a spatial axis.
_Name = str | tuple[str, int]


class _Index(NamedTuple):
    """An index into an operand: the start for this point of `table_axis`, plus each term's axis * step."""

    terms: Sequence[tuple[_Name, int]]
    starts: Sequence[int] = (0,)
    table_axis: _Name = ""


@RULES.on(Op.CONVOLUTION)
def convolution_as_matmul(value: Value) -> Value:
    """conv(x, kernel)  ->  depth_to_space(dot(patches(pad(x)), kernel))

    A transposed convolution skips the zeros that its dilation inserts: each phase of the output takes only
    its own taps. Phases with fewer taps get another matmul, since a zero tap would turn an infinity to NaN.
    """
    x, kernel = value.operands
    window, feature_groups, batch_groups = value.convolution
    many_cells = _MANY_CELLS * (4 if value.shape[-1] >= _WIDE * feature_groups * batch_groups else 1)
    axes = [polyphase(window, d, n, many_cells) for d, n in enumerate(value.shape[1:-1])]
    if 0 in (x.size, kernel.size) or not all(axis.classes for axis in axes):
        return a.full(value.shape, 0, value.dtype)
    reaches = zip((axis.padding_reach for axis in axes), x.shape[1:-1], strict=True)
    padding = [(max(-start, 0), max(stop - n, 0), 0) for (start, stop), n in reaches]
    padded = a.pad(x, 0, [(0, 0, 0), *padding, (0, 0, 0)])
    if _has_taps_innermost(value):
        kernel = _with_features_innermost(kernel)

    def joined(chosen: tuple[Phases, ...]) -> Value:
        if len(chosen) == len(axes):
            return _multiply(value, padded, kernel, [low for low, _, _ in padding], axes, chosen)
        axis = axes[len(chosen)]
        return _in_order([joined((*chosen, phases)) for phases in axis.classes], axis, 2 * len(chosen) + 1)

    cells = joined(())
    lengths = (math.prod(cells.shape[d : d + 2]) for d in range(1, cells.rank - 2, 2))
    whole = a.reshape(cells, (value.shape[0], *lengths, value.shape[-1]))
    crops = (slice(axis.skipped, axis.skipped + n) for axis, n in zip(axes, value.shape[1:-1], strict=True))
    return a.at(whole, *crops, slice(None))


def _has_taps_innermost(conv: Value) -> bool:
    """Such is an OIHW kernel beside an input with its channels last. No vector would load its panels."""
    (x, kernel), (_, feature_groups, batch_groups) = conv.operands, conv.convolution
    is_wide = min(kernel.shape[-2:]) >= _VECTOR and feature_groups == batch_groups == 1
    return is_wide and 0 <= innermost_axis(kernel) < kernel.rank - 2 and innermost_axis(x) == x.rank - 1


def _with_features_innermost(kernel: Value) -> Value:
    """A copy as [in, taps, out], which for an OIHW kernel is a plain transpose of a matrix."""
    taps = range(kernel.rank - 2)
    moved = a.transpose(kernel, [kernel.rank - 1, kernel.rank - 2, *taps])
    matrix = laid_out(a.transpose(a.reshape(moved, (moved.shape[0], moved.size // moved.shape[0])), [1, 0]))
    copy = a.reshape(matrix, (*moved.shape[1:], moved.shape[0]))
    return a.transpose(copy, [*(d + 1 for d in taps), 0, kernel.rank - 1])


def _multiply(
    conv: Value,
    x: Value,
    kernel: Value,
    lows: Sequence[int],
    axes: Sequence[Polyphase],
    chosen: Sequence[Phases],
) -> Value:
    """One class of phases along each axis. The result is [batch, cell 0, phase 0, ..., group, feature]."""
    _, feature_groups, batch_groups = conv.convolution
    groups, spatial = feature_groups * batch_groups, range(len(axes))
    cells, taps, phases = ([(kind, d) for d in spatial] for kind in ("cell", "tap", "phase"))
    sizes: dict[_Name, int] = {"group": groups, "batch": conv.shape[0]}
    sizes |= {"in": kernel.shape[-2], "out": kernel.shape[-1] // groups}
    for d, p in enumerate(chosen):
        sizes |= {cells[d]: p.cells, taps[d]: p.taps, phases[d]: len(p.positions)}
    order: list[_Name] = ["batch", *itertools.chain(*zip(cells, phases, strict=True)), "group", "out"]
    shape = [sizes[name] for name in order]

    x_at, kernel_at = [_Index([("batch", 1), ("group", sizes["batch"] * (batch_groups > 1))])], []
    for d, (axis, p) in enumerate(zip(axes, chosen, strict=True)):
        steps = [(cells[d], axis.input_per_cell), (taps[d], axis.input_per_tap)]
        x_at.append(_Index(steps, [lows[d] + first for first in p.first_inputs], phases[d]))
        kernel_at.append(_Index([(taps[d], axis.tap_step)], p.first_taps, phases[d]))
    x_at.append(_Index([("in", 1), ("group", sizes["in"] * (feature_groups > 1))]))
    kernel_at += [_Index([("in", 1)]), _Index([("group", sizes["out"]), ("out", 1)])]

    # Phases are more output features if they read the same patches, and otherwise more groups.
    several = [name for name in phases if sizes[name] > 1]
    batch: list[_Name] = ["group", *(name for name in several if not chosen[name[1]].share_inputs)]
    contracted: list[_Name] = [*taps, "in"]
    lhs: list[_Name] = [*batch, "batch", *cells, *contracted]
    rhs: list[_Name] = [*contracted, *several, "group", "out"]
    if several and sizes["out"] >= _VECTOR and 0 <= innermost_axis(kernel) < len(axes):
        kernel = laid_out(kernel)  # a plain transpose has vectors, unlike one that also parts the phases
    patches, weights = _indexed(x, x_at, lhs, sizes), _indexed(kernel, kernel_at, rhs, sizes)
    if several and sizes["out"] >= _WIDE and patches.size < weights.size:
        patches = laid_out(patches)  # each phase is a matmul of its own, and would repeat the im2col
    elif several and weights.splat is None:  # the phases and the output features become one axis
        weights = a.reshape(laid_out(a.flatten(weights, len(taps) + 1, len(rhs))), weights.shape)
    pairs = (tuple((lhs.index(name), rhs.index(name)) for name in names) for names in (batch, contracted))
    product = a.dot(patches, weights, DotAxes(*pairs), conv.dtype)
    names = dict.fromkeys(name for name in (*lhs, *rhs) if name not in contracted)
    result = a.broadcast_in(product, shape, map(order.index, names))
    # The depth-to-space would otherwise find the product stored with its groups outermost.
    is_scattered = groups > 1 and sizes["out"] < _VECTOR and any(axis.phases > 1 for axis in axes)
    return laid_out(result) if is_scattered else result


def _indexed(x: Value, at: Sequence[_Index], names: Sequence[_Name], sizes: dict[_Name, int]) -> Value:
    """A view with these axes, or a gather if some starts are not evenly spaced."""
    shape = [sizes[name] for name in names]
    offsets, terms, dynamic, tables = [], [], [], []
    for d, (steps, starts, table_axis) in enumerate(at):
        gap = _common_difference(starts)
        if gap is not None:
            steps = [*steps, (table_axis, gap * (len(starts) > 1))]
        else:
            dynamic.append((d, max(starts)))
            tables.append(a.broadcast_in(a.constant(np.array(starts), I32), shape, [names.index(table_axis)]))
        offsets.append(0 if gap is None else starts[0])
        terms.append(tuple((names.index(name), step) for name, step in steps if step))
    window = Window(tuple(offsets), tuple(terms), tuple(dynamic))
    return emit(Op.GATHER, (x, *tables), x.dtype, shape, window) if tables else a.view(x, shape, window)


def _in_order(parts: list[Value], axis: Polyphase, cell_axis: int) -> Value:
    """Joins each class's result along the phase axis, after that of the cells. Other phases are zero."""
    phase_axis, positions = cell_axis + 1, [position for p in axis.classes for position in p.positions]
    parts = [a.pad_along(x, 0, cell_axis, 0, axis.cells - x.shape[cell_axis]) for x in parts]
    whole = a.concatenate(parts, phase_axis) if len(parts) > 1 else parts[0]
    gap = _common_difference(positions)
    if gap is not None and gap > 0:
        spacing = positions[0], axis.phases - 1 - positions[-1], gap - 1
        return a.pad(whole, 0, [spacing if d == phase_axis else (0, 0, 0) for d in range(whole.rank)])
    whole = a.pad_along(whole, 0, phase_axis, 0, int(len(positions) < axis.phases))
    places = {position: i for i, position in enumerate(positions)}
    sizes: dict[_Name, int] = {("axis", d): n for d, n in enumerate(whole.shape)}
    sizes["axis", phase_axis] = axis.phases
    at = [_Index([(name, 1)]) for name in sizes]
    at[phase_axis] = _Index(
        [], [places.get(i, len(places)) for i in range(axis.phases)], ("axis", phase_axis)
    )
    return _indexed(whole, at, list(sizes), sizes)


def _common_difference(numbers: Sequence[int]) -> int | None:
    gaps = {second - first for first, second in itertools.pairwise(numbers)} or {1}
    return gaps.pop() if len(gaps) == 1 else None
