"""Splits a stage's reductions into partial totals, one row for each task, and a stage that adds them up."""

from __future__ import annotations

from collections.abc import Collection

from jax_tenon.compiler.graph.ops import identity
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.expr import Access, Array, Expr, Form, Reduction, post_order
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.cpu.cost import is_monoid


def outer_reductions(stage: Stage) -> list[Expr]:
    return [x for x in post_order(stage.roots, enter_reductions=False) if x.op is Form.REDUCE]


def splittable_axes(stage: Stage) -> tuple[Axis, ...]:
    """The axes of the stage's outermost reductions, if all are over the same ones and may be reordered."""
    outer = outer_reductions(stage)
    if not outer or stage.fixed_axes or stage.predicate is not None or stage.updates:
        return ()
    axes: tuple[Axis, ...] = outer[0].reduction.axes
    alike = all(is_monoid(x) and x.reduction.axes == axes and x.axes == frozenset(stage.axes) for x in outer)
    nested = [x for x in post_order(y for x in outer for y in x.operands) if x.op is Form.REDUCE]
    return axes if alike and not any(x.axes.isdisjoint(axes) for x in nested) else ()


def row_bytes(stages: Collection[Stage]) -> int:
    return sum(stage.points * x.dtype.size for stage in stages for x in outer_reductions(stage))


def split_totals(stage: Stage, task: Axis) -> tuple[Stage, dict[Array, Expr], Stage]:
    """The stage that adds to this task's totals, their arrays and starting values, and the final stage."""
    stores, starts, totals = [], {}, {}
    axes = sorted(stage.axes, key=lambda axis: -abs(stage.stores[0].access.offset.stride(axis) or 0))
    at, row = tuple(axis.index for axis in axes), Axis(task.extent, 1)
    for x in outer_reductions(stage):
        (initial, element), op = x.operands, x.reduction.combiner
        array = Array(x.dtype, (task.extent, *(axis.extent for axis in axes)))
        own = Access(array, (task.index, *at))
        stores.append(e.store(own, Expr(Form.REDUCE, x.dtype, (e.load(own), element), x.detail)))
        starts[array] = e.constant(identity(op, x.dtype), x.dtype)
        rows = (initial, e.load(Access(array, (row.index, *at))))
        totals[x] = Expr(Form.REDUCE, x.dtype, rows, Reduction((row,) * (row.extent > 1), op))
    return (
        Stage(stage.axes, tuple(stores), origin=stage.origin, fused=stage.fused, repeats=stage.repeats),
        starts,
        stage.substituted(replace=totals),
    )
