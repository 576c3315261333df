"""Calls the driver's matmul from a tile of a generated kernel."""

from __future__ import annotations

from jax_tenon.compiler.graph.types import I64, U8
from jax_tenon.compiler.llvm import memory
from jax_tenon.compiler.llvm.function import Function, Variable
from jax_tenon.compiler.llvm.values import POINTER, Value
from jax_tenon.compiler.loops.expr import Array
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.cpu.context import Context
from jax_tenon.compiler.targets.cpu.matmul.routine import RoutinePlan
from jax_tenon.compiler.targets.cpu.matmul.schedule import MatmulSchedule


def emit_routine_call(context: Context, stage: Stage, how: MatmulSchedule, overlaps: bool) -> None:
    """Fills in the driver's `Call`. `overlaps` says that another thread may write the same results."""
    f, evaluator, dims = context.function, context.evaluator, how.dims
    plan = RoutinePlan(stage, how, context.target, overlaps or stage.writes[0] in evaluator.accumulating)
    words = plan.words({x for x in (*stage.reads, *stage.writes) if context.is_local(x)})
    zero = f.constant(0, I64)
    with context.frame():
        panels, has_panels = Array(U8, (plan.panel_bytes,)), zero
        if plan.keeps_rhs and plan.panel_bytes:
            is_kept = Variable(zero.like(1))
            for _ in context.filling(panels, dims.rhs, dims.rhs.axes - stage.loop_axes):
                is_kept.set(0)
            has_panels = is_kept.get()
        else:
            context.local(panels)
        fields = [memory.table(f, words), *map_pointers(f, plan.maps(context.library))]
        fields += context.take(plan.scratch_bytes), evaluator.pointers[panels], has_panels
        fields += _kept_panels(context, stage, how, plan)
        for start, array, lookups in plan.terms():
            evaluator.values(lookups)
            fields.append(evaluator.address(array, start) if array else evaluator.index(start))
        f.call(f"{context.target.runtime}_matmul", memory.record(f, fields))


def _kept_panels(context: Context, stage: Stage, how: MatmulSchedule, plan: RoutinePlan) -> list[Value]:
    if context.pack_cache and (region := context.pack_cache[0].reserve(stage, how, plan.all_panel_bytes)):
        return [context.pack_cache[1], *map(context.evaluator.index, region)]
    return [context.function.constant(0, I64)] * 3


def map_pointers(f: Function, maps: list[str | None]) -> list[Value]:
    for symbol in filter(None, maps):
        f.module.declarations[symbol] = f"declare void @{symbol}(ptr, ptr, i64, i64)"
    return [Value(f, POINTER, 1, f"@{symbol}" if symbol else "null", 0) for symbol in maps]
