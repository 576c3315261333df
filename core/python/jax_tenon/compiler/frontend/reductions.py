"""Readers of reduce, reduce-window, select-and-scatter, sort and batch norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax_tenon.compiler.frontend.attributes import integers, optional, padding
from jax_tenon.compiler.frontend.reader import Scope, reads
from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph import bodies
from jax_tenon.compiler.graph.bodies import Body
from jax_tenon.compiler.graph.builder import emit, emit_tuple
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op, Sliding
from jax_tenon.compiler.graph.windows import fold_windows, scatter_to_taps, selected_taps


def _promote(operands: Sequence[Value], body: Body) -> list[Value]:
    """Converts the inputs and initial values to the combiner's types, which may be wider."""
    return list(map(a.convert, operands, [result.dtype for result in body.graph.results] * 2))


def _sliding(op: Any, rank: int) -> Sliding:
    def get(name: str) -> tuple[int, ...]:
        return integers(op, name, (1,) * rank)

    sizes, strides = get("window_dimensions"), get("window_strides")
    return Sliding(sizes, strides, padding(op, rank), get("base_dilations"), get("window_dilations"))


@reads("reduce")
def reduce(scope: Scope, op: Any, *operands: Value) -> list[Value]:
    body = scope.body(op.regions[0])
    values, count = _promote(operands, body), len(operands) // 2
    return bodies.fold(body, values[:count], values[count:], integers(op, "dimensions"))


@reads("reduce_window")
def reduce_window(scope: Scope, op: Any, *operands: Value) -> list[Value]:
    body = scope.body(op.regions[0])
    values, window = _promote(operands, body), _sliding(op, operands[0].rank)
    if body.fits_kernel:
        return emit_tuple(Op.REDUCE_WINDOW, values, scope.results(op), window, (body.graph,))
    return fold_windows(body, values, window, scope.result(op).shape)


@reads("select_and_scatter")
def select_and_scatter(scope: Scope, op: Any, x: Value, source: Value, initial: Value) -> Value:
    select, combine = map(scope.body, op.regions)
    (source, initial), window = _promote((source, initial), combine), _sliding(op, x.rank)
    if select.fits_kernel and combine.fits_kernel:
        regions = select.graph, combine.graph
        return emit(Op.SELECT_AND_SCATTER, (x, source, initial), *scope.result(op), window, regions)
    result = a.broadcast_to(initial, x.shape)
    if 0 in (x.size, source.size):
        return result
    return scatter_to_taps(combine, result, source, selected_taps(select, x, window, source.shape), window)


@reads("sort")
def sort(scope: Scope, op: Any, *operands: Value) -> list[Value]:
    given = optional(op, "dimension")
    axis = (-1 if given is None else given.value) % operands[0].rank
    return bodies.sort(scope.body(op.regions[0]), operands, axis)


class _Features:
    """Batch norm's reductions to, and broadcasts from, one statistic for each feature."""

    def __init__(self, op: Any, x: Value) -> None:
        self._axis, self._shape = op.attributes["feature_index"].value, x.shape
        self._epsilon = op.attributes["epsilon"].value
        self._count = x.size // max(1, x.shape[self._axis])

    def broadcast(self, statistic: Value) -> Value:
        return a.broadcast_in(statistic, self._shape, [self._axis])

    def sum(self, x: Value) -> Value:
        return a.reduce(Op.ADD, x, [d for d in range(x.rank) if d != self._axis])

    def mean(self, x: Value) -> Value:
        return self.sum(x) / self._count

    def deviation(self, variance: Value) -> Value:
        return self.broadcast(a.sqrt(variance + self._epsilon))

    def standardise(self, x: Value, mean: Value, variance: Value) -> Value:
        return (x - self.broadcast(mean)) / self.deviation(variance)


@reads("batch_norm_inference")
def batch_norm_inference(
    _scope: Scope, op: Any, x: Value, scale: Value, offset: Value, mean: Value, variance: Value
) -> Value:
    """batch_norm(x)  ->  (x - mean) / sqrt(variance + epsilon) * scale + offset."""
    features = _Features(op, x)
    return features.standardise(x, mean, variance) * features.broadcast(scale) + features.broadcast(offset)


@reads("batch_norm_training")
def batch_norm_training(scope: Scope, op: Any, x: Value, scale: Value, offset: Value) -> list[Value]:
    features = _Features(op, x)
    mean = features.mean(x)
    centred = x - features.broadcast(mean)
    variance = features.mean(centred * centred)
    return [batch_norm_inference(scope, op, x, scale, offset, mean, variance), mean, variance]


@reads("batch_norm_grad")
def batch_norm_grad(
    _scope: Scope, op: Any, x: Value, scale: Value, mean: Value, variance: Value, gradient: Value
) -> list[Value]:
    f = _Features(op, x)
    standard = f.standardise(x, mean, variance)
    residual = gradient - f.broadcast(f.mean(gradient)) - standard * f.broadcast(f.mean(gradient * standard))
    return [
        residual * f.broadcast(scale) / f.deviation(variance),
        f.sum(gradient * standard),
        f.sum(gradient),
    ]
