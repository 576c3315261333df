"""Finishes a block of a product's totals with whatever else its stage computes."""

from __future__ import annotations

from jax_tenon.choices import part
from jax_tenon.graph.ops import Op
from jax_tenon.loops import expr as e
from jax_tenon.loops.cpu.blocking import Span
from jax_tenon.loops.cpu.context import Context
from jax_tenon.loops.cpu.factors import Matrix, counters, flat, nest_of, starts
from jax_tenon.loops.expr import Expr, Form
from jax_tenon.loops.index import Axis, Index
from jax_tenon.loops.stage import Stage
from jax_tenon.loops.substitution import Substitution


def is_from_zero(product: Expr) -> bool:
    initial = product.operands[0]
    return bool(initial.op is Form.CONSTANT and initial.detail == 0)


def emit_epilogue(
    context: Context,
    stage: Stage,
    totals: Matrix,
    batch: dict[Axis, Index],
    block: list[Span],
    may_repeat: bool,
) -> None:
    """`block` is the spans of the rows, and last that of the columns."""
    assert stage.product is not None
    (row_axes, row), column = counters(block[:-1]), Axis(block[-1].size)
    total = e.load(flat(totals.array, row * totals.outer + column.index))
    if not is_from_zero(stage.product):
        total = e.apply(Op.ADD, total.dtype, stage.product.operands[0], total)
    stores = Substitution(replace={stage.product: total})(stage.stores)
    place = Substitution(batch | starts(block, [*row_axes, column]))
    keep = stage.keep and place([stage.keep])[0]
    with part("epilogue"):
        context.nest(nest_of([*row_axes, column], place(stores), keep), may_repeat)
