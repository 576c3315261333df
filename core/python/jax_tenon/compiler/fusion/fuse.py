"""Decides which values are stored, and which loop nest computes each.

The graph is walked from its results backwards. Each value learns at which indices which nests want
it, and so how often it would be computed. It is inlined there unless that repeats real work.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_tenon.compiler.fusion.elements import Elements, Indices
from jax_tenon.compiler.fusion.groups import FusionGroup, Output
from jax_tenon.compiler.fusion.layout import preferred_order
from jax_tenon.compiler.fusion.recompute import (
    VIEWS,
    can_inline,
    cheap_values,
    deadlines,
    inlined_cost,
    is_broadcast,
)
from jax_tenon.compiler.graph.array import free_axes
from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.matmul import is_dense, matmul_sizes
from jax_tenon.compiler.graph.ops import Op, Shape
from jax_tenon.compiler.loops.expr import Array, Expr, Form
from jax_tenon.compiler.loops.index import Axis, Index
from jax_tenon.compiler.transforms.operand_layout import LAID_OUT, MIN_INTERLEAVED
from jax_tenon.compiler.transforms.simplify.views import keeps_order

_DEEPEST = 150  # keeps recursion over an expression well inside Python's limit
_MAX_COPIES = 12
_MAX_NESTED_DIVISIONS = 4
_MAX_OUTPUTS = 8
_MAX_PARTS = 64  # of a concatenation in one nest. Work that two nests share has to be stored
_MAX_REDUCTIONS = 8  # in one nest, since each keeps totals in registers
_SIBLINGS_TRIED = 3
_SHORT_AXIS = 4  # the scheduler unrolls a last axis this short, so work is shared along it
_SHORT_REDUCTION = 64
_SMALL = 16384
_MAX_SCALAR_OPS = 12
_MAX_RECOMPUTED_TERMS = 8


class Use(NamedTuple):
    loops: tuple[Axis, ...]  # those that the value would be computed in, outermost first
    depth: int
    in_reduction: bool
    in_product: bool  # in a factor of a dense product, which may be packed more than once
    in_inner_loop: bool  # of a small product or a gather, where even cheap work shows
    # It varies along only some axes of a reduction, whose schedule may compute it again along the others.
    splits_reduction: bool = False


class Copy(NamedTuple):
    """Names the array that one operand of one consumer gets for itself."""

    consumer: Value | None
    position: int


class Reshaped(NamedTuple):
    target: Copy
    shape: Shape
    source: Hashable


@dataclass
class Fusion:
    steps: list[FusionGroup | Value | Reshaped] = field(default_factory=list)  # in running order
    stored: set[Value] = field(default_factory=set)
    copies: dict[Copy, Value] = field(default_factory=dict)


def fuse(graph: Graph, lanes: int) -> Fusion:
    return _Fuser(graph, lanes).run()


class _Fuser:
    def __init__(self, graph: Graph, lanes: int) -> None:
        self._graph, self._lanes = graph, lanes
        self._cheap, self._deadlines = cheap_values(graph), deadlines(graph)
        self._fusion = Fusion()
        self._demands: dict[Value, dict[tuple[FusionGroup, Indices], Use]] = {}
        self._stand_ins: dict[tuple[Value, FusionGroup, Indices], Expr] = {}
        self._elements: dict[FusionGroup, Elements] = {}
        self._turns: dict[FusionGroup, int] = {}  # steps are made backwards, so a later turn runs earlier
        self._needed_in_memory: dict[Value, int] = {}  # by which turn
        self._position = len(graph.values)
        self._site: FusionGroup
        self._context = Use((), 0, False, False, False)

    def run(self) -> Fusion:
        for position, result in enumerate(self._graph.results):
            from_loop = result.op is Op.RESULT and result.operands[0].op is Op.WHILE
            self._pass_array(Copy(None, position), result, from_loop and self._changes_layout(result))
        for position, value in reversed(list(enumerate(self._graph.values))):
            self._position = position
            self._visit(value)
        self._fusion.steps.reverse()
        return self._fusion

    def _changes_layout(self, value: Value) -> bool:
        return value.size <= _SMALL and preferred_order(value.shape, self._lanes) is not None

    # Steps.

    def _pass_array(self, use: Copy, value: Value, own_copy: bool = False) -> None:
        """Arranges for a consumer, which is the latest step made, to find its operand in memory."""
        if not own_copy and keeps_order(value) and value.operands[0].op is not Op.IOTA:
            self._fusion.copies[use] = value
            self._fusion.steps.append(Reshaped(use, value.shape, value.operands[0]))
            self._need(value.operands[0])
        elif value.size and (own_copy or value.op in VIEWS or value.op is Op.IOTA or value.splat is not None):
            self._fusion.copies[use] = value
            self._write(self._new_site(value, value.shape), Output(use, value))
        else:
            self._need(value)

    def _need(self, value: Value) -> None:
        self._needed_in_memory[value] = len(self._fusion.steps)

    def _new_site(self, value: Value, shape: Shape, special: Value | None = None) -> FusionGroup:
        site = FusionGroup(self._position, shape, value.origin, special)
        self._turns[site] = len(self._fusion.steps)
        self._fusion.steps.append(site)
        self._elements[site] = Elements(self._record)
        return site

    def _enter(self, site: FusionGroup) -> None:
        is_product = site.special is not None and site.special.op is Op.GROUPED_DOT
        self._site, self._context = site, Use(site.axes, 0, False, is_product, False)

    def _write(self, site: FusionGroup, output: Output) -> None:
        site.outputs.append(output)
        self._enter(site)
        self._record(output.source, site.at)

    def _record(self, value: Value, at: Indices) -> Expr:
        site, context = self._site, self._context
        stand_in = self._stand_ins.get((value, site, at))
        used = frozenset().union(*[index.axes for index in at])
        if stand_in is None:
            stand_in = self._stand_ins[value, site, at] = Expr(Form.ARGUMENT, value.dtype)
            stand_in.axes = used
        loops = context.loops
        if len(used) != len(loops) or not used.issuperset(loops):
            loops += tuple(sorted(used.difference(loops), key=lambda axis: axis.serial))
            while loops and loops[-1] not in used:
                loops, last = loops[:-1], loops[-1]
                if last.nesting and any(axis.nesting == last.nesting for axis in used):
                    context = context._replace(splits_reduction=True)
        demands = self._demands.setdefault(value, {})
        if (site, at) not in demands or demands[site, at].depth <= context.depth:
            demands[site, at] = Use(loops, context.depth + 1, *context[2:])
        return stand_in

    def _visit(self, value: Value) -> None:
        if can_inline(value):
            demands = self._demands.get(value, {})
            if value in self._needed_in_memory or not self._should_inline(value, demands):
                self._store(value, demands)
            else:
                for (site, at), demand in demands.items():
                    self._inline(value, site, at, demand)
            return
        self._fusion.stored.add(value)
        if value.op in (Op.SCATTER, Op.SCAN, Op.GROUPED_DOT):
            self._visit_special(value)
        elif value.op not in (Op.CONSTANT, Op.RESULT, Op.AFTER_ALL):
            self._fusion.steps.append(value)
            unset = value.attribute.overwritten if value.op is Op.WHILE and value.attribute else ()
            for position, x in enumerate(value.operands):
                if position in unset:
                    continue
                is_carry = value.op is Op.WHILE and position < len(value.types)
                is_given = x.op in (Op.PARAMETER, Op.CONSTANT)
                self._pass_array(Copy(value, position), x, is_carry and is_given and self._changes_layout(x))

    def _visit_special(self, value: Value) -> None:
        shape = value.operands[1].shape if value.op is Op.SCATTER else value.shape
        if value.op is Op.GROUPED_DOT and not value.attribute:
            shape = (value.operands[1].shape[0], *shape)
        site = self._new_site(value, shape, value)
        self._enter(site)
        site.build(self._elements[site], self._record, lambda _: Array(value.dtype, value.shape))
        if value.op is Op.SCAN and value.size > _SMALL and self._is_costly(value.operands[0]):
            self._need(value.operands[0])  # a scan waits for each step before the next
        if value.op is Op.SCATTER:
            updates, _, *starts = value.operands[1:]
            is_scalar = all(shape[d] <= _SHORT_AXIS for terms in value.window.terms for d, _ in terms)
            for operand in [*starts, *[updates] * is_scalar]:
                x = operand.operands[0] if operand.op is Op.VIEW else operand
                if x.size > _SHORT_REDUCTION and self._is_costly(x):
                    self._need(x)  # so that it is computed with vectors
            self._pass_array(Copy(value, 0), value.operands[0])

    def _is_costly(self, value: Value) -> bool:
        return can_inline(value) and inlined_cost(value, self._needed_in_memory) > _MAX_SCALAR_OPS

    def _inline(self, value: Value, site: FusionGroup, at: Indices, demand: Use) -> None:
        self._site, self._context = site, demand
        site.direction = site.direction or _direction(value)
        if value.op is Op.REDUCE or value.op is Op.DOT:
            dense = is_dense(value)
            site.has_matmul |= dense
            site.reductions += 1
            site.origin = value.origin if value.op is Op.DOT else site.origin
            self._context = demand._replace(
                in_reduction=True,
                in_product=dense or demand.in_product,
                in_inner_loop=value.op is Op.DOT and not dense,
            )
        elif value.op is Op.GATHER and value.size > _SMALL:
            self._context = demand._replace(in_inner_loop=True)
        self._elements[site].define(value, at)

    def _store(self, value: Value, demands: dict[tuple[FusionGroup, Indices], Use]) -> None:
        self._fusion.stored.add(value)
        if value.size == 0:
            return
        if value.op is Op.CONCATENATE:
            self._store_parts(value)
            return
        site = self._host(value, demands) or self._new_site(value, value.shape)
        site.outputs.append(Output(value, value))
        depth = demands[site, site.at].depth if (site, site.at) in demands else 0
        self._inline(value, site, site.at, Use(site.axes, depth, False, False, False))

    def _store_parts(self, value: Value) -> None:
        sites: dict[Shape, FusionGroup] = {}
        offsets = [0] * value.rank
        for part in value.operands:
            if part.shape not in sites or len(sites[part.shape].outputs) == _MAX_PARTS:
                sites[part.shape] = self._new_site(value, part.shape)
            self._write(sites[part.shape], Output(value, part, tuple(offsets)))
            offsets[value.attribute] += part.shape[value.attribute]

    def _host(self, value: Value, demands: dict[tuple[FusionGroup, Indices], Use]) -> FusionGroup | None:
        """A nest that can also write this value, and shares work or loads with it."""
        first_use = max([self._needed_in_memory.get(value, 0), *(self._turns[site] for site, _ in demands)])
        steps = self._fusion.steps
        recent = steps[max(first_use, len(steps) - _SIBLINGS_TRIED) :]
        for site in [*steps[first_use : first_use + 1], *recent]:
            if not isinstance(site, FusionGroup) or site.special is not None or site.shape != value.shape:
                continue
            if max(
                len(site.outputs), site.reductions
            ) >= _MAX_OUTPUTS or site.position >= self._deadlines.get(value, math.inf):
                continue
            mine = {at: demand for (user, at), demand in demands.items() if user is site}
            if site.direction and _direction(value) not in (None, site.direction):
                continue
            if is_dense(value) and (site.has_matmul or not mine):
                continue
            if list(mine) == [site.at] and mine[site.at].depth < _DEEPEST and not mine[site.at].in_reduction:
                return site
            if not mine and not site.has_matmul and self._shares_inputs(value, site):
                return site
        return None

    def _shares_inputs(self, value: Value, site: FusionGroup) -> bool:
        frontier = [value]
        for x in frontier:
            if is_dense(x):
                return False
            if can_inline(x) and not is_broadcast(x) and len(frontier) < 4 * _MAX_COPIES:
                frontier += [y for y in x.operands if y.op is not Op.CONSTANT and y not in frontier]
        large = (x for x in frontier if (x.size >= value.size or x.types) and not is_broadcast(x))
        return any(user is site for x in large for user, _ in self._demands.get(x, ()))

    # Decisions.

    def _should_inline(self, value: Value, demands: dict[tuple[FusionGroup, Indices], Use]) -> bool:
        op = value.op
        if value.attribute is LAID_OUT:
            return False
        # A tuple goes wherever its results do.
        if not demands or op is Op.REDUCE or op is Op.CONSTANT or op is Op.IOTA or is_broadcast(value):
            return True
        deadline = self._deadlines.get(value)
        if deadline is not None and any(site.position >= deadline for site, _ in demands):
            return False
        if any(demand.depth > _DEEPEST for demand in demands.values()):
            return False
        if _is_column(value) and any(_rereads(value, *use, demand) for use, demand in demands.items()):
            return False
        if op in VIEWS:
            return all(index.depth <= _MAX_NESTED_DIVISIONS for _, at in demands for index in at)
        trips = sum(_trips(site, at, demand) for (site, at), demand in demands.items())
        if value in self._cheap and len(demands) <= _MAX_COPIES:
            in_inner_loop = any(demand.in_inner_loop for demand in demands.values())
            if op is Op.PAD and in_inner_loop and _pads_rows(value):
                return (
                    trips <= _MAX_COPIES * value.size
                )  # past that, masking each load costs more than a copy
            if op is Op.CONCATENATE:
                is_plain = all(
                    at[value.attribute].is_affine and not d.in_reduction for (_, at), d in demands.items()
                )
                return value.size > _SMALL and is_plain
            return trips <= value.size or not in_inner_loop or op in (Op.CONVERT, Op.GATHER, Op.PAD)
        if op is Op.CONCATENATE or trips > value.size:
            return False
        if len(demands) > 1:
            return len(demands) <= _MAX_COPIES and 4 * trips <= value.size and op not in (Op.DOT, Op.RESULT)
        (((site, at), demand),) = demands.items()
        if is_dense(value):
            return _fits_as_product(value, site, at, demand)
        return op not in (Op.DOT, Op.RESULT) or _fits_as_reduction(value, site, demand)


def _pads_rows(pad: Value) -> bool:
    last = max([d for d, size in enumerate(pad.shape) if size > 1], default=0)
    return any(pad.attribute[last])


def _is_column(value: Value) -> bool:
    """Whether it is a long slice that takes one element from each row of its source."""
    if value.op not in (Op.VIEW, Op.GATHER) or value.size < _SHORT_REDUCTION:
        return False
    source = value.operands[0]
    last = max([d for d, size in enumerate(source.shape) if size > 1], default=0)
    return value.size < source.size and all(value.shape[d] == 1 for d, _ in value.window.terms[last])


def _rereads(value: Value, site: FusionGroup, at: Indices, demand: Use) -> bool:
    return demand.in_reduction and _trips(site, at, demand) > _MAX_COPIES * value.size


def _trips(site: FusionGroup, at: Indices, demand: Use) -> int:
    loops = demand.loops
    last = site.axes[-1] if site.axes else None
    shared = last and last.extent <= _SHORT_AXIS and not demand.in_inner_loop and site.special is None
    if shared and not any(last in index.axes for index in at):
        loops = tuple(axis for axis in loops if axis is not last)
    return math.prod([axis.extent for axis in loops])


def _fits_as_product(value: Value, site: FusionGroup, at: tuple[Index, ...], demand: Use) -> bool:
    """Whether the nest can be the epilogue of this matrix product."""
    in_bounds = all(i.is_affine and i.low >= 0 and i.high < n for i, n in zip(at, value.shape, strict=True))
    one_to_one = math.prod(site.shape) == value.size and sum(len(i.axes) for i in at) == len(site.axes)
    plain = site.special is None and not site.has_matmul and not demand.in_reduction
    is_whole = plain and in_bounds and one_to_one and len(demand.loops) == len(site.axes)
    return is_whole and not _scatters_product(value, site, at)


def _scatters_product(dot: Value, site: FusionGroup, at: Indices) -> bool:
    """Whether the product's blocks would write one element of each cache line of the nest's result."""
    if not site.axes or site.axes[-1].extent < MIN_INTERLEAVED:
        return False
    batch = len(dot.dot_axes.batch)
    rows = batch + len(free_axes(dot.operands[0], dot.attribute, 0))
    along = [d for d, index in enumerate(at) if index.axis is site.axes[-1]]
    if not along or along[0] < batch:
        return bool(along)
    later = dot.shape[along[0] + 1 : rows if along[0] < rows else None]
    return dot.size > _SMALL and math.prod(later) >= MIN_INTERLEAVED


def _fits_as_reduction(value: Value, site: FusionGroup, demand: Use) -> bool:
    """A long reduction stays outermost, to be streamed and shared out, unless it runs along rows."""
    direction = _direction(value)
    if demand.splits_reduction and _terms(value) > _MAX_RECOMPUTED_TERMS:
        return False
    if site.reductions >= _MAX_REDUCTIONS or demand.in_product:
        return False
    if direction is None:
        return True
    if site.direction not in (None, direction):
        return False
    is_outermost = not demand.in_reduction and math.prod(site.shape) == value.size and site.special is None
    return is_outermost or (value.size > 1 and direction == "rows")


def _terms(value: Value) -> int:
    """Of each element of a reduction or a matmul."""
    if value.op is Op.DOT:
        return matmul_sizes(value)[2]
    return value.operands[0].operands[0].size // value.size


def _direction(value: Value) -> str | None:
    """Which way a long reduction walks its largest operand. None for any other value."""
    if value.op is Op.DOT:
        side = int(value.operands[1].size > value.operands[0].size)
        source, axes = value.operands[side], [pair[side] for pair in value.dot_axes.contracted]
    elif value.op is Op.RESULT:
        source, axes = value.operands[0].operands[0], value.operands[0].attribute
    else:
        return None
    if source.size <= _SMALL or math.prod(source.shape[d] for d in axes) <= _SHORT_REDUCTION:
        return None
    while source.op is Op.CONVERT:
        source = source.operands[0]
    terms = source.window.terms[-1:] if source.op is Op.VIEW else ()
    last = terms[0][-1][0] if terms and terms[0] else source.rank - 1
    return "rows" if last in axes or max(source.shape[max(axes) + 1 :], default=9) <= 1 else "columns"
