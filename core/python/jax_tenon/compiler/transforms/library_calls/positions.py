"""Follows one element of an array back through views and reshapes, as sums of counters."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op, Shape, Window


class Counter:
    """A number from 0 up to `size`. A reshape may split it into a major and a minor part."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.parts: tuple[Counter, ...] = ()


def digits(counters: Iterable[Counter]) -> list[Counter]:
    """The parts that are not split, major first, without those that are always 0."""
    return [d for c in counters for d in (digits(c.parts) if c.parts else [c] * (c.size > 1))]


def extent(counters: Iterable[Counter]) -> int:
    return math.prod(counter.size for counter in counters)


class Sum(NamedTuple):
    """`offset`, plus each counter times its step."""

    terms: tuple[tuple[Counter, int], ...] = ()
    offset: int = 0

    @property
    def steps(self) -> dict[Counter, int]:
        """By digit, so it holds only until a counter is split."""
        steps: dict[Counter, int] = {}
        for counter, step in self.terms:
            for digit in reversed(digits([counter])):
                steps[digit] = steps.get(digit, 0) + step
                step *= digit.size
        return {digit: step for digit, step in steps.items() if step}

    @property
    def span(self) -> tuple[int, int]:
        reach = [step * (digit.size - 1) for digit, step in self.steps.items()]
        return self.offset + sum(min(r, 0) for r in reach), self.offset + sum(max(r, 0) for r in reach)


def weighted(parts: Iterable[tuple[Sum, int]], offset: int = 0) -> Sum:
    terms: list[tuple[Counter, int]] = []
    for part, weight in parts:
        terms += [(counter, step * weight) for counter, step in part.terms]
        offset += part.offset * weight
    return Sum(tuple(terms), offset)


def number(counters: Sequence[Counter]) -> Sum:
    """The number whose digits they are, major first."""
    return Sum(tuple((counter, extent(counters[n + 1 :])) for n, counter in enumerate(counters)))


class Element(NamedTuple):
    value: Value
    position: tuple[Sum, ...]

    @property
    def flat(self) -> Sum:
        shape = self.value.shape
        return weighted((along, math.prod(shape[d + 1 :])) for d, along in enumerate(self.position))

    def operand(self, n: int) -> Element:
        """Of an elementwise value."""
        return Element(self.value.operands[n], self.position)

    def unmoved(self) -> Element | None:
        """The same element in the operand of a view or a reshape, if sums can say where it is."""
        value = self.value
        if value.op is Op.VIEW:
            axes = zip(value.window.terms, value.window.offsets, strict=True)
            position = (weighted(((self.position[d], s) for d, s in terms), start) for terms, start in axes)
            return Element(value.operands[0], tuple(position))
        if value.op is Op.RESHAPE and value.attribute is None:
            found = _unravel(self.flat, value.operands[0].shape)
            return None if found is None else Element(value.operands[0], found)
        return None

    def gathered(self, counters: Sequence[Counter]) -> Value:
        """The array of this element, with an axis for each digit. No other digit may move it."""
        axes = digits(counters)
        terms = tuple(tuple((axes.index(d), s) for d, s in along.steps.items()) for along in self.position)
        offsets = tuple(along.offset for along in self.position)
        return a.view(self.value, [axis.size for axis in axes], Window(offsets, terms))


def _unravel(flat: Sum, shape: Shape) -> tuple[Sum, ...] | None:
    position = []
    for size in reversed(shape):
        for digit, step in flat.steps.items():
            if 0 < step < size < step * digit.size and size % step == 0 and digit.size % (size // step) == 0:
                digit.parts = Counter(digit.size // (size // step)), Counter(size // step)
        steps = flat.steps.items()
        along = Sum(tuple((digit, step) for digit, step in steps if step % size), flat.offset % size)
        if along.span[0] < 0 or along.span[1] >= size:  # it carries into the next axis
            return None
        position.append(along)
        flat = Sum(tuple((d, step // size) for d, step in steps if step % size == 0), flat.offset // size)
    return tuple(reversed(position))


def sweep(flat: Sum, moving: Collection[Counter]) -> tuple[int, dict[Counter, int], list[tuple[int, int]]]:
    """A form that is equal only for sums that take the same values as their `moving` digits run."""
    steps = flat.steps
    runs: list[tuple[int, int]] = []
    for step, size in sorted((steps.pop(digit, 0), digit.size) for digit in moving):
        if runs and step == math.prod(runs[-1]):
            runs[-1] = runs[-1][0], runs[-1][1] * size
        else:
            runs.append((step, size))
    return flat.offset, steps, runs
