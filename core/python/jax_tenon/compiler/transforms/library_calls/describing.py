"""What a describer is given, and what it gives back."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, TypeAlias

from jax_tenon.api.kernel_library import Pattern
from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.transforms.simplify import views


class Described(NamedTuple):
    pattern: Pattern
    operands: tuple[Value, ...]  # with their elements in the pattern's order, under any shape
    flops: int
    replaces: Value | None = None  # if it is not the value that the describer was given
    finish: Callable[[Value], Value] | None = None  # takes the result in the pattern's shape; else a reshape
    covers: Collection[Value] = ()  # what the describer must not put into another pattern


class Uses:
    """Who needs each value of a graph, and which values are in a kernel already."""

    def __init__(self, graph: Graph) -> None:
        self.users = graph.users()
        self.results = frozenset(graph.results)
        self.position = {value: n for n, value in enumerate(self.users)}
        self.covered: set[Value] = set()

    def only_within(self, value: Value, group: Collection[Value]) -> bool:
        return value not in self.results and all(user in group for user in self.users[value])


# Gives the forms that a value can be offered in, the best first. The graph's views are folded and its
# builder is open. What a describer builds is dropped unless a library claims it.
Describer: TypeAlias = Callable[[Value, Uses], Iterable[Described]]


def only_reshapes(x: Value) -> bool:
    return views.keeps_order(x) and (x.op is Op.VIEW or x.attribute is None)


def source(x: Value) -> Value:
    """Looks through what leaves the elements in their order, since a kernel sees only memory."""
    while only_reshapes(x):
        x = x.operands[0]
    return x


def repeats(x: Value, stride: int, count: int) -> bool:
    """Whether `x`, reshaped to [-1, count, stride], is known not to vary along the middle axis."""
    x = source(x)
    if count == 1 or x.splat is not None:
        return True
    if x.op is not Op.VIEW:
        return False
    varying = {axis for terms in x.window.terms for axis, _ in terms}
    return all(
        stride % math.prod(x.shape[d:]) == 0 or math.prod(x.shape[d + 1 :]) % (stride * count) == 0
        for d in varying
    )
