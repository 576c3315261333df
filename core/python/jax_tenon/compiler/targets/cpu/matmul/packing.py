"""Finds a block of a product's factor in memory, or packs it there.

A factor may be any expression, so packing also converts, pads and gathers the windows of a convolution.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_tenon.choices.options import part
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.expr import Access, Array, Expr, Form
from jax_tenon.compiler.loops.index import ZERO, Axis, Index, row_major
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.substitution import Substitution
from jax_tenon.compiler.targets.cpu.blocking import Span, volume
from jax_tenon.compiler.targets.cpu.context import Context
from jax_tenon.compiler.targets.cpu.matmul.contraction import (
    ContractionDims,
    MatmulSchedule,
    unit_stride_axis,
)


class Matrix(NamedTuple):
    """A block in memory. For a factor, `inner` is the stride of the depth, and `outer` of the other side."""

    array: Array
    offset: Index
    outer: int
    inner: int
    panel_width: int = 0  # if the other side is cut into panels
    panel_size: int = 0

    def line(self, position: Index) -> Index:
        """The offset of a row or column, which is the first of its panel if there are panels."""
        return position // self.panel_width * self.panel_size if self.panel_width else position * self.outer

    def deeper(self, steps: Index) -> Matrix:
        return self._replace(offset=self.offset + steps * self.inner)


def starts(spans: Sequence[Span], offsets: Sequence[Axis] | None = None) -> dict[Axis, Index]:
    steps = [ZERO] * len(spans) if offsets is None else [axis.index for axis in offsets]
    return {span.axis: span.start + step for span, step in zip(spans, steps, strict=True)}


def counters(spans: Sequence[Span]) -> tuple[list[Axis], Index]:
    """Axes that walk a block, and the number of the point that they are at."""
    axes = [Axis(span.size) for span in spans]
    return axes, row_major([axis.index for axis in axes], [span.size for span in spans])


def nest_of(axes: Sequence[Axis], stores: Sequence[Expr], keep: Expr | None = None) -> Stage:
    return Stage(tuple(axis for axis in axes if axis.extent > 1), tuple(stores), keep)


def flat(array: Array, offset: Index) -> Access:
    return Access(array, (offset,), ())


def stride_over(x: Expr, spans: Sequence[Span]) -> int | None:
    """The stride, if an access walks the block's points evenly in row-major order."""
    offset, moving = x.access.offset, [span for span in spans if span.size > 1]
    step: int | None = offset.stride(moving[-1].axis) if moving else 0
    if step is None:
        return None
    even = all(offset.stride(span.axis) == step * volume(moving[i + 1 :]) for i, span in enumerate(moving))
    return step if even else None


@dataclass
class Factors:
    context: Context
    roles: ContractionDims
    schedule: MatmulSchedule
    panel_width: int  # of the right factor
    batch: dict[Axis, Index]

    def left(self, rows: list[Span], depth: list[Span]) -> Matrix:
        x = self.roles.left
        if not self.schedule.packs_left and (found := self._in_place(x, rows, depth)):
            return found
        if self.schedule.left_panel and volume(rows) == rows[-1].size:
            return self._in_panels(x, rows, depth, self.schedule.left_panel)
        array = self.context.local(Array(x.dtype, (volume(rows) * volume(depth),)))
        (row_axes, row), (depth_axes, k) = counters(rows), counters(depth)
        by_columns = unit_stride_axis(x, self.roles.rows) is not None
        outer, inner = (1, volume(rows)) if by_columns else (volume(depth), 1)
        axes = depth_axes + row_axes if by_columns else row_axes + depth_axes
        self._pack(x, flat(array, row * outer + k * inner), axes, starts(rows + depth, row_axes + depth_axes))
        return Matrix(array, ZERO, outer, inner)

    def right(self, depth: list[Span], columns: Span) -> Matrix:
        x = self.roles.right
        if (
            not self.schedule.packs_right
            and (found := self._in_place(x, [columns], depth))
            and found.outer == 1
        ):
            return found
        return self._in_panels(x, [columns], depth, self.panel_width)

    def _in_place(self, x: Expr, side: list[Span], depth: list[Span]) -> Matrix | None:
        if x.op is not Form.LOAD or x.access.checks or any(pick.reduces for pick in x.inputs):
            return None
        outer, inner = stride_over(x, side), stride_over(x, depth)
        (first,) = Substitution(self.batch | starts(side + depth))([x])
        if outer is None or inner is None or first.op is not Form.LOAD:
            return None
        self.context.evaluator.values(first.inputs)
        return Matrix(x.access.array, first.access.offset, outer, inner)

    def _in_panels(self, x: Expr, side: list[Span], depth: list[Span], width: int) -> Matrix:
        *fixed, span = side
        (panels, rest), panel_size = divmod(span.size, width), volume(depth) * width
        array = Array(x.dtype, ((panels + bool(rest)) * panel_size,))
        corner = self.batch | starts(side + depth)
        varying = frozenset().union(*(corner[axis].axes if axis in corner else {axis} for axis in x.axes))
        for _ in self.context.filling(array, x, varying):
            for first, count, size in ((0, panels, width), (panels, 1, rest)):
                if count and size:
                    panel, within, (depth_axes, k) = Axis(count), Axis(size), counters(depth)
                    at = starts(fixed) | starts(depth, depth_axes)
                    at[span.axis] = span.start + (panel.index + first) * width + within.index
                    place = flat(array, (panel.index + first) * panel_size + k * width + within.index)
                    self._pack(x, place, [panel, *depth_axes, within], at)
        return Matrix(array, ZERO, 1, width, width, panel_size)

    def _pack(self, x: Expr, place: Access, axes: Sequence[Axis], at: dict[Axis, Index]) -> None:
        with part("packing left" if x is self.roles.left else "packing right"):
            self.context.nest(nest_of(axes, [e.store(place, *Substitution(self.batch | at)([x]))]), True)
