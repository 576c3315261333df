"""Loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from jax_tenon.conformance.numpy_lax.exact import Array, provides

Body: TypeAlias = Callable[..., Any]


@provides
def fori_loop(low: Array, high: Array, body: Body, state: Any) -> Any:
    for i in range(int(low), int(high)):
        state = body(np.int32(i), state)
    return state


@provides
def while_loop(condition: Body, body: Body, state: Any) -> Any:
    while condition(state):
        state = body(state)
    return state


@provides
def scan(body: Body, state: Any, xs: Array, reverse: bool = False, unroll: int = 1) -> Any:
    direction, outputs = -1 if reverse else 1, []
    for x in xs[::direction]:
        state, output = body(state, x)
        outputs.append(output)
    return state, tuple(np.stack(column[::direction]) for column in zip(*outputs))


@provides
def cond(predicate: Array, if_true: Body, if_false: Body, state: Any) -> Any:
    return if_true(state) if predicate else if_false(state)


@provides
def switch(index: Array, branches: Sequence[Body], state: Any) -> Any:
    return branches[min(max(int(index), 0), len(branches) - 1)](state)
