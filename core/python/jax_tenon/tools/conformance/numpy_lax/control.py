"""Loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from jax_tenon.tools.conformance.numpy_lax.exact import AmbiguousError, Array, provides

Body: TypeAlias = Callable[..., Any]

_MAX_TRIPS = 100  # shrinking can make a loop endless


@provides
def fori_loop(low: Array, high: Array, body: Body, state: Any) -> Any:
    def step(counted: Any) -> Any:
        return counted[0] + 1, body(*counted)

    return while_loop(lambda counted: counted[0] < high, step, (np.int32(low), state))[1]


@provides
def while_loop(condition: Body, body: Body, state: Any) -> Any:
    for _ in range(_MAX_TRIPS):
        if not condition(state):
            return state
        state = body(state)
    raise AmbiguousError("the loop may never end")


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
