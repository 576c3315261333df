"""Splits a stage whose one kernel would repeat work, leave compute units idle, or take too many arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jax_tenon.api.errors import UnsupportedError
from jax_tenon.compiler.graph.ops import Op, identity
from jax_tenon.compiler.graph.types import BOOL
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.expr import Access, Array, Combiner, Expr, Form, Reduction, post_order
from jax_tenon.compiler.loops.index import ZERO, Axis
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.substitution import Substitution
from jax_tenon.compiler.targets.gpu.axes import coalesced_order, dominant_access
from jax_tenon.compiler.targets.gpu.reduction import is_monoid, monoid_op

_SHORT_AXIS = 4
_MAX_UNROLLED_NODES = 400


def _results(stage: Stage, x: Expr) -> list[Expr]:
    """A fold has a result for each of its picks."""
    is_fold = x.op is Form.REDUCE and not is_monoid(x)
    return [y for y in stage.nodes if y.op is Form.PICK and y.operands[0] is x] if is_fold else [x]


def _stored(values: Sequence[Expr], axes: tuple[Axis, ...], whole: Stage) -> tuple[Stage, list[Array]]:
    arrays = [Array(x.dtype, tuple(axis.extent for axis in axes)) for x in values]
    at = tuple(axis.index for axis in axes)
    stores = tuple(e.store(Access(array, at), x) for array, x in zip(arrays, values, strict=True))
    return Stage(axes, stores, origin=whole.origin, fused=whole.fused), arrays


def _axes_of(x: Expr) -> tuple[Axis, ...]:
    return coalesced_order(sorted(x.axes, key=lambda axis: axis.serial), dominant_access([x]))


def only_stores(stage: Stage, x: Expr) -> bool:
    """Whether the stage is already what `extract` would make of the expression."""
    stored = {store.operands[0] for store in stage.stores}
    is_bare = not stage.fixed_axes and stage.predicate is None
    return is_bare and x.axes == frozenset(stage.axes) and stored <= {*_results(stage, x)}


def extract(stage: Stage, x: Expr) -> list[Stage]:
    """A stage that stores the expression, and then the stage with a load in its place."""
    # Reductions share axes, and a stage cannot both run along one and reduce along it.
    clashes = (y for y in post_order([x]) if y.op is Form.REDUCE and not x.axes.isdisjoint(y.reduction.axes))
    x = next(clashes, x)
    values, axes = _results(stage, x), _axes_of(x)
    first, arrays = _stored(values, axes, stage)
    loads = (e.load(Access(array, tuple(axis.index for axis in axes))) for array in arrays)
    return [first, stage.substituted(replace=dict(zip(values, loads, strict=True)))]


def split_reduction(stage: Stage, x: Expr, wanted: int) -> list[Stage] | None:
    """Split reduction, or split-K: a stage reduces about `wanted` parts of `x`, another combines them."""
    (axes, combiner, dense), count = x.reduction, len(x.operands) // 2
    axis = max(axes, key=lambda axis: axis.extent) if is_monoid(x) else axes[0]
    fewer = range(min(wanted, axis.extent), 1, -1)
    if not fewer:
        return None
    parts = next((n for n in fewer if axis.extent % n == 0 and 2 * n > wanted), fewer[0])
    within = Axis(-(-axis.extent // parts), axis.nesting)
    part, finished = Axis(-(-axis.extent // within.extent)), Axis(-(-axis.extent // within.extent), 1)
    position = part.index * within.extent + within.index
    elements = Substitution({axis: position.clamp(axis.extent - 1)})(x.operands[count:])
    inside = e.within(position, axis.extent)
    inner = tuple(y for y in (within if y is axis else y for y in axes) if y.extent > 1)
    if isinstance(combiner, Op):
        start = e.constant(0 if dense else identity(combiner, x.dtype), x.dtype)
        operands = start, _masked(x, elements[0], inside)
        results = [Expr(Form.REDUCE, x.dtype, operands, Reduction(inner, combiner, dense))]
    else:
        starts = *x.operands[:count], e.constant(False, BOOL)
        fold = Expr(Form.REDUCE, x.dtype, (*starts, *elements, inside), Reduction(inner, _optional(combiner)))
        results = [Expr(Form.PICK, y.dtype, (fold,), i) for i, y in enumerate(elements)]
    outer = _axes_of(x)
    first, arrays = _stored(results, (part, *outer), stage)
    at = (finished.index, *(axis.index for axis in outer))
    loads = (e.load(Access(array, at)) for array in arrays)
    total = Expr(Form.REDUCE, x.dtype, (*x.operands[:count], *loads), Reduction((finished,), combiner))
    return [first, stage.substituted(replace={x: total})]


def _optional(combiner: Combiner) -> Combiner:
    """Adds a validity flag to the combiner's operands, which gives it an identity to pad with."""
    count = len(combiner.results)
    earlier, later = combiner.arguments[:count], combiner.arguments[count:]
    has_earlier, has_later = Expr(Form.ARGUMENT, BOOL), Expr(Form.ARGUMENT, BOOL)
    results = (
        e.apply(Op.SELECT, x.dtype, has_later, e.apply(Op.SELECT, x.dtype, has_earlier, both, y), x)
        for x, y, both in zip(earlier, later, combiner.results, strict=True)
    )
    either = e.apply(Op.OR, BOOL, has_earlier, has_later)
    return Combiner((*earlier, has_earlier, *later, has_later), (*results, either))


def _masked(reduction: Expr, element: Expr, inside: Expr) -> Expr:
    dtype = element.dtype
    if reduction.reduction.dense:  # a matmul must keep the form lhs * rhs
        factors = (e.apply(Op.SELECT, dtype, inside, x, e.constant(0, dtype)) for x in element.operands)
        return Expr(Op.MUL, dtype, tuple(factors))
    neutral = e.constant(identity(monoid_op(reduction), dtype), dtype)
    return e.apply(Op.SELECT, dtype, inside, element, neutral)


def unroll_short_axis(stage: Stage) -> Stage | None:
    """Unrolls a short axis into one thread, if most of the work is invariant along it."""
    for axis in (axis for axis in stage.axes if axis.extent <= _SHORT_AXIS):
        work = [x for x in stage.nodes if isinstance(x.op, Op) and x.axes]
        shared = sum(axis not in x.axes for x in work)
        if 2 * shared > len(work) and (len(stage.nodes) - shared) * axis.extent <= _MAX_UNROLLED_NODES:
            copies = (Substitution({axis: ZERO + i})(stage.stores) for i in range(axis.extent))
            others = tuple(x for x in stage.axes if x is not axis)
            return replace(stage, axes=others, stores=tuple(x for copy in copies for x in copy))
    return None


def shed_arrays(stage: Stage, most: int) -> list[Stage]:
    """Moves the expression that reads the most arrays, up to half the limit, to a stage of its own."""
    read: dict[Expr, frozenset[Array]] = {}
    for x in stage.nodes:
        own = [x.access.array] if x.op is Form.LOAD or x.op is Form.STORE else []
        read[x] = frozenset(own).union(*(read[y] for y in x.inputs))
    movable = (x for x in stage.nodes if len(read[x]) <= most // 2 and read[x].isdisjoint(stage.writes))
    chosen = max(movable, key=lambda x: len(read[x]))
    if len(read[chosen]) < 2:
        raise UnsupportedError(f"Tenon does not support a kernel with more than {most} arrays on this device")
    return extract(stage, chosen)
