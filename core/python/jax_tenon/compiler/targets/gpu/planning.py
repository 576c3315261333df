"""Chooses the kernels for each stage, and their schedules. Every tunable choice is made under here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from jax_tenon.choices.options import choose, part
from jax_tenon.compiler.loops.block import Block, Item
from jax_tenon.compiler.loops.contraction import points
from jax_tenon.compiler.loops.expr import Expr
from jax_tenon.compiler.loops.normalise import normalise
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.tunable import planned
from jax_tenon.compiler.targets.gpu import scatter, splitting
from jax_tenon.compiler.targets.gpu.axes import (
    VECTOR_WIDTHS,
    coalesced_order,
    contiguous_axis,
    dominant_access,
    next_power_of_two,
)
from jax_tenon.compiler.targets.gpu.kernel import with_workgroup_size
from jax_tenon.compiler.targets.gpu.matmul_plan import plan_matmul
from jax_tenon.compiler.targets.gpu.pointwise import plan_pointwise
from jax_tenon.compiler.targets.gpu.reduction import (
    RowReduction,
    RowReductionSchedule,
    is_long,
    is_monoid,
    length,
)
from jax_tenon.compiler.targets.gpu.scan import plan_scan
from jax_tenon.compiler.targets.gpu.sort import plan_sort
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.transpose import plan_transpose

_SMALL_WORK = 1 << 15  # elements that cost less than one more launch
_MAX_POINTS_FOR_EACH_ELEMENT = 8  # that a row's threads may have to write, for each that it reduces
_LONG_SERIAL_LOOP = 64  # iterations of one thread, past which idle threads should share them
_MAX_SERIAL_LOOP = 4096  # past which they are shared in any case
_MIN_SPLIT_SERIAL_LOOP = 16
_MIN_SPLIT_K = 512
_MIN_SPLIT_FOLD = 1 << 16
_MIN_TUNED_SPLIT_K = 64
_POWERS = tuple(1 << i for i in range(13))


def make_kernels(block: Block, target: GpuTarget) -> None:
    """Replaces the stages of the block, and of those inside it, with kernels."""
    items: list[Item] = []
    for item in block.items:
        if not isinstance(item, Stage):
            items.append(item)
            for inner in item.blocks:
                make_kernels(inner, target)
        elif item.sort or item.ordered or item.scan:  # these have no choices
            items += _kernels(item, target)
        else:
            items += planned([item], partial(_kernels, item, target))
    block.items = items


def _kernels(stage: Stage, target: GpuTarget) -> list[Item]:
    """The stages that one is split into are numbered, so that each has choices of its own."""
    sizes = (other.threads for other in target.other_sizes)
    sized = with_workgroup_size(target, choose("group size", target.threads, sizes))
    kernels: list[Item] = []
    pending: list[tuple[Item, str]] = [(stage, "")]
    while pending:
        item, name = pending.pop()
        if not isinstance(item, Stage):
            kernels.append(item)
            continue
        with part(name):
            steps = _plan(item, sized)
        stem = f"{name}." if name else "step "
        named = [(x, f"{stem}{n}" if len(steps) > 1 else name) for n, x in enumerate(steps, 1)]
        pending += reversed(named)
    return kernels


def _plan(stage: Stage, target: GpuTarget) -> Sequence[Item]:
    """The stage's kernels, or simpler stages to plan in its place."""
    if stage.points == 0:
        return []
    if stage.sort:
        return plan_sort(stage, target)
    if len(stage.reads) + len(stage.writes) > target.most_arguments:
        return splitting.shed_arrays(stage, target.most_arguments)
    collides = bool(stage.ordered) and not stage.scan and not scatter.runs_serially(stage, target)
    if collides and not scatter.old_values(stage):
        return scatter.elect_last_updates(stage)
    stage = normalise(stage)
    is_plain = not (stage.fixed_axes or stage.predicate or stage.matmul)
    if is_plain and stage.points > target.threads and (unrolled := splitting.unroll_short_axis(stage)):
        return [unrolled]
    shared = _largest_reduction(stage) if is_plain else None
    for x in stage.reductions:
        if _needs_own_stage(stage, x, shared) and not splitting.only_stores(stage, x):
            return splitting.extract(stage, x)
    if collides:
        axes = coalesced_order(stage.axes, stage.stores[0])
        return [scatter.AtomicScatter(scatter.AtomicScatterSchedule(target.threads, axes), stage)]
    if stage.matmul is not None:
        return _plan_matmul_kernels(stage, stage.matmul, target)
    if stage.scan is not None:
        return [plan_scan(stage, target) or plan_pointwise(stage, target)]
    if shared is not None:
        return _plan_reduction(stage, shared, target)
    return [plan_transpose(stage, target) or plan_pointwise(stage, target)]


def _work(x: Expr) -> int:
    return points(x.axes) * length(x)


def _reduces_contiguous_axis(x: Expr) -> bool:
    access = dominant_access(x.operands)
    return access is None or contiguous_axis(access, access.axes) not in x.axes


