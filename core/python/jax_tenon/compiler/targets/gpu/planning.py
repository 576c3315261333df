"""Chooses the kernels for each stage."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from jax_tenon.choices.options import choose, part
from jax_tenon.compiler.loops.block import Block, Item
from jax_tenon.compiler.loops.expr import Expr
from jax_tenon.compiler.loops.normalise import normalise
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.tunable import planned
from jax_tenon.compiler.targets.gpu import scatter, splitting
from jax_tenon.compiler.targets.gpu.axes import (
    RUNS,
    busiest,
    far_to_near,
    nearest_axis,
    power_of_two_from,
    volume,
)
from jax_tenon.compiler.targets.gpu.kernel import Kernel, with_threads
from jax_tenon.compiler.targets.gpu.matmul_plan import plan_matmul
from jax_tenon.compiler.targets.gpu.pointwise import pointwise
from jax_tenon.compiler.targets.gpu.reduction import Rows, is_long, is_monoid, length
from jax_tenon.compiler.targets.gpu.scan import scan
from jax_tenon.compiler.targets.gpu.sort import sort_kernels
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.transpose import transpose

_LITTLE_WORK = 1 << 15  # elements that cost less than one more launch
_MAX_POINTS_FOR_EACH_ELEMENT = 8  # that a row's team may have to write, for each that it reduces
_LONG_WALK = 64  # steps of one thread, past which idle threads should share them
_LONGEST_WALK = 4096  # past which they are shared in any case
_MIN_PART_WALK = 16
_MIN_PART_DEPTH = 512
_MIN_SPLIT_FOLD = 1 << 16
_MIN_TUNED_PART_DEPTH = 64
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
    sized = with_threads(target, choose("group size", target.threads, sizes))
    kernels: list[Item] = []
    pending: list[tuple[Item, str]] = [(stage, "")]
    while pending:
        item, name = pending.pop()
        if not isinstance(item, Stage):
            if isinstance(item, Kernel) and sized is not target:
                item.threads = sized.threads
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
        return sort_kernels(stage, target)
    if len(stage.reads) + len(stage.writes) > target.most_arguments:
        return splitting.shed_arrays(stage, target.most_arguments)
    collides = bool(stage.ordered) and not stage.scan and not scatter.runs_in_turn(stage, target)
    if collides and not scatter.old_values(stage):
        return scatter.elect_last_updates(stage)
    stage = normalise(stage)
    is_plain = not (stage.fixed_axes or stage.predicate or stage.matmul)
    if is_plain and stage.points > target.threads and (unrolled := splitting.unroll_short_axis(stage)):
        return [unrolled]
    shared = _busiest_reduction(stage) if is_plain else None
    for x in stage.reductions:
        if _needs_own_stage(stage, x, shared) and not splitting.only_stores(stage, x):
            return splitting.extract(stage, x)
    if collides:
        return [scatter.AtomicScatter(stage, far_to_near(stage.axes, stage.stores[0]))]
    if stage.matmul is not None:
        return _plan_product(stage, stage.matmul, target)
    if stage.scan is not None:
        return [scan(stage, target) or pointwise(stage, target)]
    if shared is not None:
        return _plan_reduction(stage, shared, target)
    return [transpose(stage, target) or pointwise(stage, target)]


def _work(x: Expr) -> int:
    return volume(x.axes) * length(x)


def _runs_along_memory(x: Expr) -> bool:
    access = busiest(x.operands)
    return access is None or nearest_axis(access, access.axes) not in x.axes


def _busiest_reduction(stage: Stage) -> Expr | None:
    return max(
        (x for x in stage.reductions if is_long(x) and x.axes <= {*stage.axes}), key=_work, default=None
    )


def _needs_own_stage(stage: Stage, x: Expr, shared: Expr | None) -> bool:
    axes = frozenset(stage.axes)
    if x is stage.matmul and stage.ragged:
        return False
    if not x.axes <= axes:  # inside another, where one thread would walk it
        return is_long(x) and _work(x) > _LITTLE_WORK and _runs_along_memory(x) and not stage.ragged
    if shared is not None and x.axes == shared.axes:
        if x is not shared or x.axes == axes:
            return False
        is_balanced = stage.points <= _MAX_POINTS_FOR_EACH_ELEMENT * _work(x)
        is_small = max(stage.points, _work(x)) <= _LITTLE_WORK
        is_one_row = length(x) > _LITTLE_WORK and volume(x.axes) < _LONG_WALK
        return not is_small and (is_one_row or not is_balanced or not _runs_along_memory(x))
    if x is stage.matmul:
        return x.axes != axes
    # Each thread would work it out for itself.
    is_repeated = x.axes != axes and stage.points * length(x) > _LITTLE_WORK and length(x) > 4
    return is_repeated or (length(x) > _LONG_WALK and (x.axes != axes or shared is None))


def _plan_product(stage: Stage, product: Expr, target: GpuTarget) -> Sequence[Item]:
    kernel = plan_matmul(stage, target)
    if kernel is None:
        undense = Expr(product.op, product.dtype, product.operands, product.detail._replace(dense=False))
        return [stage.substituted(replace={product: undense})]
    parts = min(2 * target.units // kernel.groups(target), length(product) // _MIN_PART_DEPTH)
    if stage.ragged:
        return [kernel]
    options = (n for n in _POWERS[:7] if n == 1 or n * _MIN_TUNED_PART_DEPTH <= length(product))
    parts = choose("parts of the depth", parts if parts > 2 else 1, options)
    return (splitting.split_reduction(stage, product, parts) if parts > 1 else None) or [kernel]


def _plan_reduction(stage: Stage, x: Expr, target: GpuTarget) -> Sequence[Item]:
    rows, size = volume(x.axes), length(x)
    is_whole = x.axes == frozenset(stage.axes)
    team = _team_size(stage, x, target)
    walk = size // team
    if is_whole and walk > _LONG_WALK and (is_monoid(x) or size >= _MIN_SPLIT_FOLD):
        fewest, most = -(-walk // _LONGEST_WALK), walk // _MIN_PART_WALK
        parts = max(fewest, min(target.busy_threads // (rows * team), most))
        parts = choose("partial totals", parts, (n for n in _POWERS if fewest <= n <= most))
        if parts > 1 and (split := splitting.split_reduction(stage, x, parts)):
            return split
    if team == 1:
        return [pointwise(stage, target)]
    axes = far_to_near((y for y in stage.axes if y in x.axes), busiest(x.operands))
    return [Rows(stage, axes, team, choose("longest load", RUNS[-1], RUNS))]


def _team_size(stage: Stage, x: Expr, target: GpuTarget) -> int:
    rows, size = volume(x.axes), length(x)
    is_whole = x.axes == frozenset(stage.axes)
    if is_whole and _work(x) <= _LITTLE_WORK:  # few groups, so that a loop around it can stay on the device
        wanted = max(power_of_two_from(target.threads // rows + 1) // 2, size // _LONG_WALK)
    elif is_whole and rows >= target.subgroup and not _runs_along_memory(x):
        wanted = 1
    else:
        wanted = max(target.subgroup, target.busy_threads // rows, size // _LONG_WALK)
    # The team shares every long fold of the stage, and each member needs an element of it.
    folds = (length(y) for y in stage.reductions if is_long(y) and not is_monoid(y))
    most = min(target.threads, power_of_two_from(size // 4), *(power_of_two_from(n + 1) // 2 for n in folds))
    # A row that is not whole cannot be split, and one thread would sum it again for each of its points.
    fewest = 1 if is_whole else max(2, size // _LONGEST_WALK)
    options = (n for n in _POWERS if fewest <= n <= most)
    return choose("threads for each row", min(most, power_of_two_from(wanted)), options)
