"""A loop nest before it is scheduled."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import Any

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.loops.block import Item
from jax_tenon.compiler.loops.expr import Access, Array, Expr, Fourier, Reduction, Sorting, post_order
from jax_tenon.compiler.loops.index import Axis, Index
from jax_tenon.compiler.loops.substitution import Substitution
from jax_tenon.support.structs import NamedTuple, dataclass


class Ragged(NamedTuple):
    """Only the part of an axis from `low` up to `high` takes part in a grouped matmul, or in a segment."""

    axis: Axis
    low: Expr
    high: Expr


@dataclass(eq=False)
class Stage(Item):
    """Runs the stores at every point of the axes, in any order unless it says otherwise."""

    axes: tuple[Axis, ...]
    stores: tuple[Expr, ...]
    predicate: Expr | None = None  # points where this is false are skipped
    ordered: frozenset[Axis] = frozenset()  # run in order, as each step may need the last one's store
    serial: frozenset[Axis] = frozenset()  # must not be parallelised
    scan: tuple[Axis, Op] | None = None  # stores the running fold of the value along this axis
    ragged: Ragged | None = None
    repeats: int = 1  # how often the loops around it are expected to run it
    expects_runs: bool = False  # whether neighbouring points are likely to gather neighbouring elements
    cold_bytes: int = 0  # of what it reads, those that are unlikely to be in any cache
    nodes: list[Expr] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        """Derives all that is not a field, so it also serves a copy whose fields have changed."""
        self.nodes = post_order(self.roots)
        self.accesses: list[Expr] = []
        self.reductions: list[Expr] = []  # inner ones first
        self.matmul: Expr | None = None
        self.loop_axes = frozenset(self.axes)
        written = {x.access.array: None for x in self.stores}
        loaded: dict[Array, None] = {}
        for x in self.nodes:
            detail = x.detail
            if detail is None:
                continue
            if type(detail) is Access:
                self.accesses.append(x)
                if detail.array not in written:
                    loaded[detail.array] = None
            elif type(detail) is Reduction:
                self.reductions.append(x)
                self.loop_axes = self.loop_axes.union(detail.axes)
                self.matmul = self.matmul or (x if detail.dense else None)
        self.writes, self.reads = list(written), list(loaded)
        value = self.stores[0].operands[0]
        self.sort = value if type(value.detail) is Sorting else None
        self.dft = value if type(value.detail) is Fourier else None
        # Axes with a role of their own, which are never merged with another.
        self.fixed_axes = self.ordered | self.serial
        if self.scan or self.ragged:
            self.fixed_axes = self.fixed_axes.union(role[0] for role in (self.scan, self.ragged) if role)
        self.points = math.prod([axis.extent for axis in self.axes])
        self._trips: dict[frozenset[Axis], int] = {}

    @property
    def roots(self) -> list[Expr]:
        roots = list(self.stores)
        if self.predicate:
            roots.append(self.predicate)
        if self.ragged:
            roots += self.ragged.low, self.ragged.high
        return roots

    @property
    def routine_axes(self) -> tuple[Axis, ...]:
        """Those along which a sort or a DFT takes a whole row at each point. Any other stage has none."""
        if self.dft:
            return tuple(dict.fromkeys(axis for x in self.stores for axis in x.operands[0].fourier.along))
        return (self.sort.sorting.along,) if self.sort else ()

    @property
    def flops(self) -> int:
        arithmetic = [x.axes for x in self.nodes if x.dtype.is_float and type(x.op) is Op]
        arithmetic += [x.axes.union(x.reduction.axes) for x in self.reductions]
        total = sum(map(self.trips, arithmetic))
        # The groups partition the ragged axis.
        return total // self.trips(self.ragged.low.axes) if self.ragged else total

    def trips(self, axes: frozenset[Axis]) -> int:
        trips = self._trips.get(axes)
        if trips is None:
            trips = self._trips[axes] = math.prod([axis.extent for axis in axes & self.loop_axes])
        return trips

    def with_stores(self, stores: Iterable[Expr]) -> Stage:
        """A plain nest over the same axes, which does a part of this one's work."""
        stage = Stage(self.axes, tuple(stores), origin=self.origin, fused=self.fused)
        stage.repeats, stage.hotness = self.repeats, self.hotness
        return stage

    def substituted(
        self,
        indices: Mapping[Axis, Index] | None = None,
        axes: Mapping[Axis, tuple[Axis, ...]] | None = None,
        **more: Any,
    ) -> Stage:
        """The stage with axes replaced by indices, which run over the new `axes` in their place."""
        renamed = {old: tuple([x for x in new if x.extent > 1]) for old, new in axes.items()} if axes else {}
        roots = Substitution(indices, rebind=renamed, **more).of_all(self.nodes, self.roots)
        stage = object.__new__(Stage)  # `dataclasses.replace` would take longer than most substitutions
        vars(stage).update(vars(self))
        if self.ragged:
            stage.ragged, roots = Ragged(self.ragged.axis, *roots[-2:]), roots[:-2]
        if self.predicate:
            stage.predicate = roots.pop()
        stage.stores = tuple(roots)
        if renamed:
            stage.axes = _renamed(self.axes, renamed)
            if self.fixed_axes:
                stage.ordered = frozenset(_renamed(self.ordered, renamed))
                stage.serial = frozenset(_renamed(self.serial, renamed))
        stage.__post_init__()
        return stage

    def may_overwrite(self, written: Array, read: Array) -> bool:
        """True if each element is read only by the iteration that then writes over it."""
        places = [x.access for x in self.stores if x.access.array is written]
        if self.dft:  # it loads a whole signal before it stores any of it
            loads = [x.access for x in self.accesses if x.access.array is read]
            return len(places) == len(loads) == 1 and places[0].offset == loads[0].offset
        if (
            len(places) > 1
            or written.dtype.size != read.dtype.size
            or self.points != written.size
            or self.sort
        ):
            return False
        loads = [x.access for x in self.accesses if x.access.array is read]
        return all(x.offset == places[0].offset and not x.flattened().checks for x in loads)


def _renamed(axes: Iterable[Axis], names: Mapping[Axis, tuple[Axis, ...]]) -> tuple[Axis, ...]:
    return tuple([new for axis in axes for new in names.get(axis, (axis,))])
