"""Offers a program's products and convolutions to the backend's libraries, before any is decomposed.

Each kind of pattern has one describer, which puts an op into that pattern's canonical form.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_tenon.graph import array as a
from jax_tenon.graph.builder import Builder, emit_tuple
from jax_tenon.graph.ir import Graph, Origin, Value
from jax_tenon.graph.ops import Call, Op, Pairs, TensorType
from jax_tenon.graph.rewrite import chain, copy_values, remake
from jax_tenon.graph.types import U8
from jax_tenon.kernel_library import Convolution, KernelLibrary, LibraryKernel, MatrixProduct, Pattern
from jax_tenon.passes.simplify import empty, views

_MOST_DEPTH_ORDERS = 24
_FOLDING = {op: views.RULES[op] for op in (Op.VIEW, Op.RESHAPE)}


class Described(NamedTuple):
    pattern: Pattern
    operands: tuple[Value, ...]  # with their elements in the pattern's order, under any shape
    flops: int


class Verdict(NamedTuple):
    library: str
    chosen: bool
    reason: str


class Offer(NamedTuple):
    """What the libraries said about one op, up to the first that claimed it."""

    pattern: Pattern
    origin: Origin
    verdicts: tuple[Verdict, ...]


class _Factor(NamedTuple):
    value: Value
    transposed: bool
    copied_bytes: int


def _source(x: Value) -> Value:
    """Looks through what leaves the elements in their order, since a kernel sees only memory."""
    while views.keeps_order(x) and (x.op is Op.VIEW or x.attribute is None):
        x = x.operands[0]
    return x


def _factor(x: Value, batch: list[int], rows: list[int], columns: list[int]) -> _Factor:
    plain = _source(a.transpose(x, batch + rows + columns))
    if plain.op is not Op.VIEW:
        return _Factor(plain, False, 0)
    swapped = _source(a.transpose(x, batch + columns + rows))
    if swapped.op is not Op.VIEW:
        return _Factor(swapped, True, 0)
    return _Factor(plain, False, x.size * x.dtype.size)


def _axes(pairs: Pairs, side: int) -> list[int]:
    return [pair[side] for pair in pairs]


def _extent(x: Value, axes: list[int]) -> int:
    return math.prod(x.shape[d] for d in axes)


def describe_product(value: Value) -> Described:
    (left, right), (batch, contracted) = value.operands, value.attribute
    rows, columns = a.free_axes(left, value.attribute, 0), a.free_axes(right, value.attribute, 1)
    # The contracted axes may be merged in any order, and some orders spare a copy.
    choices = (
        (
            _factor(left, _axes(batch, 0), rows, _axes(depth, 0)),
            _factor(right, _axes(batch, 1), _axes(depth, 1), columns),
        )
        for depth in itertools.islice(itertools.permutations(contracted), _MOST_DEPTH_ORDERS)
    )
    first, second = min(choices, key=lambda factors: sum(x.copied_bytes for x in factors))
    pattern = MatrixProduct(
        batch=_extent(left, _axes(batch, 0)),
        rows=_extent(left, rows),
        columns=_extent(right, columns),
        depth=_extent(left, _axes(contracted, 0)),
        left_type=left.dtype.name,
        right_type=right.dtype.name,
        result_type=value.dtype.name,
        left_transposed=first.transposed,
        right_transposed=second.transposed,
    )
    return Described(pattern, (first.value, second.value), 2 * value.size * pattern.depth)


def describe_convolution(value: Value) -> Described:
    (x, kernel), (window, feature_groups, batch_groups) = value.operands, value.attribute
    if batch_groups > 1:  # side by side, they are feature groups
        split = a.reshape(x, (batch_groups, value.shape[0], *x.shape[1:]))
        x = a.flatten(a.move_axis(split, 0, -2), x.rank - 1, x.rank + 1)
    pattern = Convolution(
        input_shape=x.shape,
        kernel_shape=kernel.shape,
        result_shape=value.shape,
        input_type=x.dtype.name,
        kernel_type=kernel.dtype.name,
        result_type=value.dtype.name,
        strides=tuple(window.strides),
        padding=tuple(window.padding),
        input_dilation=tuple(window.base_dilation),
        kernel_dilation=tuple(window.window_dilation),
        groups=feature_groups * batch_groups,
    )
    return Described(pattern, (_source(x), _source(kernel)), 2 * value.size * math.prod(kernel.shape[:-1]))


DESCRIBERS: dict[Op, Callable[[Value], Described]] = {
    Op.DOT: describe_product,
    Op.CONVOLUTION: describe_convolution,
}


def claim_library_kernels(graph: Graph, libraries: Sequence[KernelLibrary], offers: list[Offer]) -> Graph:
    """Replaces each op that a library claims by a call of its kernel, and adds to `offers`."""
    if not any(value.op in DESCRIBERS for value in graph.walk()):
        return graph
    return _Claims(libraries, offers).rewrite(graph)


class _Claims:
    def __init__(self, libraries: Sequence[KernelLibrary], offers: list[Offer]) -> None:
        self._libraries, self._offers = libraries, offers
        self._rules = chain(empty.RULES, _FOLDING, {op: [self._offer] for op in DESCRIBERS})
        self._answers: dict[Pattern, tuple[tuple[Verdict, ...], Call | None]] = {}

    def rewrite(self, graph: Graph) -> Graph:
        """Leaves out the regions of reductions and their kin, which run inside kernels."""
        with Builder(self._rules) as builder:
            copies: dict[Value, Any] = {p: builder.parameter(p.type) for p in graph.parameters}
            for value in graph.values:
                if value.op in (Op.WHILE, Op.CASE):
                    builder.origin = value.origin
                    regions = tuple(map(self.rewrite, value.regions))
                    copies[value] = remake(value, [copies[x] for x in value.operands], regions)
                else:
                    copy_values([value], copies)
            return builder.finish(copies[x] for x in graph.results)

    def _offer(self, value: Value) -> Value | None:
        if not all(x.size for x in value.operands):
            return None
        pattern, operands, flops = DESCRIBERS[value.op](value)
        if pattern not in self._answers:
            self._answers[pattern] = self._ask(pattern, flops)
        verdicts, call = self._answers[pattern]
        if verdicts:
            self._offers.append(Offer(pattern, value.origin, verdicts))
        if call is None or call.kernel is None:
            return None
        scratch = [TensorType(U8, (call.kernel.scratch_bytes,))] if call.kernel.scratch_bytes else []
        return emit_tuple(Op.CUSTOM_CALL, operands, [value.type, *scratch], call)[0]

    def _ask(self, pattern: Pattern, flops: int) -> tuple[tuple[Verdict, ...], Call | None]:
        verdicts = []
        for library in self._libraries:
            if (answer := library.claim(pattern)) is None:
                continue
            verdicts.append(Verdict(library.name, isinstance(answer, LibraryKernel), answer.reason))
            if isinstance(answer, LibraryKernel):
                call = Call(f"the library {library.name}", {}, (), (), (), (), kernel=answer, flops=flops)
                return tuple(verdicts), call
        return tuple(verdicts), None
