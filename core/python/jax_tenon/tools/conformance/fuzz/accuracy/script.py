"""What a generated script imports. Run by hand, such a script repeats its failure."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tenon.tools.conformance.fuzz.accuracy.data import factors, group_sizes, indices, terms
from jax_tenon.tools.conformance.fuzz.accuracy.error import Error, excess, worst
from jax_tenon.tools.conformance.fuzz.accuracy.oracle import evaluate
from jax_tenon.tools.conformance.fuzz.script import WrongAnswerError, require_type
from jax_tenon.tools.conformance.numpy_lax.exact import Array

__all__ = ["check", "factors", "group_sizes", "indices", "jax", "jnp", "lax", "terms"]


def check(
    program: Callable[..., Any], arguments: Sequence[Array], limits: Sequence[float], **how: Any
) -> None:
    if found := excess(measure(program, arguments, **how), limits):
        raise WrongAnswerError(found)


def measure(
    program: Callable[..., Any],
    arguments: Sequence[Array],
    shard: int | None = None,
    running: tuple[int, bool] | None = None,
) -> list[Error]:
    """Runs the program on the default backend.

    `shard` is an axis of the first argument, to split among the devices. `running` gives the axis and the
    `reverse` of the first result, if that is a running total of the first argument.
    """
    expected = evaluate(program, arguments)
    first = arguments[0] if shard is None else _sharded(arguments[0], shard)
    results = [np.asarray(x) for x in jax.jit(program)(first, *arguments[1:])]
    for number, (actual, (wanted, dtype)) in enumerate(zip(results, expected, strict=True)):
        require_type(f"result {number}", actual, dtype, wanted.shape)
    if running is not None:
        _require_monotonic(results[0], arguments[0], *running)
    return [worst(actual, wanted) for actual, (wanted, _) in zip(results, expected)]


def _sharded(x: Array, axis: int) -> Any:
    count = math.gcd(x.shape[axis], jax.device_count())
    if count == 1:
        return x
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:count]), ("i",))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*[None] * axis, "i")))


def _require_monotonic(totals: Array, addends: Array, axis: int, reverse: bool) -> None:
    totals, addends = (np.moveaxis(x, axis, 0)[:: -1 if reverse else 1] for x in (totals, addends))
    before, after = totals[:-1], totals[1:]
    faults = {"falls": after < before, "changes at a zero term": (addends[1:] == 0) & (after != before)}
    for fault, places in faults.items():
        if places.any():
            first = np.unravel_index(places.argmax(), places.shape)
            raise WrongAnswerError(
                f"the running total {fault} in {places.sum()} places, first after {first[0] + 1} terms, "
                f"from {before[first]!s} to {after[first]!s}"
            )
