"""Finishes a block of a product's totals with whatever else its stage computes."""

from __future__ import annotations

from jax_tenon.choices.options import part
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.expr import Expr, Form
from jax_tenon.compiler.loops.index import Axis, Index
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.substitution import Substitution
from jax_tenon.compiler.targets.cpu.blocking import Span
from jax_tenon.compiler.targets.cpu.context import Context
from jax_tenon.compiler.targets.cpu.matmul.packing import Matrix, counters, flat, nest_of, starts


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
    assert stage.matmul is not None
    (row_axes, row), column = counters(block[:-1]), Axis(block[-1].size)
    total = e.load(flat(totals.array, row * totals.outer + column.index))
    if not is_from_zero(stage.matmul):
        total = e.apply(Op.ADD, total.dtype, stage.matmul.operands[0], total)
    stores = Substitution(replace={stage.matmul: total})(stage.stores)
    place = Substitution(batch | starts(block, [*row_axes, column]))
    keep = stage.predicate and place([stage.predicate])[0]
    with part("epilogue"):
        context.nest(nest_of([*row_axes, column], place(stores), keep), may_repeat)
