"""How a stage is run. A schedule is plain data, and changes no result but a sum's rounding."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from jax_tenon.compiler.loops.expr import Expr
from jax_tenon.compiler.loops.index import Axis


class Split(NamedTuple):
    """One iteration handles `unroll` vectors of `lanes` points."""

    lanes: int = 1
    unroll: int = 1
    multiple_accumulators: bool = False  # whether each unrolled copy of a reduction has its own
    spread: bool = False  # whether the copies are far apart, so that each reads a stream of its own
    peeled: bool = (
        False  # loop peeling of the first and last steps, which keeps bounds checks out of the rest
    )


@dataclass
class Schedule:
    order: list[Axis]  # the stage's axes and its reductions', outermost first
    splits: dict[Axis, Split] = field(default_factory=dict)
    prefetches: dict[Axis, list[Expr]] = field(
        default_factory=dict
    )  # loads to prefetch at each step of an axis

    def split(self, axis: Axis) -> Split:
        return self.splits.get(axis, Split())

    @property
    def is_straight(self) -> bool:
        """Whether no loop is left."""
        return all(axis.extent < 2 * self.split(axis).lanes * self.split(axis).unroll for axis in self.order)
