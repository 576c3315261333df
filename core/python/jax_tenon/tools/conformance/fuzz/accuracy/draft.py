"""A function under construction: its type, its size, its inputs and its source."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import TypeVar

import ml_dtypes
import numpy as np

from jax_tenon.tools.conformance.fuzz.accuracy.data import PATTERNS
from jax_tenon.tools.conformance.fuzz.program import Shape

T = TypeVar("T")

MIN_TERMS = 32
_SIDES = (1, 2, 2, 3, 4, 5, 8, 16, 17, 33, 64, 128, 300, 1024)
# All rise with x, so the terms of a gradient have one sign too.
_PROLOGUES = (
    "({0} * {0})",
    "({0} * {0})",
    "({0} + 0.5)",
    "(0.3 * {0})",
    "jnp.sqrt({0} + 1)",
    "jnp.exp({0} / 8)",
)
_EPILOGUES = ("({}) * 0.7", "({}) + 0.25", "jnp.sqrt({} + 1)")


@dataclass
class Input:
    name: str
    source: str  # `{}` stands for the shape, which a wrapper may extend at the front
    shape: Shape
    batchable: bool = True

    def line(self) -> str:
        return f"{self.name} = {self.source.format(self.shape)}"


@dataclass
class Draft:
    random: Random
    suffix: str  # tells its names from those of the program's other functions
    dtype: str  # what it computes in
    stored: str  # the type of its inputs
    length: int  # of its long reduction
    room: int  # how many times `length` its arrays may still grow
    differentiated: bool
    inputs: list[Input] = field(default_factory=list)
    body: list[str] = field(default_factory=list)  # of the innermost function, up to its `return`
    functions: list[str] = field(default_factory=list)
    smooth: list[Input] = field(default_factory=list)  # those with a well-conditioned gradient
    running: tuple[int, bool] | None = None  # as in `script.measure`
    vmappable: bool = True

    @property
    def is_narrow(self) -> bool:
        """Every rounding then counts, so the function is one bare reduction."""
        return np.dtype(self.dtype).itemsize < 4

    @property
    def is_complex(self) -> bool:
        return self.dtype.startswith("complex")

    @property
    def parameters(self) -> str:
        return ", ".join(x.name for x in self.inputs)

    @property
    def outermost(self) -> str:
        return f"f{len(self.functions) - 1}{self.suffix}"

    def one_of(self, *options: T) -> T:
        return self.random.choice(options)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def seed(self) -> int:
        return self.random.randrange(1000)

    def side(self, options: Sequence[int] = _SIDES) -> int:
        """The length of an axis that is not reduced. It takes up room."""
        n = self.one_of(*[n for n in options if n <= self.room] or [min(options)])
        self.room = max(self.room // n, 1)
        return n

    def awkward(self, n: int) -> int:
        """A length up to n: a power of two, a prime, a multiple of 8, or n."""
        if n < 8:
            return n
        primes = (p for p in range(n, 1, -1) if all(p % d for d in range(2, math.isqrt(p) + 1)))
        return self.one_of(1 << n.bit_length() - 1, next(primes), n // 8 * 8, n)

    def split(self, parts: int) -> list[int]:
        """Lengths whose product is nearly `length`."""
        cuts = sorted(self.random.random() for _ in range(parts - 1))
        shares = [b - a for a, b in itertools.pairwise([0, *cuts, 1])]
        lengths = [self.awkward(int(self.length**share)) for share in sorted(shares)[:-1]]
        lengths.append(self.awkward(self.length // math.prod(lengths)))
        return self.random.sample(lengths, parts)

    def add(self, source: str, shape: Sequence[int], batchable: bool = True) -> Input:
        self.inputs.append(Input("xyzw"[len(self.inputs)] + self.suffix, source, tuple(shape), batchable))
        return self.inputs[-1]

    def terms(
        self,
        shape: Sequence[int],
        axes: Sequence[int],
        patterns: Sequence[str] = PATTERNS,
        smooth: bool = True,
    ) -> str:
        """A new input, to be reduced along `axes`."""
        excess = 8 * self.length / float(ml_dtypes.finfo(self.dtype).max)
        shrink = f", shrink={2 ** math.ceil(math.log2(excess))}" if excess > 1 and not self.smooth else ""
        from_end = tuple(d % len(shape) - len(shape) for d in axes)
        how = f"{self.one_of(*patterns)!r}, jnp.{self.stored}, {{}}, axes={from_end}, seed={self.seed()}"
        x = self.add(f"terms({how}{shrink})", shape)
        self.smooth += [x] * smooth
        return x.name if self.stored == self.dtype else f"{x.name}.astype(jnp.{self.dtype})"

    def let(self, expression: str) -> str:
        self.body.append(f"t{len(self.body)} = {expression}")
        return f"t{len(self.body) - 1}"

    def prologue(self, x: str) -> str:
        return x if self.is_narrow or self.chance(0.5) else self.one_of(*_PROLOGUES).format(x)

    def epilogue(self, x: str) -> str:
        return x if self.is_narrow or self.chance(0.7) else self.one_of(*_EPILOGUES).format(x)

    def define(self, result: str) -> None:
        """Adds a function of all the inputs."""
        lines = [
            f"def f{len(self.functions)}{self.suffix}({self.parameters}):",
            *self.body,
            f"return {result}",
        ]
        self.functions.append("\n    ".join(lines))
        self.body = []
