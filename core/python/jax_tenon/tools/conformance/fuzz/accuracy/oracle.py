"""Evaluates a program's jaxpr with NumPy: in long double for float64, and in float64 for narrower types.

Tracing has by then turned `grad` and `vmap` into primitives. No backend computes anything.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.extend.core import Literal

from jax_tenon.tools.conformance.fuzz.accuracy.primitives import PRIMITIVES
from jax_tenon.tools.conformance.numpy_lax.exact import Array
from jax_tenon.tools.conformance.numpy_lax.reductions import reduce

_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr", "closed_call": "call_jaxpr"}


class OutOfRangeError(Exception):
    """A value overflows its type in the program, or nearly, so that no answer is the right one."""


def evaluate(program: Callable[..., Any], arguments: Sequence[Array]) -> list[tuple[Array, Any]]:
    """Each result, with the type that it has in the program."""
    traced = jax.make_jaxpr(program)(*arguments)
    with np.errstate(all="ignore"):
        return list(zip(_run(traced, *arguments), (x.dtype for x in traced.out_avals)))


def widened(x: Array, dtype: Any) -> Array:
    """In the oracle's type for `dtype`."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return np.asarray(x, dtype)
    real = np.longdouble if ml_dtypes.finfo(dtype).bits == 64 else np.float64
    if np.dtype(dtype).kind == "c":
        return np.asarray(x, np.result_type(real, np.complex64))
    return np.asarray(np.real(x), real)


def _run(closed: Any, *arguments: Array) -> list[Array]:
    jaxpr = getattr(closed, "jaxpr", closed)
    inputs = zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(closed, "consts", ()), *arguments), strict=True)
    values = {x: widened(value, x.aval.dtype) for x, value in inputs}
    readers = [*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]
    last_use = {x: i for i, operands in enumerate(readers) for x in operands if not isinstance(x, Literal)}

    def read(x: Any) -> Array:
        aval = x.aval
        return widened(x.val, aval.dtype) if isinstance(x, Literal) else values[x]

    for i, equation in enumerate(jaxpr.eqns):
        if any(x in last_use for x in equation.outvars):
            results = zip(equation.outvars, _apply(equation, [*map(read, equation.invars)]), strict=True)
            values |= {x: _in_range(widened(value, x.aval.dtype), x.aval.dtype) for x, value in results}
        values = {x: value for x, value in values.items() if last_use.get(x, 0) > i}
    return [*map(read, jaxpr.outvars)]


def _in_range(x: Array, dtype: Any) -> Array:
    """Only types narrower than float32 are looked at, as programs cannot leave the range of the others."""
    is_narrow = x.dtype.kind == "f" and dtype.itemsize < 4
    if is_narrow and np.max(x, initial=0) > 0.75 * float(ml_dtypes.finfo(dtype).max):
        raise OutOfRangeError(f"{np.max(x):g} is too large for {dtype}")
    return x


def _apply(equation: Any, operands: list[Array]) -> Sequence[Array]:
    name, parameters = equation.primitive.name, equation.params
    if name in _CALLS:
        return _run(parameters[_CALLS[name]], *operands)
    if name == "cond":
        return _run(parameters["branches"][int(operands[0])], *operands[1:])
    if name == "scan":
        return _scan(equation, operands)
    if name == "reduce":
        count, axes = len(equation.outvars), parameters["dimensions"]
        return reduce(
            operands[:count], operands[count:], lambda p, q: _run(parameters["jaxpr"], *p, *q), axes
        )
    return [PRIMITIVES[name](*operands, **parameters)]


def _scan(equation: Any, operands: list[Array]) -> list[Array]:
    body, step = equation.params["jaxpr"], -1 if equation.params["reverse"] else 1
    # Ranks tell what is scanned over and what is stacked. The parameters that say so vary with JAX's version.
    fixed = sum(x.aval.ndim == y.ndim for x, y in zip(equation.invars, body.in_avals))
    carried = sum(x.aval.ndim == y.ndim for x, y in zip(equation.outvars, body.out_avals))
    constants, carries, rows = operands[: fixed - carried], operands[fixed - carried : fixed], []
    for i in range(equation.params["length"])[::step]:
        results = _run(body, *constants, *carries, *(x[i] for x in operands[fixed:]))
        carries = results[:carried]
        rows.append(results[carried:])
    return [*carries, *map(np.stack, zip(*rows[::step]))]
