"""Blocked summation in registers, for any combiner and any target.

Each block of a long loop starts a fresh accumulator, and ends by adding it to that of the level outside.
A reduction of n terms so has about log n levels, and its rounding error grows as slowly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from jax_tenon.compiler.graph.ops import Op, identity
from jax_tenon.compiler.graph.rounding import BLOCK_TERMS, OUTER_BLOCK_TERMS, rounds
from jax_tenon.compiler.graph.types import BOOL, DType
from jax_tenon.compiler.llvm.arithmetic import apply
from jax_tenon.compiler.llvm.function import Function, Variable
from jax_tenon.compiler.llvm.values import Value

# Combines earlier values with later ones.
Join: TypeAlias = Callable[[list[Value], list[Value]], list[Value]]


def plan_blocks(trips: Sequence[int], terms: int = 1, limit: int = BLOCK_TERMS) -> list[list[int]]:
    """For each loop of a nest, the trips in a block at each level, outermost first.

    One trip of the innermost loop adds `terms` to an accumulator, and the innermost level takes `limit`.
    """
    plan: list[list[int]] = []
    for count in reversed(trips):
        sizes, size = [], 1
        while terms * count > limit:
            blocks = -(-count // max(1, limit // terms))
            size *= -(-count // blocks)
            sizes.append(size)
            count, terms, limit = blocks, 1, OUTER_BLOCK_TERMS
        terms *= count
        plan.append(sizes[::-1])
    return plan[::-1]


class Accumulator:
    """An accumulator for a monoid. `get` and `set` reach the innermost open level."""

    def __init__(self, op: Op, start: Value, *, carried: bool = True) -> None:
        """One that is not loop-carried needs no variable, and cannot open blocks."""
        self._op, self._value, self._like = op, start, start
        # Each factor of a product adds its rounding error in any grouping, so blocks would gain nothing.
        self.rounds = rounds(op, start.dtype) and op is not Op.MUL
        self._levels = [Variable(start, exact=not self.rounds)] if carried else []

    @classmethod
    def empty(cls, f: Function, op: Op, dtype: DType, lanes: int = 1) -> Accumulator:
        return cls(op, f.constant(identity(op, dtype), dtype, lanes))

    def get(self) -> Value:
        return self._levels[-1].get() if self._levels else self._value

    def set(self, value: Value, terms: int = 1) -> None:
        self._value = value
        if self._levels:
            self._levels[-1].set(value, terms)

    def add(self, term: Value) -> None:
        self.set(apply(self._op, [self.get(), term], term.dtype))

    def prefix(self, last: Value) -> Value:
        """The inclusive prefix of a scan: every term so far, combined with `last`.

        Levels are joined from the inside, as the end of a block joins them. So a running total does not
        move when a block ends: it never falls without a negative term, and a zero leaves it unchanged.
        """
        for level in reversed(self._levels):
            last = apply(self._op, [level.get(), last], last.dtype)
        return last

    @contextmanager
    def block(self) -> Iterator[None]:
        like = self._like
        neutral = like.function.constant(identity(self._op, like.dtype), like.dtype, like.lanes)
        self._levels.append(Variable(neutral))
        yield
        self.add(self._levels.pop().get())


class FoldAccumulator:
    """An accumulator for any combiner. With no known identity, a block starts from its first element."""

    def __init__(self, join: Join, start: Sequence[Value], *, rounds: bool, empty: bool = False) -> None:
        """If it is `empty`, `start` gives only the types."""
        self._join, self._like, self.rounds = join, start, rounds
        self._levels = [self._level(start, empty)]

    def _level(self, start: Sequence[Value], empty: bool) -> tuple[list[Variable], Variable | None]:
        is_empty = Variable(start[0].function.constant(True, BOOL)) if empty else None
        return [Variable(x, exact=not self.rounds) for x in start], is_empty

    def get(self) -> list[Value]:
        return [variable.get() for variable in self._levels[-1][0]]

    def add(self, elements: list[Value]) -> None:
        variables, is_empty = self._levels[-1]
        values = self._join(self.get(), elements)
        if is_empty is not None:
            values = list(map(is_empty.get().select, elements, values))
            is_empty.set(False)
        for variable, value in zip(variables, values, strict=True):
            variable.set(value)

    @contextmanager
    def block(self) -> Iterator[None]:
        self._levels.append(self._level([x.like(0) for x in self._like], empty=True))
        yield
        values = self.get()
        self._levels.pop()
        self.add(values)


Accumulators: TypeAlias = Sequence[Accumulator | FoldAccumulator]


@contextmanager
def blocked_loop(
    accumulators: Accumulators, sizes: Sequence[int], begin: Value, end: Value, step: int, trips: int
) -> Iterator[Value]:
    """`Function.loop` of at most `trips` trips, strip-mined into blocks of the sizes from `plan_blocks`."""
    f, rounding = begin.function, [x for x in accumulators if x.rounds]
    with ExitStack() as stack:
        for level, size in enumerate(sizes if rounding else ()):
            if size >= trips and level:  # a short loop, such as a tail, needs one block at most
                continue
            if size < trips:
                span, count = size * step, -(-trips // size)
                is_even = end.number is not None and begin.number == 0 and end.number % span == 0
                begin = stack.enter_context(f.loop(begin, end, span, max_trips=count))
                end, trips = begin + (span if is_even else f.intrinsic("smin", end - begin, span)), size
            for accumulator in rounding:
                stack.enter_context(accumulator.block())
        yield begin if trips == 1 else stack.enter_context(f.loop(begin, end, step, max_trips=trips))
