"""Measures the greatest error of each math function in ULPs, and prints a Markdown table.

float32 is checked against float64, and float64 against long double, or for special functions against mpmath.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mpmath
import numpy as np
import scipy.special
from elementwise_runner import MACHINES, runs_here, single
from numpy.typing import NDArray

from jax_tenon.compiler.graph.ops import TRANSCENDENTAL, Op
from jax_tenon.compiler.graph.types import F32, F64, DType

Array = NDArray[Any]
FUNCTIONS = [op for op in Op if op in TRANSCENDENTAL]
BINARY = Op.POW, Op.ATAN2
GAMMAS = Op.LGAMMA, Op.DIGAMMA
BATCH = 1 << 15


def _erf(x: Array) -> Array:
    if x.dtype == np.float64:
        return np.asarray(scipy.special.erf(x))
    exact = scipy.special.erf(x.astype(np.float64)).astype(x.dtype)
    small = np.abs(x) < 1e-11
    exact[small] = x[small] * (1 / np.sqrt(np.arctan(np.longdouble(1))))
    with mpmath.workprec(80):
        for i in np.flatnonzero(~small & (np.abs(x) < 7)):
            value = mpmath.erf(float(x[i]))
            exact[i] = np.longdouble(float(value)) + float(value - float(value))
    return np.asarray(exact)


def _gamma(op: Op, x: Array) -> Array:
    exact = (scipy.special.gammaln if op is Op.LGAMMA else scipy.special.digamma)(x.astype(np.float64))
    exact = np.where(np.isinf(x) & (op is Op.LGAMMA), np.inf, exact).astype(x.dtype)
    if x.dtype == np.float64:
        return np.asarray(exact)
    with mpmath.workprec(80):
        for i in np.flatnonzero(np.isfinite(exact)):
            value = (mpmath.loggamma if op is Op.LGAMMA else mpmath.digamma)(float(x[i])).real
            exact[i] = np.longdouble(float(value)) + float(value - float(value))
    return np.asarray(exact)


def least_size(op: Op, x: Array) -> Array | float:
    """Results that cancel to less than this are measured in its ULPs."""
    return np.where(x < 0, 2.0**-14 if x.dtype == np.float32 else 0.25, 0) if op in GAMMAS else 0


def reference(op: Op, *operands: Array) -> Array:
    """The function in a wider type."""
    special: dict[Op, Callable[..., Array]] = {Op.ERF: _erf, Op.POW: np.power, Op.ATAN2: np.arctan2}
    function = partial(_gamma, op) if op in GAMMAS else special.get(op) or getattr(np, op.value)
    wider = np.float64 if operands[0].dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        return function(*(x.astype(wider) for x in operands))


def ulp_errors(got: Array, exact: Array, least: Array | float = 0) -> Array:
    """Infinite where a NaN, an infinity or a sign is wrong. Zero may stand for a subnormal."""
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(got.dtype)
        size = np.maximum(np.abs(exact), np.maximum(least, info.tiny))
        errors = np.ldexp(np.abs(got - exact), info.nmant + 1 - np.frexp(size)[1]).astype(np.float64)
        errors[(got == 0) & (size == info.tiny) & (np.abs(exact) != info.tiny)] = 0
        errors[np.isnan(errors) | (np.signbit(got) != np.signbit(exact))] = np.inf
        errors[np.isinf(rounded) & (got == rounded) | np.isnan(exact) & np.isnan(got)] = 0
    return np.asarray(errors)


def _normal(x: Array) -> Array:
    """Kernels take subnormal operands for zero."""
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


def _numbers(dtype: DType, count: int, random: np.random.Generator) -> Array:
    """Equal shares of any bits, of moderate sizes, of the range of exp, and of numbers near one."""
    sign = random.choice([-1, 1], count)
    kinds = [
        random.integers(0, 256, count * dtype.size, np.uint8).view(dtype.numpy),
        sign * 2 ** random.uniform(-30, 30, count),
        sign * 2 ** random.uniform(-3, 3, count),
        random.uniform(-1.05, 1.05, count) * np.finfo(dtype.numpy).maxexp,
        sign * (1 + random.uniform(-1, 1, count) * 2 ** random.uniform(-20, 0, count)),
    ]
    return np.asarray(
        np.choose(random.integers(0, len(kinds), count), [x.astype(dtype.numpy) for x in kinds])
    )


def sample(op: Op, dtype: DType, count: int, random: np.random.Generator) -> list[Array]:
    """Operands from the whole range, with extra weight where the function is hard."""
    x, y = _numbers(dtype, count, random), _numbers(dtype, count, random)
    hard = slice(count // 2)
    with np.errstate(all="ignore"):
        if op is Op.POW:  # results that span the range of the type
            x[hard] = np.abs(x[hard])
            y[hard] = (random.uniform(-1, 1, count) * np.finfo(dtype.numpy).maxexp / np.log2(x))[hard]
            y[::8] = np.round(y[::8])
        elif op is Op.ATAN2:
            y[hard] = (x * random.uniform(-5, 5, count))[hard]
        elif op in GAMMAS:
            x[hard] = random.uniform(-9, 9, count)[hard]
        elif op in (Op.SIN, Op.COS, Op.TAN):  # next to multiples of pi/2
            turns = np.round(2 ** random.uniform(0, 24, count))
            x[::4] = (turns * 2 * np.arctan(np.longdouble(1)))[::4]
    return [_normal(x), _normal(y)] if op in BINARY else [_normal(x)]


def _batches(op: Op, dtype: DType, samples: int, stride: int) -> Iterator[list[Array]]:
    random = np.random.default_rng(0)
    for _ in range(max(samples // BATCH // (32 if dtype is F64 and op in (Op.ERF, *GAMMAS) else 1), 1)):
        yield sample(op, dtype, BATCH, random)
    if dtype is F32 and op not in BINARY:
        steps = np.arange(BATCH, dtype=np.uint32) * np.uint32(stride)
        for start in range(0, 1 << 32, BATCH * stride):
            yield [_normal((steps + np.uint32(start)).view(np.float32))]


def _stock(op: Op) -> Callable[..., list[Array]]:
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    jax.config.update("jax_platforms", "cpu")  # in case it was imported before
    jax.config.update("jax_enable_x64", True)
    function = jax.jit(jax.numpy.log2 if op is Op.LOG2 else getattr(jax.lax, op.value))
    # C's pow treats a signalling NaN specially, which is no error.
    return lambda *operands: [np.asarray(function(*(np.where(np.isnan(x), np.nan, x) for x in operands)))]


def measure(op: Op, dtype: DType, columns: list[str], samples: int, stride: int) -> list[float]:
    inputs = [dtype] * (1 + (op in BINARY))
    runners = [_stock(op) if name == "stock" else single(MACHINES[name], 8, op, inputs) for name in columns]
    worst = [0.0] * len(runners)
    for operands in _batches(op, dtype, samples, stride):
        exact = reference(op, *operands)
        for i, run in enumerate(runners):
            worst[i] = max(
                worst[i], float(ulp_errors(run(*operands)[0], exact, least_size(op, operands[0])).max())
            )
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", type=Op, default=FUNCTIONS)
    parser.add_argument("--samples", type=int, default=1 << 22, help="random operands for each function")
    parser.add_argument("--stride", type=int, default=61, help="try every n-th float32 too; 1 tries all")
    parser.add_argument("--stock", action="store_true", help="also measure XLA:CPU")
    options = parser.parse_args()
    if np.finfo(np.longdouble).nmant < 63:
        parser.error("this machine's long double is too short to check float64")
    columns = [name for name, machine in MACHINES.items() if runs_here(machine)] + ["stock"] * options.stock
    headings = [f"{dtype} {name}" for dtype in (F32, F64) for name in columns]
    print("| Function |", " | ".join(headings), "|\n|---|" + "---:|" * len(headings))
    for op in options.functions:
        errors = [e for t in (F32, F64) for e in measure(op, t, columns, options.samples, options.stride)]
        print(
            f"| `{op}` |", " | ".join(f"{e:.2f}" if e < 100 else f"{e:.0e}" for e in errors), "|", flush=True
        )


if __name__ == "__main__":
    main()
