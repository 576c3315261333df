"""Makes a whole program from a seed: one or more long reductions, each inside its wrappers."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jax_tenon.tools.conformance.fuzz.accuracy import wrappers
from jax_tenon.tools.conformance.fuzz.accuracy.draft import MIN_TERMS, Draft
from jax_tenon.tools.conformance.fuzz.accuracy.forms import FORMS, Form
from jax_tenon.tools.conformance.fuzz.program import as_tuple

MAX_TERMS = 1 << 26
MAX_FLOAT32_ERROR = 2e-5
_MAX_ROOMY_ELEMENTS = 1 << 21  # larger arrays get hardly more than their long axis
_MAX_ROOM_BEYOND_TERMS = 8

_FLOAT8 = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e4m3b11fnuz", "e4m3", "e3m4")
_NARROW = {"bfloat16": 7.0, "float16": 6.0, **{f"float8_{name}": 1.0 for name in _FLOAT8}}
_TYPES = {"float32": 62.0, "float64": 7.0, "complex64": 7.0, "complex128": 4.0, **_NARROW}
_COSTS = {"float64": 16, "complex64": 4, "complex128": 64}  # long double is slow
_ROUND_ONCE = (wrappers.vmap, wrappers.vmap, wrappers.stacking_scan, wrappers.cond, wrappers.grad)
_WRAPPERS = (*_ROUND_ONCE, wrappers.grad, wrappers.grad, wrappers.summing_scan, wrappers.fori_loop)


class Program(NamedTuple):
    title: str
    source: str  # defines `program` and `arguments`
    limits: list[float]  # of the relative error of each result
    trusts_stock: bool  # not for narrow results, which stock accumulates in their own type
    options: dict[str, Any]  # for `script.measure`


def generate(seed: int, max_terms: int = MAX_TERMS) -> Program:
    random = Random(seed)
    (stored,) = random.choices(list(_TYPES), list(_TYPES.values()))
    dtype = "float32" if stored in _NARROW and random.random() < 0.25 else stored
    count = 1 if dtype in _NARROW else random.choice((1, 1, 1, 1, 2, 2, 3))
    weights = [
        x.narrow_weight if dtype in _NARROW else x.weight * (x.takes_complex or "complex" not in dtype)
        for x in FORMS
    ]
    forms = random.choices(FORMS, weights, k=count)
    drafts = [
        _draft(random, form, f"_{i}" * (count > 1), dtype, stored, max_terms, share=count if i else 1)
        for i, form in enumerate(forms)
    ]
    results = [f"{d.outermost}({d.parameters})" for d in drafts]
    running = drafts[0].running
    if dtype not in _NARROW and random.random() < (0.6 if count > 1 else 0.3):
        results, running = [" + ".join(f"{x}.{random.choice(('sum', 'mean'))}()" for x in results)], None
    inputs = [x for d in drafts for x in d.inputs]
    names = ", ".join(x.name for x in inputs)
    parts = ["\n".join(x.line() for x in inputs), *(text for d in drafts for text in d.functions)]
    parts += [f"def program({names}):\n    return {as_tuple(results)}", f"arguments = [{names}]\n"]
    shard = random.randrange(len(inputs[0].shape)) if random.random() < 0.7 else None
    limit = _limit(dtype, drafts[0])
    return Program(
        f"{' and '.join(x.build.__name__ for x in forms)} in {dtype}",
        "\n\n\n".join(parts),
        [limit] * len(results),
        limit <= MAX_FLOAT32_ERROR,
        {name: value for name, value in (("shard", shard), ("running", running)) if value is not None},
    )


def _limit(dtype: str, d: Draft) -> float:
    """A narrow type gets a ULP: half for its one rounding, and half for its float32 accumulator."""
    eps = float(ml_dtypes.finfo(dtype).eps)
    if not d.is_narrow:
        return MAX_FLOAT32_ERROR * eps / float(np.finfo(np.float32).eps)
    return MAX_FLOAT32_ERROR if "preferred_element_type" in d.functions[0] and not d.differentiated else eps


def _draft(
    random: Random, form: Form, suffix: str, dtype: str, stored: str, max_terms: int, share: int
) -> Draft:
    kinds: list[Any] = random.choices(
        _ROUND_ONCE if dtype in _NARROW else _WRAPPERS, k=random.choice((0, 0, 0, 1, 1, 1, 2, 2, 3))
    )
    if dtype in _NARROW:  # the gradient of a batch would round once for each member
        kinds.sort(key=lambda kind: kind is not wrappers.grad)
    differentiated, unbatched = wrappers.grad in kinds, (wrappers.grad, wrappers.cond)
    cost = form.cost * share * _COSTS.get(dtype, 1) * (4 if differentiated else 1)
    elements = min(MAX_TERMS // cost, _MAX_ROOM_BEYOND_TERMS * max_terms)
    longest = min(max_terms, elements >> sum(kind not in unbatched for kind in kinds))
    length = round(2 ** random.uniform(math.log2(MIN_TERMS), math.log2(max(longest, MIN_TERMS))))
    room = min(elements // length, max(_MAX_ROOMY_ELEMENTS // cost // length, 4))
    d = Draft(random, suffix, dtype, stored, length, room, differentiated)
    steps: list[Callable[[Draft], None]] = [
        kind if kind in unbatched else partial(kind, size=d.side(wrappers.BATCH_SIZES)) for kind in kinds
    ]
    d.define(form.build(d))
    for step in steps:
        step(d)
    return d
