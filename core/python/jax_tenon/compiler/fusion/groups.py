"""The stages that fusion has chosen, and how each becomes a loop nest."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_tenon.compiler.fusion.elements import Elements, Fetch, Indices, evaluate_region
from jax_tenon.compiler.graph.ir import Origin, Value
from jax_tenon.compiler.graph.ops import Op, Shape
from jax_tenon.compiler.graph.rounding import keeps_order
from jax_tenon.compiler.graph.types import BOOL, I32
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.expr import Access, Array, Form, Reduction
from jax_tenon.compiler.loops.index import Axis, Index
from jax_tenon.compiler.loops.stage import Ragged, Stage


class Output(NamedTuple):
    target: Hashable  # a stored value, or a key for one consumer's own copy
    source: Value
    offsets: Shape = ()  # of a part within a concatenation


@dataclass(eq=False)
class FusionGroup:
    """One loop nest over `shape`. It writes its outputs, or runs one SCATTER, SCAN or GROUPED_DOT."""

    position: int  # in the graph
    shape: Shape
    origin: Origin
    special: Value | None = None
    outputs: list[Output] = field(default_factory=list)
    has_matmul: bool = False
    reductions: int = 0
    direction: str | None = None  # of its long reductions, which should all walk memory the same way

    def __post_init__(self) -> None:
        self.all_axes = tuple(map(Axis, self.shape))
        self.axes = tuple(axis for axis in self.all_axes if axis.extent > 1)
        self.at: Indices = tuple(axis.index for axis in self.all_axes)

    def build(self, elements: Elements, fetch: Fetch, array_of: Callable[[Hashable], Array]) -> Stage:
        if self.special is not None:
            special = {Op.SCATTER: self._scatter, Op.SCAN: self._scan, Op.GROUPED_DOT: self._grouped_dot}
            return special[self.special.op](self.special, elements, fetch, array_of(self.special))
        stores = []
        for target, source, offsets in self.outputs:
            place = tuple(map(Index.__add__, self.at, offsets)) if offsets else self.at
            stores.append(e.store(Access(array_of(target), place), fetch(source, self.at)))
        return Stage(self.axes, tuple(stores), origin=self.origin)

    def _scatter(self, value: Value, elements: Elements, fetch: Fetch, array: Array) -> Stage:
        _, updates, keep, *starts = value.operands
        window = value.attribute
        access = Access(array, elements.locate(window, starts, self.at))
        new, kept = fetch(updates, self.at), fetch(keep, self.at)
        if value.regions:
            (new,) = evaluate_region(value.regions[0], [e.load(access), new])
        axes = self.all_axes
        ordered = frozenset(self.axes).difference(axes[d] for terms in window.terms for d, _ in terms)
        # Windows at different starts overlap, so threads may share out only axes that no start moves along.
        moved = {axes[d] for axis, _ in window.dynamic for d, _ in window.terms[axis]} if ordered else set()
        always = kept.op is Form.CONSTANT and kept.detail
        stores = (e.store(access, new),)
        return Stage(
            self.axes, stores, None if always else kept, ordered, ordered | moved, origin=self.origin
        )

    def _scan(self, value: Value, _elements: Elements, fetch: Fetch, array: Array) -> Stage:
        d, reverse, op, sequential = value.attribute
        at = (*self.at[:d], self.at[d] * -1 + (self.shape[d] - 1), *self.at[d + 1 :]) if reverse else self.at
        stores = (e.store(Access(array, at), fetch(value.operands[0], at)),)
        axis = self.all_axes[d]
        serial = frozenset([axis])
        ordered = serial if sequential or keeps_order(op, value.dtype) else frozenset()
        return Stage(self.axes, stores, None, ordered, serial, (axis, op), origin=self.origin)

    def _grouped_dot(self, value: Value, _elements: Elements, fetch: Fetch, array: Array) -> Stage:
        left, right, bounds = value.operands
        group, row, column = self.at
        depth = Axis(left.shape[1], 1)
        splits_sum = value.attribute
        factors = (
            fetch(left, (row, depth.index)),
            fetch(right, (group,) * (not splits_sum) + (depth.index, column)),
        )
        operands = e.constant(0, value.dtype), e.apply(Op.MUL, value.dtype, *factors)
        total = e.reduce(value.dtype, operands, Reduction((depth,), Op.ADD, dense=True))
        ragged = depth if splits_sum else self.all_axes[1]
        low, high = (e.position(e.lookup(fetch(bounds, (group + i,)), ragged.extent), I32) for i in (0, 1))
        keep = None
        if not splits_sum:
            ends = (
                e.apply(Op.LE, BOOL, low, e.position(row, I32)),
                e.apply(Op.LT, BOOL, e.position(row, I32), high),
            )
            keep = e.apply(Op.AND, BOOL, *ends)
        stores = (e.store(Access(array, self.at if splits_sum else (row, column)), total),)
        serial = frozenset([ragged])
        return Stage(
            self.axes, stores, keep, serial=serial, ragged=Ragged(ragged, low, high), origin=self.origin
        )
