"""Launches a kernel that is one matmul on the driver's routine, so that it needs little code or none."""

from __future__ import annotations

import itertools
from dataclasses import replace

from jax_tenon.choices.options import choosing
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import F32, F64, I64
from jax_tenon.compiler.llvm.library import Library
from jax_tenon.compiler.llvm.values import POINTER
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.block import Hotness
from jax_tenon.compiler.loops.contraction import contraction_dims, points
from jax_tenon.compiler.loops.expr import Form
from jax_tenon.compiler.loops.index import ZERO, Axis
from jax_tenon.compiler.loops.substitution import Substitution
from jax_tenon.compiler.loops.values import CACHE_LINE
from jax_tenon.compiler.targets.cpu.kernel import Kernel
from jax_tenon.compiler.targets.cpu.matmul.pack_cache import PackLayout
from jax_tenon.compiler.targets.cpu.matmul.planning import schedule_blocked
from jax_tenon.compiler.targets.cpu.matmul.routine import RoutinePlan, routine_sides
from jax_tenon.compiler.targets.cpu.matmul.routine_calls import map_pointers
from jax_tenon.compiler.targets.cpu.matmul.schedule import MatmulSchedule, stride
from jax_tenon.compiler.targets.cpu.matmul.sides import is_from_zero
from jax_tenon.compiler.targets.cpu.planning import KernelSchedule, TileSchedule
from jax_tenon.compiler.targets.cpu.prebuilt import Prebuilt
from jax_tenon.compiler.targets.cpu.target import CpuTarget

_MAX_LISTED_TILES = 1024
_MAX_CYCLES = 3000  # a tenth of what JAX spends to dispatch a program
_CYCLES_PER_MATMUL = 150
_CYCLES_PER_STEP = 6  # a row of the rhs is packed, and then few accumulators wait for each other


def plan_small_dot(kernel: Kernel, target: CpuTarget) -> KernelSchedule | None:
    """None unless the kernel only stores a sum of products of two arrays, whose speed does not matter."""
    stage = kernel.stages[0]
    dot = stage.stores[0].operands[0]
    if dot.op is not Form.REDUCE or dot.reduction.combiner is not Op.ADD or dot.dtype not in (F32, F64):
        return None
    product, is_alone = dot.operands[1], len(stage.stores) == 1 and not kernel.grid.tilings
    if product.op is not Op.MUL or any(x.op is not Form.LOAD for x in product.operands):
        return None
    if stage.hotness is Hotness.HOT or stage.repeats > 1 or not is_alone or not is_from_zero(dot):
        return None
    dense = e.reduce(dot.dtype, dot.operands, dot.reduction._replace(dense=True))
    stage = replace(stage, stores=(e.store(stage.stores[0].access, dense),))
    if (dims := contraction_dims(stage)) is None or not dims.k or stage.ragged:
        return None
    n = min(dims.n, key=lambda axis: stride(stage.stores[0], axis), default=Axis(1))
    batch = (*dims.batch, *(x for x in dims.n if x is not n))
    dims = dims._replace(batch=batch, m=dims.m or (Axis(1),), n=(n,))
    (m, _, k), vectors = dims.sizes, -(-n.extent // target.lanes(dot.dtype))
    cycles = points(batch) * (_CYCLES_PER_MATMUL + k * vectors * (_CYCLES_PER_STEP + m / 2) + m * n.extent)
    if cycles > _MAX_CYCLES:
        return None
    with choosing(None):
        how = schedule_blocked(stage, dims, target)
    how = replace(how, sides=routine_sides(stage, how, target))
    return KernelSchedule(kernel.grid, (), False, (TileSchedule((), {}, ((stage, how),)),), cycles)


def matmul_launch(
    kernel: Kernel, schedule: KernelSchedule, target: CpuTarget, library: Library
) -> Prebuilt | None:
    """The launch of a kernel that is one matmul, or None if it needs code that knows its sizes."""
    grid, ((stage, how),) = kernel.grid, schedule.tiles[0].stages
    if len(schedule.tiles) > 1 or grid.tiles > _MAX_LISTED_TILES:
        return None
    if not isinstance(how, MatmulSchedule) or how.sides is None:
        return None
    plan = RoutinePlan(stage, how, target, schedule.overlaps)
    terms, arrays = plan.terms(), kernel.arrays
    if any(term.lookups for term in terms):
        return None
    panels_at = _in_lines(plan.scratch_bytes)
    scratch_bytes = panels_at + _in_lines(plan.panel_bytes)
    layout = PackLayout(kernel)
    region, after = layout.reserve(stage, how, plan.all_panel_bytes), len(arrays) + 1
    words = [grid.task.extent, grid.tiles, len(terms), after + bool(region), scratch_bytes, panels_at]
    words.append(after if region else 0)
    words += [arrays.index(x.array) + 1 if x.array else 0 for x in terms]
    for numbers in itertools.product(*(range(x.extent) for x in schedule.counters)):
        at = Substitution({x: ZERO + n for x, n in zip(schedule.counters, numbers, strict=True)})
        starts = [at.index(x.start) for x in terms]
        if any(start.terms for start in starts):
            return None
        words += [
            y.offset * (x.array.dtype.size if x.array else 1) for x, y in zip(terms, starts, strict=True)
        ]
        words += [at.index(x).offset for x in region or (ZERO, ZERO)]
    packs = (layout.bytes, layout.sources) if region else None
    launch = Prebuilt(
        "matmul", words + plan.words(), arrays, grid.task.extent, schedule.cycles, scratch_bytes, packs=packs
    )
    if not any(maps := plan.maps(library)):
        return launch
    f = library.function([POINTER, I64, I64, POINTER])
    f.call(f"{target.runtime}_matmul_task", *f.parameters[:3], *map_pointers(f, maps))
    return launch._replace(entry=library.add(f, optimise=False))


def _in_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE
