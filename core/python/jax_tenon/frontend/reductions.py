"""Readers of reductions, windows, sorts and normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax_tenon.frontend.attributes import integers, optional, padding
from jax_tenon.frontend.reader import Scope, reads
from jax_tenon.graph import array as a
from jax_tenon.graph.builder import emit, emit_tuple
from jax_tenon.graph.ir import Graph, Value
from jax_tenon.graph.ops import Op, Sliding


def _promote(operands: Sequence[Value], region: Graph) -> list[Value]:
    """A combiner may work in wider types than its inputs have."""
    return list(map(a.convert, operands, [result.dtype for result in region.results] * 2))


def _sliding(op: Any, rank: int) -> Sliding:
    def get(name: str) -> tuple[int, ...]:
        return integers(op, name, (1,) * rank)

    sizes, strides = get("window_dimensions"), get("window_strides")
    return Sliding(sizes, strides, padding(op, rank), get("base_dilations"), get("window_dilations"))


@reads("reduce")
def reduce(scope: Scope, op: Any, *operands: Value) -> list[Value]:
    region = scope.closed_region(op.regions[0])
    values, count = _promote(operands, region), len(region.results)
    return a.fold(values[:count], values[count:], integers(op, "dimensions"), region)


@reads("reduce_window")
def reduce_window(scope: Scope, op: Any, *operands: Value) -> list[Value]:
    region = scope.closed_region(op.regions[0])
    window = _sliding(op, operands[0].rank)
    return emit_tuple(Op.REDUCE_WINDOW, _promote(operands, region), scope.results(op), window, (region,))


@reads("select_and_scatter")
def select_and_scatter(scope: Scope, op: Any, x: Value, source: Value, initial: Value) -> Value:
    regions = tuple(scope.closed_region(region) for region in op.regions)
    operands = x, *_promote((source, initial), regions[1])
    return emit(Op.SELECT_AND_SCATTER, operands, *scope.result(op), _sliding(op, x.rank), regions)


@reads("sort")
def sort(scope: Scope, op: Any, *operands: Value) -> list[Value]:
    given = optional(op, "dimension")
    axis = (-1 if given is None else given.value) % operands[0].rank
    return emit_tuple(Op.SORT, operands, scope.results(op), axis, (scope.closed_region(op.regions[0]),))


class _Features:
    """Moves between an array and its statistics for each feature."""

    def __init__(self, op: Any, x: Value) -> None:
        self._axis, self._shape = op.attributes["feature_index"].value, x.shape
        self._epsilon = op.attributes["epsilon"].value
        self._count = x.size // max(1, x.shape[self._axis])

    def spread(self, statistic: Value) -> Value:
        return a.broadcast_in(statistic, self._shape, [self._axis])

    def total(self, x: Value) -> Value:
        return a.reduce(Op.ADD, x, [d for d in range(x.rank) if d != self._axis])

    def mean(self, x: Value) -> Value:
        return self.total(x) / self._count

    def deviation(self, variance: Value) -> Value:
        return self.spread(a.sqrt(variance + self._epsilon))

    def standardise(self, x: Value, mean: Value, variance: Value) -> Value:
        return (x - self.spread(mean)) / self.deviation(variance)


@reads("batch_norm_inference")
def normalise(
    _scope: Scope, op: Any, x: Value, scale: Value, offset: Value, mean: Value, variance: Value
) -> Value:
    features = _Features(op, x)
    return features.standardise(x, mean, variance) * features.spread(scale) + features.spread(offset)


@reads("batch_norm_training")
def normalise_by_batch(scope: Scope, op: Any, x: Value, scale: Value, offset: Value) -> list[Value]:
    features = _Features(op, x)
    mean = features.mean(x)
    centred = x - features.spread(mean)
    variance = features.mean(centred * centred)
    return [normalise(scope, op, x, scale, offset, mean, variance), mean, variance]


@reads("batch_norm_grad")
def normalise_gradient(
    _scope: Scope, op: Any, x: Value, scale: Value, mean: Value, variance: Value, gradient: Value
) -> list[Value]:
    f = _Features(op, x)
    standard = f.standardise(x, mean, variance)
    residual = gradient - f.spread(f.mean(gradient)) - standard * f.spread(f.mean(gradient * standard))
    return [
        residual * f.spread(scale) / f.deviation(variance),
        f.total(gradient * standard),
        f.total(gradient),
    ]
