"""Adds steps to a program. The oracle runs each at once, so the values that a step will meet are known."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_tenon.tools.conformance import numpy_lax
from jax_tenon.tools.conformance.fuzz.data import NAMES, TYPE_NAMES, TYPES
from jax_tenon.tools.conformance.fuzz.program import Block, Program, Shape, Step, Type
from jax_tenon.tools.conformance.numpy_lax.exact import magnitude

_SHORT = (1, 2, 2, 3, 3, 4, 5)
_AROUND_VECTORS = (6, 7, 8, 9, 11, 12, 13, 15, 16, 17, 23, 24, 25, 31, 32, 33)
_AROUND_TILES = (47, 48, 49, 63, 64, 65, 96, 97, 100, 127, 128, 129, 193, 255, 256, 257, 300, 384, 511, 513)
_LONG = (769, 1023, 1024, 1025, 2053, 4096, 4099, 8191, 16385, 32771, 65536, 100003, 262147)
# The most elements in an array, and the lengths of axes to draw from.
_SCALES = (
    (60, [(0, 1, 1, 2, 3), _SHORT, _SHORT, _SHORT]),
    (200, [_SHORT, _SHORT, _AROUND_VECTORS, _SHORT]),
    (5_000, [_SHORT, _AROUND_VECTORS, _AROUND_VECTORS, _AROUND_TILES]),
    (40_000, [_SHORT, _AROUND_VECTORS, _AROUND_TILES, _AROUND_TILES]),
    (150_000, [_SHORT, _AROUND_VECTORS, _AROUND_TILES, _AROUND_TILES, _LONG]),
    (500_000, [_SHORT, _AROUND_VECTORS, _AROUND_TILES, _AROUND_TILES, _AROUND_TILES, _LONG]),
)


class UnsuitableError(Exception):
    """The chosen operands do not suit the chosen step."""


def require(condition: object) -> None:
    if not condition:
        raise UnsuitableError


@dataclass(frozen=True)
class Variable:
    name: str
    dtype: str
    shape: Shape

    def __repr__(self) -> str:
        return self.name

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> str:
        """b, i, u, f or c."""
        return {"i1": "b", "bf16": "f"}.get(self.dtype, self.dtype[0])


class Builder:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.program = Program()
        self.block = self.program.body
        self.visible: list[Variable] = []
        self.counters: list[Variable] = []  # of the enclosing loops
        self.repeats = 1  # how often the open block runs
        self.depth = 0
        self.max_elements, lengths = self.random.choice(_SCALES)
        # Few lengths and types in one program, so that its values often fit together.
        self.lengths = [self.random.choice(choices) for choices in lengths]
        if self.chance(0.15):  # loops over axes of equal length are the likeliest to be confused
            self.lengths = [max(n for n in (1, *self.lengths) if n * n <= self.max_elements)]
        self.dtypes = ["f32"] * 3 + self.random.choices(["f32", "f32", "i32", "bf16", *TYPES], k=2)
        if self.chance(0.3):
            self.dtypes = self.dtypes[3:]
        self._values: dict[str, Any] = {**NAMES, "lax": numpy_lax.lax}
        self._numbers = itertools.count()

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def one_of(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def some_of(self, items: Sequence[int], least: int = 0) -> Shape:
        require(len(items) >= least)
        return tuple(sorted(self.random.sample(items, self.random.randint(least, len(items)))))

    def permutation(self, rank: int) -> Shape:
        return tuple(self.random.sample(range(rank), rank))

    def length(self, most: float = math.inf) -> int:
        return self.random.choice([n for n in self.lengths if n <= most] or [1])

    def shape(self, rank: int | None = None) -> Shape:
        rank = self.one_of(0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 5) if rank is None else rank
        drawn = [tuple(self.length() for _ in range(rank)) for _ in range(self.one_of(1, 12, 12))]
        fitting = [shape for shape in drawn if math.prod(shape) <= self.max_elements]
        return max(fitting, key=math.prod, default=(1,) * rank)

    def name(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def evaluate(self, expression: str) -> Any:
        return eval(expression, self._values)

    def declare(self, name: str, value: Any) -> Variable:
        variable = Variable(name, TYPE_NAMES[value.dtype], value.shape)
        require(variable.size <= 2 * self.max_elements and variable.rank <= 8)
        self._values[name] = value
        self.program.types[name] = Type(variable.dtype, variable.shape)
        self.visible.append(variable)
        return variable

    def add(self, step: Step) -> list[Variable]:
        scratch = dict(self._values)
        exec("\n".join(step.lines({})), scratch)
        require(all(scratch[name].size <= 2 * self.max_elements for name in step.defined))
        self.block.steps.append(step)
        return [self.declare(name, scratch[name]) for name in step.defined]

    def call_many(self, count: int, function: str, *arguments: object) -> list[Variable]:
        names = ", ".join(self.name() for _ in range(count))
        return self.add(Step(f"({names},)", lax_call(function, *arguments)))

    def call(self, function: str, *arguments: object) -> Variable:
        return self.add(Step(self.name(), lax_call(function, *arguments)))[0]

    @contextmanager
    def inside(self, block: Block, repeats: int) -> Iterator[None]:
        saved = self.block, self.visible, self.counters, self.repeats, self.depth
        self.block, self.visible, self.counters = block, list(self.visible), list(self.counters)
        self.repeats, self.depth = self.repeats * max(repeats, 1), self.depth + 1
        try:
            yield
        finally:
            self.block, self.visible, self.counters, self.repeats, self.depth = saved

    def input(self, dtype: str, shape: Shape, low: int = -3, high: int = 3, maker: str = "whole") -> Variable:
        require(math.prod(shape) <= 2 * self.max_elements)
        name = self.name()
        low, high = (0, 1) if dtype == "i1" else (max(low, 0) if dtype[0] == "u" else low, high)
        source = f"{maker}({dtype}, {shape}, {low}, {high}, seed={name[1:]})"
        self.program.inputs[name] = source
        if self.chance(0.1):
            self.program.constants.add(name)
        return self.declare(name, self.evaluate(source))

    def pick(self, suits: Callable[[Variable], object] = lambda _: True) -> Variable:
        """Most often a recent value, so that steps form chains."""
        candidates = [x for x in self.visible if suits(x)]
        if not candidates or self.chance(0.04):
            fresh = self.input(self.random.choice(self.dtypes), self.shape())
            require(suits(fresh))
            return fresh
        if self.chance(0.3):
            return self.random.choices(candidates, [1 + math.sqrt(x.size) for x in candidates])[0]
        return candidates[-1 - min(int(self.random.expovariate(1.2)), len(candidates) - 1)]

    def operand(self, kinds: str = "biufc", min_rank: int = 0) -> Variable:
        return self.pick(lambda x: x.kind in kinds and x.rank >= min_rank)

    def scalar(self, dtype: str) -> str:
        return f"{dtype}({self.random.randint(0 if dtype[0] == 'u' else -3, 3)})"

    def small(self, x: Variable, most: int = 12) -> Variable:
        """The value, brought back to small numbers if it has grown."""
        if np.max(magnitude(self._values[x.name]), initial=0) <= most:
            return x
        return self.bounded(x)

    def bounded(self, x: Variable) -> Variable:
        if x.kind == "c":
            return self.call("complex", *(self.bounded(self.call(part, x)) for part in ("real", "imag")))
        if x.kind == "f" and self.chance(0.3):
            return self.call("clamp", f"{x.dtype}(-9)", x, f"{x.dtype}(9)")
        return x if x.kind == "b" else self.call("rem", x, f"{x.dtype}({self.one_of(5, 7, 8, 11)})")

    def converted(self, x: Variable, dtype: str) -> Variable:
        if x.kind == "c" and dtype[0] != "c":
            x = self.call(self.one_of("real", "imag"), x)
        if x.dtype == dtype:
            return x
        return self.call("convert_element_type", self.small(x, 100 if "16" in dtype else 1 << 20), dtype)

    def like(self, dtype: str, shape: Shape) -> Variable:
        """A value of this type, made from one that the program has if that can be done."""
        size = math.prod(shape)
        require(size <= 2 * self.max_elements)
        for x in self.random.sample(self.visible[-12:], min(len(self.visible), self.one_of(0, 3, 12, 12))):
            if x.shape == shape and (x.rank < 2 or self.chance(0.8)):
                return self.converted(x, dtype)
            if sorted(x.shape) == sorted(shape):
                order = list(self.permutation(x.rank))
                moved = [order.pop([x.shape[d] for d in order].index(n)) for n in shape]
                return self.converted(self.call("transpose", x, tuple(moved)), dtype)
            if x.size == size:
                return self.converted(self.call("reshape", x, shape), dtype)
            places = list(itertools.combinations(range(len(shape)), x.rank))
            places = [p for p in places if all(n in (1, shape[d]) for n, d in zip(x.shape, p))]
            if places and self.chance(0.4 if x.rank else 0.1):
                return self.call("broadcast_in_dim", self.converted(x, dtype), shape, self.one_of(*places))
            if x.rank == len(shape) and all(n >= m for n, m in zip(x.shape, shape)):
                starts = tuple(self.one_of(0, n - m, (n - m) // 2) for n, m in zip(x.shape, shape))
                limits = tuple(start + m for start, m in zip(starts, shape))
                return self.converted(self.call("slice", x, starts, limits), dtype)
        return self.input(dtype, shape)

    def position(self, extent: int) -> object:
        """A place along an axis, at times out of range."""
        if self.counters and self.chance(0.6):
            counter = self.random.choice(self.counters)
            step = self.one_of("add", "sub", "mul", None, None)
            return self.call(step, counter, f"i32({self.one_of(1, 2, 3)})") if step else counter
        if self.chance(0.4):
            return f"i32({self.random.randint(-1, extent)})"
        return self.like("i32", ()) if self.chance(0.3) else self.input("i32", (), -2, extent + 1)


def lax_call(function: str, *arguments: object) -> str:
    return f"lax.{function}({', '.join(map(str, arguments))})"
