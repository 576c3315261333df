"""Runs a kernel that JAX can compile, such as one in Pallas."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from jax_tenon.tools.autotune.kernels.inputs import Arrays, check_untouched
from jax_tenon.tools.autotune.kernels.runner import Runner


class Traced:
    def __init__(self, function: Callable[..., Any], inputs: Arrays) -> None:
        self.program = jax.jit(function).trace(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs))
        steps = list(_equations(self.program.jaxpr.jaxpr))
        self.interpreter = "Pallas's interpreter" if any(x.params.get("interpret") for x in steps) else None
        self.calls_host = any("callback" in x.primitive.name for x in steps)


class Jitted(Runner):
    def __init__(self, traced: Traced, inputs: Arrays) -> None:
        self._compiled = traced.program.lower().compile()
        self._inputs = on_device(inputs)

    def run(self, inputs: Arrays) -> tuple[Arrays, str | None]:
        given = on_device(inputs)
        results = [np.array(x) for x in jax.tree.leaves(self._compiled(*given))]
        return results, check_untouched([np.asarray(x) for x in given], inputs)

    def time(self, runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            # A device may overlap runs that do not depend on each other, so each is awaited.
            jax.block_until_ready(self._compiled(*self._inputs))
        return time.perf_counter() - start


def on_device(arrays: Arrays) -> list[jax.Array]:
    """Puts copies on the device, since a CPU device's array may alias the host's memory."""
    placed: list[jax.Array] = jax.block_until_ready([jax.device_put(x.copy()) for x in arrays])
    return placed


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)