def _largest_reduction(stage: Stage) -> Expr | None:
    return max(
        (x for x in stage.reductions if is_long(x) and x.axes <= {*stage.axes}), key=_work, default=None
    )


def _needs_own_stage(stage: Stage, x: Expr, shared: Expr | None) -> bool:
    """Whether to unfuse the reduction `x`. `shared` is the one whose rows the kernel is built around."""
    axes = frozenset(stage.axes)
    if x is stage.matmul and stage.ragged:
        return False
    if not x.axes <= axes:  # inside another, where one thread would loop over it
        return is_long(x) and _work(x) > _SMALL_WORK and _reduces_contiguous_axis(x) and not stage.ragged
    if shared is not None and x.axes == shared.axes:
        if x is not shared or x.axes == axes:
            return False
        is_balanced = stage.points <= _MAX_POINTS_FOR_EACH_ELEMENT * _work(x)
        is_small = max(stage.points, _work(x)) <= _SMALL_WORK
        is_one_row = length(x) > _SMALL_WORK and points(x.axes) < _LONG_SERIAL_LOOP
        return not is_small and (is_one_row or not is_balanced or not _reduces_contiguous_axis(x))
    if x is stage.matmul:
        return x.axes != axes
    # Left in the stage, it would be recomputed by each thread that uses it.
    is_repeated = x.axes != axes and stage.points * length(x) > _SMALL_WORK and length(x) > 4
    return is_repeated or (length(x) > _LONG_SERIAL_LOOP and (x.axes != axes or shared is None))


def _plan_matmul_kernels(stage: Stage, matmul: Expr, target: GpuTarget) -> Sequence[Item]:
    kernel = plan_matmul(stage, target)
    if kernel is None:
        plain = Expr(matmul.op, matmul.dtype, matmul.operands, matmul.reduction._replace(dense=False))
        return [stage.substituted(replace={matmul: plain})]
    if stage.ragged:
        return [kernel]
    # Split-K: if there are too few tiles to fill the compute units, parts of K become a batch axis.
    parts = min(2 * target.units // kernel.workgroups(target), length(matmul) // _MIN_SPLIT_K)
    options = (n for n in _POWERS[:7] if n == 1 or n * _MIN_TUNED_SPLIT_K <= length(matmul))
    parts = choose("parts of the depth", parts if parts > 2 else 1, options)
    return (splitting.split_reduction(stage, matmul, parts) if parts > 1 else None) or [kernel]


def _plan_reduction(stage: Stage, x: Expr, target: GpuTarget) -> Sequence[Item]:
    rows, size = points(x.axes), length(x)
    spans_stage = x.axes == frozenset(stage.axes)
    threads_per_row = _threads_per_row(stage, x, target)
    serial_trips = size // threads_per_row
    if spans_stage and serial_trips > _LONG_SERIAL_LOOP and (is_monoid(x) or size >= _MIN_SPLIT_FOLD):
        fewest, most = -(-serial_trips // _MAX_SERIAL_LOOP), serial_trips // _MIN_SPLIT_SERIAL_LOOP
        parts = max(fewest, min(target.saturating_threads // (rows * threads_per_row), most))
        parts = choose("partial totals", parts, (n for n in _POWERS if fewest <= n <= most))
        if parts > 1 and (split := splitting.split_reduction(stage, x, parts)):
            return split
    if threads_per_row == 1:
        return [plan_pointwise(stage, target)]
    axes = coalesced_order((y for y in stage.axes if y in x.axes), dominant_access(x.operands))
    width = choose("longest load", VECTOR_WIDTHS[-1], VECTOR_WIDTHS)
    return [RowReduction(RowReductionSchedule(target.threads, axes, threads_per_row, width), stage)]


def _threads_per_row(stage: Stage, x: Expr, target: GpuTarget) -> int:
    rows, size = points(x.axes), length(x)
    spans_stage = x.axes == frozenset(stage.axes)
    if spans_stage and _work(x) <= _SMALL_WORK:  # few workgroups, so a loop can be a persistent kernel
        wanted = max(next_power_of_two(target.threads // rows + 1) // 2, size // _LONG_SERIAL_LOOP)
    elif spans_stage and rows >= target.subgroup and not _reduces_contiguous_axis(x):
        wanted = 1
    else:
        wanted = max(target.subgroup, target.saturating_threads // rows, size // _LONG_SERIAL_LOOP)
    # A row's threads share every long fold of the stage, and each needs an element of it.
    folds = (length(y) for y in stage.reductions if is_long(y) and not is_monoid(y))
    most = min(target.threads, next_power_of_two(size // 4), *(next_power_of_two(n + 1) // 2 for n in folds))
    # A reduction that is broadcast cannot be split, and a thread for each point would recompute it.
    fewest = 1 if spans_stage else max(2, size // _MAX_SERIAL_LOOP)
    options = (n for n in _POWERS if fewest <= n <= most)
    return choose("threads for each row", min(most, next_power_of_two(wanted)), options)
