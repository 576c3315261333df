"""Fusion: decides which values are stored, and which fusion group computes each.

The graph is walked from its results backwards. Each value collects its uses: the groups that read it, and
at which indices. They say how often it would be computed. It is inlined into them (producer-consumer
fusion) unless that repeats real work. A value that is stored joins an existing group if it can
(multi-output fusion), and otherwise starts a new one.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import field
from functools import cached_property
from itertools import islice

from jax_tenon.compiler.fusion.elements import Elements, Indices, windowed
from jax_tenon.compiler.fusion.epilogues import epilogue_ends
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
from jax_tenon.compiler.fusion.uses import SHORT_AXIS, Site, Use, Uses
from jax_tenon.compiler.graph.array import free_axes, varying_axes
from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.matmul import is_dense, matmul_sizes
from jax_tenon.compiler.graph.ops import ELEMENTWISE, ELEMENTWISE_PRIMITIVES, Op, Shape
from jax_tenon.compiler.loops.expr import Array, Expr, Form
from jax_tenon.compiler.loops.index import Index
from jax_tenon.compiler.transforms.operand_layout import LAID_OUT, MIN_INTERLEAVED
from jax_tenon.compiler.transforms.simplify.views import keeps_order
from jax_tenon.compiler.transforms.unpacking import unpacking_values
from jax_tenon.support.structs import NamedTuple, dataclass

_MAX_DEPTH = 150  # keeps recursion over an expression well inside Python's limit
_MAX_DUPLICATES = 12  # times that a cheap value may be recomputed
_MAX_NESTED_DIVISIONS = 4
_MAX_OUTPUTS = 8
_MAX_PARTS = 64  # of a concatenation in one group. Work that two groups share has to be stored
_MAX_REDUCTIONS = 8  # in one group, since each keeps accumulators in registers
_MAX_SIBLINGS = 3
_MAX_READERS = 64  # of one input that the search for a sibling looks at, which keeps it linear
_SHORT_REDUCTION = 64
_SMALL = 16384  # elements
_LINE_BYTES = 64
_MAX_CACHED_LINES = 1024
_MAX_SCALAR_OPS = 12
_MAX_RECOMPUTED_TERMS = 8
_MAX_REPEATED_OPS = 40
_MAX_UNPACKING_ROWS = 256  # with more, tiles of rows would each unpack the weights again
_MAX_HALO = 1.25
_MIN_CHANNELS = 16
_FREE = frozenset({Op.REDUCE, Op.CONSTANT, Op.IOTA})  # a tuple goes wherever its results do
_REDUCING = frozenset({Op.REDUCE, Op.DOT, Op.RESULT})
_SPECIAL = frozenset({Op.SCATTER, Op.SCAN, Op.GROUPED_DOT, Op.SEGMENT_REDUCE})
_WITHOUT_STEP = frozenset({Op.CONSTANT, Op.RESULT, Op.AFTER_ALL})


class Copy(NamedTuple):
    """The key of a private array for one operand of one consumer."""

    consumer: Value | None  # None for the graph's results
    position: int


class Reshaped(NamedTuple):
    """A reshape that moves no data, and so becomes an alias of its source."""

    target: Copy
    shape: Shape
    source: Hashable


@dataclass
class Fusion:
    """The fusion groups of a graph. A step that is a `Value` is unfusable: a sort, loop, branch or call."""

    graph: Graph
    steps: list[FusionGroup | Value | Reshaped] = field(default_factory=list)  # in running order
    stored: set[Value] = field(default_factory=set)
    copies: dict[Copy, Value] = field(default_factory=dict)
    regions: dict[Value, list[Fusion]] = field(default_factory=dict)  # of its loops and branches


def fuse(graph: Graph, lanes: int) -> Fusion:
    fusion = _Fuser(graph, lanes).run()
    for step in fusion.steps:
        if isinstance(step, Value) and step.op in (Op.WHILE, Op.CASE):
            fusion.regions[step] = [fuse(region, lanes) for region in step.regions]
    return fusion


class _Fuser:
    def __init__(self, graph: Graph, lanes: int) -> None:
        self._graph, self._lanes = graph, lanes
        self._deadlines, self._epilogue_ends = deadlines(graph), epilogue_ends(graph)
        self._fusion = Fusion(graph)
        self._uses: dict[Value, Uses] = {}
        self._sites: dict[tuple[FusionGroup, Indices], Site] = {}
        self._placeholders: dict[tuple[Value, Site], Expr] = {}
        self._elements: dict[FusionGroup, Elements] = {}
        # In `steps`, which is built backwards: higher runs earlier.
        self._step_numbers: dict[FusionGroup, int] = {}
        self._materialised: dict[Value, int] = {}  # the highest step number that loads it
        self._position = len(graph.values)
        # The consumer whose operands `_fetch` is asked for: its group, its context and its depth.
        self._consumer: tuple[FusionGroup, Use, int]

    def run(self) -> Fusion:
        for position, result in enumerate(self._graph.results):
            from_loop = result.op is Op.RESULT and result.operands[0].op is Op.WHILE
            self._pass_array(Copy(None, position), result, from_loop and self._changes_layout(result))
        for value in reversed(self._graph.values):
            self._position -= 1
            if value.op in ELEMENTWISE_PRIMITIVES or can_inline(value):
                uses = self._uses.get(value) or {}
                if value in self._materialised or (uses and not self._should_inline(value, uses)):
                    self._store(value, uses)
                else:
                    for site, (use, depth) in uses.items():
                        self._inline(value, site, use, depth)
            else:
                self._visit_unfusable(value)
        self._fusion.steps.reverse()
        self._elements.clear()  # they refer back to this, and the cycle would keep every use alive
        return self._fusion

    @cached_property
    def _cheap(self) -> dict[Value, bool]:
        return cheap_values(self._graph)

    @cached_property
    def _unpacking(self) -> set[Value]:
        return unpacking_values(self._graph, _MAX_UNPACKING_ROWS)

    def _changes_layout(self, value: Value) -> bool:
        return value.size <= _SMALL and preferred_order(value.shape, self._lanes) is not None

    # Building groups and steps.

    def _pass_array(self, key: Copy, value: Value, own_copy: bool = False) -> None:
        """Arranges for a consumer, which is the latest step made, to find its operand in memory."""
        if not own_copy and keeps_order(value) and value.operands[0].op is not Op.IOTA:
            self._fusion.copies[key] = value
            self._fusion.steps.append(Reshaped(key, value.shape, value.operands[0]))
            self._materialise(value.operands[0])
        elif value.size and (own_copy or value.op in VIEWS or value.op is Op.IOTA or value.splat is not None):
            self._fusion.copies[key] = value
            self._write(self._new_group(value, value.shape), Output(key, value))
        else:
            self._materialise(value)

    def _materialise(self, value: Value) -> None:
        self._materialised[value] = len(self._fusion.steps)

    def _new_group(self, value: Value, shape: Shape, special: Value | None = None) -> FusionGroup:
        group = FusionGroup(self._position, shape, value.origin, special)
        self._step_numbers[group] = len(self._fusion.steps)
        self._fusion.steps.append(group)
        return group

    def _elements_of(self, group: FusionGroup) -> Elements:
        if group not in self._elements:
            self._elements[group] = Elements(self._fetch)
        return self._elements[group]

    def _site(self, group: FusionGroup, at: Indices) -> Site:
        site = self._sites.get((group, at))
        if site is None:
            site = self._sites[group, at] = Site(group, at)
        return site

    def _write(self, group: FusionGroup, output: Output) -> None:
        group.outputs.append(output)
        site = self._site(group, group.at)
        self._record((output.source,), site, site.use(Use(group.axes)), 1)

    def _record(self, values: tuple[Value, ...], site: Site, use: Use, depth: int) -> None:
        """Of two uses at one site the deeper counts. A constant costs nothing wherever it is used."""
        entry = use, depth
        for value in values:
            uses = self._uses.get(value)
            if uses is None:
                if value.operands or value.op is not Op.CONSTANT:
                    self._uses[value] = {site: entry}
            elif (earlier := uses.get(site)) is None:
                uses[site] = entry
            else:
                if earlier[1] < depth:
                    uses[site] = entry
                if earlier[0].levels != use.levels:
                    kept, deepest = uses[site]
                    uses[site] = kept._replace(levels=earlier[0].levels | use.levels), deepest

    def _fetch(self, value: Value, at: Indices) -> Expr:
        """Records a use by the current consumer, and returns a placeholder for the element."""
        group, context, depth = self._consumer
        site = self._site(group, at)
        self._record((value,), site, site.use(context), depth + 1)
        placeholder = self._placeholders.get((value, site))
        if placeholder is None:
            placeholder = self._placeholders[value, site] = Expr(Form.ARGUMENT, value.dtype)
            placeholder.axes = site.axes
        return placeholder

    def _visit_unfusable(self, value: Value) -> None:
        self._fusion.stored.add(value)
        if value.op in _SPECIAL:
            self._visit_special(value)
        elif value.op not in _WITHOUT_STEP:
            self._fusion.steps.append(value)
            uninitialised = set(value.trips.overwritten if value.op is Op.WHILE and value.trips else ())
            for position, x in enumerate(value.operands):
                if position in uninitialised:
                    continue
                is_carry = value.op is Op.WHILE and position < len(value.types)
                is_given = x.op in (Op.PARAMETER, Op.CONSTANT)
                self._pass_array(Copy(value, position), x, is_carry and is_given and self._changes_layout(x))

    def _visit_special(self, value: Value) -> None:
        shape = value.operands[1].shape if value.op is Op.SCATTER else value.shape
        if value.op is Op.GROUPED_DOT and not value.attribute:
            shape = (value.operands[1].shape[0], *shape)
        group = self._new_group(value, shape, value)
        self._consumer = group, Use(group.axes, in_matmul=value.op is Op.GROUPED_DOT), 0
        group.build(self._elements_of(group), self._fetch, lambda _: Array(value.dtype, value.shape))
        if value.op is Op.SCAN and value.size > _SMALL and self._is_costly(value.operands[0]):
            self._materialise(value.operands[0])  # a scan waits for each step before the next
        if value.op is Op.SCATTER:
            updates, _, *starts = value.operands[1:]
            # Vectors can only run along an axis of the window that no index varies along.
            vectors = {d for terms in value.window.terms for d, _ in terms}
            is_scalar = all(shape[d] <= SHORT_AXIS for d in vectors.difference(*map(varying_axes, starts)))
            for operand in [*starts, *[updates] * is_scalar]:
                x = operand.operands[0] if operand.op is Op.VIEW else operand
                if x.size > _SHORT_REDUCTION and self._is_costly(x):
                    self._materialise(x)  # so that it is computed with vectors
            self._pass_array(Copy(value, 0), value.operands[0])

    def _is_costly(self, value: Value) -> bool:
        return can_inline(value) and inlined_cost(value, self._materialised) > _MAX_SCALAR_OPS

    def _inline(self, value: Value, site: Site, use: Use, depth: int) -> None:
        op, group = value.op, site.group
        group.members.append(value)
        if op in ELEMENTWISE_PRIMITIVES:
            self._record(value.operands, site, use, depth + 1)
            return
        if op is Op.VIEW:
            site = self._site(group, windowed(value.window, site.at))
            self._record(value.operands, site, site.use(use), depth + 1)
            return
        if op in _REDUCING:
            group.direction = group.direction or _direction(value)
            if op is not Op.RESULT:
                dense = is_dense(value)
                group.has_matmul |= dense
                group.reductions += 1
                group.origin = value.origin if op is Op.DOT else group.origin
                levels = frozenset([level + 1 for level in use.levels])
                is_small_dot = op is Op.DOT and not dense
                use = Use(use.loops, True, dense or use.in_matmul, is_small_dot, use.splits_reduction, levels)
        elif op is Op.GATHER:
            group.expects_runs |= value.window.sorted
            if value.size > _SMALL:
                use = use._replace(in_inner_loop=True)
        self._consumer = group, use, depth
        self._elements_of(group).define(value, site.at)

    def _store(self, value: Value, uses: Uses) -> None:
        self._fusion.stored.add(value)
        if value.size == 0:
            return
        if value.op is Op.CONCATENATE:
            self._store_parts(value)
            return
        group = self._multi_output_group(value, uses) or self._new_group(value, value.shape)
        group.outputs.append(Output(value, value))
        site = self._site(group, group.at)
        self._inline(value, site, site.use(Use(group.axes)), uses[site][1] if site in uses else 0)

    def _store_parts(self, value: Value) -> None:
        groups: dict[Shape, FusionGroup] = {}
        offsets = [0] * value.rank
        for part in value.operands:
            if part.shape not in groups or len(groups[part.shape].outputs) == _MAX_PARTS:
                groups[part.shape] = self._new_group(value, part.shape)
            self._write(groups[part.shape], Output(value, part, tuple(offsets)))
            offsets[value.axis] += part.shape[value.axis]

    def _multi_output_group(self, value: Value, uses: Uses) -> FusionGroup | None:
        """Multi-output fusion: a consumer or a sibling that can also write the value, and shares work."""
        first_use = max([self._materialised.get(value, 0), *[self._step_numbers[x.group] for x in uses]])
        steps = self._fusion.steps
        recent = steps[max(first_use + 1, len(steps) - _MAX_SIBLINGS) :]
        sharing: set[FusionGroup] | None = None
        for group in steps[first_use : first_use + 1] + recent:
            if not isinstance(group, FusionGroup) or group.special is not None or group.shape != value.shape:
                continue
            is_full = max(len(group.outputs), group.reductions) >= _MAX_OUTPUTS
            if is_full or group.position >= self._deadlines.get(value, math.inf):
                continue
            own = [site for site in uses if site.group is group]
            if group.direction and _direction(value) not in (None, group.direction):
                continue
            if (group.has_matmul or not own) and is_dense(self._epilogue_ends.get(value, value)):
                continue
            if len(own) == 1 and own[0].at == group.at:
                use, depth = uses[own[0]]
                if depth < _MAX_DEPTH and not use.in_reduction:
                    return group
            if not own and not group.has_matmul:
                sharing = self._readers_of_inputs(value) if sharing is None else sharing
                if group in sharing:
                    return group
        return None

    def _readers_of_inputs(self, value: Value) -> set[FusionGroup]:
        """The latest groups that read a large input of the value. There are none if it needs a matmul."""
        frontier, seen, groups = [value], {value}, set()
        for x in frontier:
            if x.op not in ELEMENTWISE_PRIMITIVES:
                if is_dense(x):
                    return set()
                if is_broadcast(x):
                    continue
            if x.size >= value.size or x.types:
                groups.update([site.group for site in islice(reversed(self._uses.get(x, {})), _MAX_READERS)])
            if len(frontier) < 4 * _MAX_DUPLICATES and can_inline(x):
                fresh = [y for y in x.operands if y not in seen and y.op is not Op.CONSTANT]
                frontier += fresh
                seen.update(fresh)
        return groups

    # The inlining rule.

    def _should_inline(self, value: Value, uses: Uses) -> bool:
        op, size = value.op, value.size
        if value.attribute is LAID_OUT:
            return False
        if op in _FREE or (op in VIEWS and is_broadcast(value)):
            return True
        deadline, trips = self._deadlines.get(value), 0
        in_matmul = in_inner_loop = in_several_passes = False
        for site, (use, depth) in uses.items():
            if depth > _MAX_DEPTH or (deadline is not None and site.group.position >= deadline):
                return False
            trips += use.trips
            in_matmul, in_inner_loop = in_matmul or use.in_matmul, in_inner_loop or use.in_inner_loop
            # Several loops would each compute it, as do those for the maximum and for its position.
            if len(use.levels) > 1 and any(axis.nesting for axis in site.axes):
                in_several_passes = True
        is_repeated = len(uses) == 1 and trips > size and use.in_reduction
        if is_repeated and op not in VIEWS and op is not Op.CONCATENATE and value in self._unpacking:
            return True
        in_windows = len(uses) == 1 and trips > 2 * size
        if (in_matmul or in_inner_loop or in_windows) and value in self._epilogue_ends:
            return False
        if op is Op.PAD and trips > size and len(uses) <= _MAX_DUPLICATES and _pads_whole_vectors(value):
            return True  # its operand is stored instead, by the kernel that computes it
        if op in ELEMENTWISE_PRIMITIVES:
            if trips <= size and len(uses) == 1 and not in_several_passes:
                return True
        elif _is_column(value):
            if any(use.in_reduction and use.trips > _MAX_DUPLICATES * size for use, _ in uses.values()):
                return False
            if len(uses) > 2 and _takes_a_line_each(value):
                return False
        if op in VIEWS:
            nested = [index for site in uses for index in site.at if not index.is_affine]
            return not nested or all(index.depth <= _MAX_NESTED_DIVISIONS for index in nested)
        is_read_twice = trips <= 2 * size and not in_matmul
        is_cheap = op not in _REDUCING and value in self._cheap and (self._cheap[value] or is_read_twice)
        if is_cheap and len(uses) <= _MAX_DUPLICATES:
            if op is Op.PAD and in_inner_loop and _pads_rows(value):
                # Past this, masking each load costs more than a copy.
                return trips <= _MAX_DUPLICATES * size
            if op is Op.CONCATENATE:
                return size > _SMALL and all(
                    site.at[value.axis].is_affine and not use.in_reduction for site, (use, _) in uses.items()
                )
            return trips <= size or not in_inner_loop or op in (Op.CONVERT, Op.GATHER, Op.PAD)
        if op in ELEMENTWISE and len(uses) == 1 and _is_under_thin_pad(value, site.group, site.at, trips):
            trips = size
        if op is Op.CONCATENATE or trips > size:
            return False
        if in_several_passes and inlined_cost(value, self._materialised) > _MAX_REPEATED_OPS:
            return False
        if len(uses) > 1:
            return len(uses) <= _MAX_DUPLICATES and 4 * trips <= size and op not in _REDUCING
        if is_dense(value):
            return _fits_as_epilogue(value, site.group, site.at, use)
        return op not in _REDUCING or _fits_as_reduction(value, site.group, use)


def _pads_rows(pad: Value) -> bool:
    last = max([d for d, size in enumerate(pad.shape) if size > 1], default=0)
    return any(pad.padding[last])


def _pads_whole_vectors(pad: Value) -> bool:
    """Whether it adds a border of long rows, such as pixels of many channels. One check then serves a row."""
    has_gaps = any(gap for _, _, gap in pad.padding)
    return pad.rank > 2 and pad.shape[-1] >= _MIN_CHANNELS and not any(pad.padding[-1]) and not has_gaps


def _is_column(value: Value) -> bool:
    """Whether it is a long slice that takes one element from each row of its source."""
    if value.size < _SHORT_REDUCTION or value.op not in (Op.VIEW, Op.GATHER):
        return False
    source = value.operands[0]
    last = max([d for d, size in enumerate(source.shape) if size > 1], default=0)
    return value.size < source.size and all(value.shape[d] == 1 for d, _ in value.window.terms[last])


def _takes_a_line_each(column: Value) -> bool:
    """Whether each element is in a cache line of its own, and the lines are too many to stay in L1."""
    source = column.operands[0]
    is_wide = source.op is not Op.VIEW and source.shape[-1] * source.dtype.size >= _LINE_BYTES
    return is_wide and column.size > _MAX_CACHED_LINES


def _is_under_thin_pad(value: Value, group: FusionGroup, at: Indices, trips: int) -> bool:
    """Whether the group computes each element once, and a few more in a halo that it then discards."""
    is_shifted = all(len(i.terms) <= 1 and i.is_affine and all(c == 1 for _, c in i.terms) for i in at)
    has_halo = is_shifted and any(i.low < 0 or i.high >= n for i, n in zip(at, value.shape, strict=True))
    return has_halo and trips == math.prod(group.shape) <= _MAX_HALO * value.size


def _fits_as_epilogue(value: Value, group: FusionGroup, at: tuple[Index, ...], use: Use) -> bool:
    """Epilogue fusion: whether the group reads each element of the matmul exactly once."""
    in_bounds = all(i.is_affine and i.low >= 0 and i.high < n for i, n in zip(at, value.shape, strict=True))
    one_to_one = math.prod(group.shape) == value.size and sum(len(i.axes) for i in at) == len(group.axes)
    plain = group.special is None and not group.has_matmul and not use.in_reduction
    is_whole = plain and in_bounds and one_to_one and len(use.loops) == len(group.axes)
    return is_whole and not _scatters_matmul(value, group, at)


def _scatters_matmul(dot: Value, group: FusionGroup, at: Indices) -> bool:
    """Whether the matmul's tiles would write only one element of each cache line of the group's output."""
    if not group.axes or group.axes[-1].extent < MIN_INTERLEAVED:
        return False
    batch = len(dot.dot_axes.batch)
    rows = batch + len(free_axes(dot.operands[0], dot.dot_axes, 0))
    along = [d for d, index in enumerate(at) if index.axis is group.axes[-1]]
    if not along or along[0] < batch:
        return bool(along)
    later = dot.shape[along[0] + 1 : rows if along[0] < rows else None]
    return dot.size > _SMALL and math.prod(later) >= MIN_INTERLEAVED


def _fits_as_reduction(value: Value, group: FusionGroup, use: Use) -> bool:
    """A long reduction must stay outermost, where it can be split over tasks, unless it reduces rows."""
    direction = _direction(value)
    if use.in_reduction and value.op is Op.DOT and value.size > _SMALL and _has_patches(value):
        return False  # a convolution's schedule needs its outputs as loops of their own
    if use.splits_reduction and _terms(value) > _MAX_RECOMPUTED_TERMS:
        return False
    if group.reductions >= _MAX_REDUCTIONS or use.in_matmul:
        return False
    if direction is None:
        return True
    if group.direction not in (None, direction):
        return False
    is_outermost = not use.in_reduction and math.prod(group.shape) == value.size and group.special is None
    return is_outermost or (value.size > 1 and direction == "rows")


def _has_patches(dot: Value) -> bool:
    lhs = dot.operands[0]
    return lhs.op is Op.VIEW and any(len(terms) > 1 for terms in lhs.window.terms) and is_broadcast(lhs)


def _terms(value: Value) -> int:
    """How many terms each element of a reduction or a matmul combines."""
    if value.op is Op.DOT:
        return matmul_sizes(value)[2]
    return value.operands[0].operands[0].size // value.size


def _direction(value: Value) -> str | None:
    """Whether a long reduction is a row or a column reduction of its largest operand. Otherwise None."""
    if value.op is Op.DOT:
        side = int(value.operands[1].size > value.operands[0].size)
        source, axes = value.operands[side], [pair[side] for pair in value.dot_axes.contracted]
    elif value.op is Op.RESULT:
        source, axes = value.operands[0].operands[0], list(value.operands[0].axes)
    else:
        return None
    if source.size <= _SMALL or math.prod(source.shape[d] for d in axes) <= _SHORT_REDUCTION:
        return None
    while source.op is Op.CONVERT:
        source = source.operands[0]
    terms = source.window.terms[-1:] if source.op is Op.VIEW else ()
    last = terms[0][-1][0] if terms and terms[0] else source.rank - 1
    return "rows" if last in axes or max(source.shape[max(axes) + 1 :], default=9) <= 1 else "columns"
