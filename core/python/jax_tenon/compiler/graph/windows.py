"""Reduce-window and select-and-scatter, through an overlapping view of the padded array (im2col).

A tap is one position within a window.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph import bodies
from jax_tenon.compiler.graph.bodies import Body
from jax_tenon.compiler.graph.ir import Operand, Value
from jax_tenon.compiler.graph.ops import Shape, Sliding, TensorType, Window
from jax_tenon.compiler.graph.types import BOOL, I32


def windows(x: Value, filler: Operand, sliding: Sliding, counts: Shape) -> Value:
    """Every window of `x`, with shape (*counts, *sliding.sizes)."""
    config = [
        (low, high, gap - 1) for (low, high), gap in zip(sliding.padding, sliding.base_dilation, strict=True)
    ]
    terms = tuple(((d, sliding.strides[d]), (x.rank + d, sliding.window_dilation[d])) for d in range(x.rank))
    return a.view(a.pad(x, filler, config), (*counts, *sliding.sizes), Window((0,) * x.rank, terms))


def fold_windows(body: Body, operands: Sequence[Value], sliding: Sliding, counts: Shape) -> list[Value]:
    """reduce_window(xs, initial)  ->  reduce(windows(xs), initial). `operands` is (*xs, *initial)."""
    arrays, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    seen = [windows(x, filler, sliding, counts) for x, filler in zip(arrays, initial, strict=True)]
    return bodies.fold(body, seen, initial, range(len(counts), 2 * len(counts)))


def selected_taps(select: Body, x: Value, sliding: Sliding, counts: Shape) -> Value:
    """The select half: for each window the row-major index of the chosen tap, or -1 if all are padding."""
    numbers = a.reshape(a.iota([math.prod(sliding.sizes)], 0), sliding.sizes)
    inside = windows(a.full(x.shape, True, BOOL), False, sliding, counts)

    def better(
        prefers: Callable[..., list[Value]], best: Value, best_tap: Value, new: Value, new_tap: Value
    ) -> list[Value]:
        stays = (new_tap < 0) | ((best_tap >= 0) & prefers(best, new)[0])
        return [a.where(stays, best, new), a.where(stays, best_tap, new_tap)]

    body = bodies.derive(select, better, [TensorType(x.dtype, ()), TensorType(I32, ())] * 2)
    inputs = windows(x, 0, sliding, counts), a.where(inside, numbers, -1)
    initial = a.full((), 0, x.dtype), a.full((), -1, I32)
    return bodies.fold(body, inputs, initial, range(x.rank, 2 * x.rank))[1]


def scatter_to_taps(combine: Body, result: Value, source: Value, chosen: Value, w: Sliding) -> Value:
    """The scatter half: combines each element of `source` into `result` at its window's chosen tap."""
    starts = [
        a.iota(source.shape, d) * w.strides[d]
        - w.padding[d][0]
        + chosen / math.prod(w.sizes[d + 1 :]) % w.sizes[d]
        for d in range(source.rank)
    ]
    limits = tuple((d, n - 1) for d, n in enumerate(result.shape))
    window = Window((0,) * source.rank, ((),) * source.rank, limits)
    return bodies.scatter(combine, [result], [source], [chosen >= 0, *starts], window)[0]
