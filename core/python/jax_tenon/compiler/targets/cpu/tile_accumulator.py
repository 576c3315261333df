"""Blocked summation in memory, for a tile that is too large for registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

from jax_tenon.compiler.graph.ops import Op, identity
from jax_tenon.compiler.graph.rounding import BLOCK_TERMS, MAX_RUN, OUTER_BLOCK_TERMS, rounds
from jax_tenon.compiler.graph.types import I64, DType
from jax_tenon.compiler.llvm.function import Variable
from jax_tenon.compiler.llvm.runs import Run
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.accumulators import plan_blocks
from jax_tenon.compiler.loops.expr import Access, Array, Expr
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.targets.cpu.blocking import Span, counters, starts, volume, whole
from jax_tenon.compiler.targets.cpu.context import Context, flat, nest_of


def flush_periods(op: Op, dtype: DType, steps: int, terms: int) -> list[int]:
    """After how many steps each level moves to the next, if a step adds the sum of `terms` terms."""
    limit = BLOCK_TERMS if terms <= OUTER_BLOCK_TERMS else OUTER_BLOCK_TERMS
    return plan_blocks([steps], limit=limit)[0][::-1] if rounds(op, dtype) else []


class TileAccumulator:
    """A tile of an array, which is added to `steps` times. By default it is the whole array.

    Every so many steps they are flushed to a tile in scratch memory, and that likewise to another.
    """

    def __init__(
        self, context: Context, op: Op, array: Array, steps: int, terms: int, box: Sequence[Span] = ()
    ) -> None:
        self._context, self._op, self._array = context, op, array
        self._periods = flush_periods(op, array.dtype, steps, terms)
        # Each level takes the steps of its period, in lots of the period of the level inside it.
        assert all(outer <= MAX_RUN * inner for inner, outer in pairwise([1, *self._periods]))
        self._run = Run(context.function.trips, MAX_RUN * max(self._periods, default=1))
        self._rounds = rounds(op, array.dtype)
        box = box or whole([Axis(n) for n in array.shape])
        self._axes, element = counters(box)
        self._neutral = e.constant(identity(op, array.dtype), array.dtype)
        outer = [flat(context.local(Array(array.dtype, (volume(box),))), element) for _ in self._periods]
        self._levels = [Access(array, tuple(starts(box, self._axes).values())), *outer]
        if outer:
            self._count = Variable(context.function.constant(0, I64))
            self._store([e.store(level, self._neutral) for level in self._levels[1:]])

    def fill(self, value: Expr) -> None:
        self._store([e.store(self._levels[0], value)])

    @contextmanager
    def step(self) -> Iterator[None]:
        """Only inside this may a nest add to the elements, and then once."""
        accumulating = self._context.evaluator.accumulating
        self._run.add(self._rounds)
        accumulating.add(self._array)
        yield
        accumulating.remove(self._array)
        if not self._periods:
            return
        count = self._count.get() + 1
        self._count.set(count)
        for period, (inner, outer) in zip(self._periods, pairwise(self._levels), strict=True):
            with self._context.function.when((count % period).eq(0), likely=False):
                self._store(
                    [e.store(outer, self._joined(outer, e.load(inner))), e.store(inner, self._neutral)]
                )

    def finish(self) -> None:
        """Leaves the whole result in the array."""
        if self._periods:
            total = e.load(self._levels[0])
            for level in self._levels[1:]:
                total = self._joined(level, total)
            self._store([e.store(self._levels[0], total)])

    def _joined(self, level: Access, later: Expr) -> Expr:
        return e.apply(self._op, later.dtype, e.load(level), later)

    def _store(self, stores: list[Expr]) -> None:
        self._context.nest(nest_of(self._axes, stores), may_repeat=False)
