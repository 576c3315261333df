"""Synthetic inputs for kernels. Real ones are often mostly zeros, which would hide a wrong result."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_tenon.compiler.graph.types import DType
from jax_tenon.compiler.loops.expr import Array, Expr, Form, Lookup, post_order
from jax_tenon.compiler.loops.index import Compound, Index
from jax_tenon.compiler.loops.stage import Stage

# Floats are whole multiples of a power of two, so that most sums are exact in any order. Later kinds
# are for kernels in which the earlier end as NaN or infinity: roots, logarithms and exponentials.
_FLOATS = ((-8, 8, 2.0**-3), (1, 8, 2.0**-3), (-8, 8, 2.0**-7), (1, 8, 2.0**-9))
KINDS = range(len(_FLOATS))
_MAX_INTEGER = 7
_MIN_FINITE = 0.4  # a causal mask leaves half


class Use(NamedTuple):
    """The constraints on an integer array that a kernel uses as indices."""

    highest: int
    is_sorted: bool = False


def index_uses(stages: Iterable[Stage]) -> dict[Array, Use]:
    uses: dict[Array, Use] = {}
    for stage in stages:
        indices = [x.access.offset for x in stage.accesses]
        for lookup in (lookup for index in indices for lookup in _lookups(index)):
            for array in _integer_sources([lookup.expr]):
                uses[array] = min(uses.get(array, Use(lookup.high)), Use(lookup.high))
        if stage.ragged is not None:
            uses |= dict.fromkeys(_integer_sources(stage.ragged[1:]), Use(stage.ragged.axis.extent, True))
    return uses


def _lookups(index: Index) -> Iterable[Lookup]:
    for atom, _ in index.terms:
        if isinstance(atom, Lookup):
            yield atom
        elif isinstance(atom, Compound):
            yield from _lookups(atom.inner)


def _integer_sources(roots: Iterable[Expr]) -> list[Array]:
    return [x.access.array for x in post_order(roots) if x.op is Form.LOAD and x.dtype.is_integer]


def synthetic_array(dtype: DType, count: int, use: Use | None, kind: int, seed: int) -> NDArray[Any]:
    random = np.random.default_rng(seed)
    if dtype.is_complex:
        return synthetic_array(dtype.real, 2 * count, None, kind, seed).view(dtype.numpy)
    if dtype.is_float:
        low, high, step = _FLOATS[kind]
        return np.asarray(random.integers(low, high + 1, count, np.int8) * np.float32(step), dtype.numpy)
    if use is None:
        highest = min(_MAX_INTEGER, (1 << dtype.bits - dtype.is_signed) - 1)
        return random.integers(0, highest + 1, count, np.int8).astype(dtype.numpy)
    if use.is_sorted:  # uneven groups that fill their axis
        ends = np.cumsum(random.uniform(0.5, 1.5, count)) if count > 1 else np.ones(count)
        ends -= ends[0] * (count > 1)
        return np.asarray(np.round(ends / ends[-1] * use.highest), dtype.numpy)
    places = min(use.highest + 1, 1 << dtype.bits - dtype.is_signed)
    # Distinct if they can be, since a scatter may have been promised that.
    chosen = random.choice(places, count, replace=count > places) if count else np.zeros(0)
    return chosen.astype(dtype.numpy)


def has_enough_finite(results: Iterable[NDArray[Any]]) -> bool:
    """Whether enough of each result is finite for a comparison to show a fault."""
    with np.errstate(all="ignore"):
        return all(np.count_nonzero(np.isfinite(x)) >= _MIN_FINITE * x.size for x in results)
