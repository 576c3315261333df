"""How a loop nest is run. A schedule is plain data, and changes no result but a sum's rounding."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field

from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops.expr import Array, Expr
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.support.structs import NamedTuple, dataclass


class Split(NamedTuple):
    """One iteration handles `unroll` vectors of `lanes` points. Unrolling an outer loop also jams it."""

    lanes: int = 1
    unroll: int = 1
    multiple_accumulators: bool = False  # whether each unrolled copy of a reduction has its own
    spread: bool = False  # whether the copies are far apart, so that each reads a stream of its own
    peeled: bool = False  # loop peeling of the first and last steps keeps bounds checks out of the rest
    masked: bool = False  # a last vector that may not repeat points is shifted inwards, with those masked


@dataclass(frozen=True)
class Schedule:
    order: Sequence[Axis]  # the stage's axes and its reductions', outermost first
    splits: Mapping[Axis, Split] = field(default_factory=dict)
    # Loads to prefetch at each step of an axis, for addresses that depend on data.
    prefetches: Mapping[Axis, Sequence[Expr]] = field(default_factory=dict)
    # The prefetch distance of each vector load from an array that is streamed.
    prefetch_bytes: Mapping[Array, int] = field(default_factory=dict)
    prefetches_behind_math: bool = False  # whether only loops with a math function make those prefetches
    dot: Callable[[Value, Value, Value], Value] | None = None  # adds a `Form.DOT` to its accumulator

    def split(self, axis: Axis) -> Split:
        return self.splits.get(axis, Split())

    @property
    def is_straight(self) -> bool:
        """Whether no loop is left."""
        return all(axis.extent < 2 * self.split(axis).lanes * self.split(axis).unroll for axis in self.order)

    def __str__(self) -> str:
        loops = []
        for axis in self.order:
            changed = (x for x in self.split(axis)._asdict().items() if x[1] != Split._field_defaults[x[0]])
            words = [name if value is True else f"{name}={value}" for name, value in changed]
            words += ["prefetched"] * (axis in self.prefetches)
            loops.append(" ".join(["reduce" if axis.nesting else "for", str(axis.extent), *words]))
        prefetches = "".join(f"; prefetch {n} bytes" for n in self.prefetch_bytes.values())
        return "nest " + (" > ".join(loops) or "of one point") + prefetches
