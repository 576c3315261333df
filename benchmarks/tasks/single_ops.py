"""Programs of one op, which is what JAX compiles outside `jit`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from tasks.jax_programs import compile_and_run

# Each takes two matrices and some row numbers; `jit` drops those that it does not use.
OPS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "add": lambda x, y, rows: x + y,
    "exp": lambda x, y, rows: jnp.exp(x),
    "tanh": lambda x, y, rows: jnp.tanh(x),
    "where": lambda x, y, rows: jnp.where(x > 0, x, y),
    "convert": lambda x, y, rows: x.astype(jnp.bfloat16),
    "sum": lambda x, y, rows: x.sum(),
    "max over an axis": lambda x, y, rows: x.max(0),
    "argmax": lambda x, y, rows: x.argmax(1),
    "transpose": lambda x, y, rows: x.T,
    "slice": lambda x, y, rows: x[1:, ::2],
    "concatenate": lambda x, y, rows: jnp.concatenate([x, y], 1),
    "matmul": lambda x, y, rows: x @ y.T,
    "gather": lambda x, y, rows: x[rows],
    "scatter": lambda x, y, rows: x.at[rows].add(y),
    "cumsum": lambda x, y, rows: jnp.cumsum(x, 1),
    "sort": lambda x, y, rows: jnp.sort(x),
}


def names() -> list[str]:
    return list(OPS)


def compile_op(name: str, shape: tuple[int, int]) -> dict[str, Any]:
    generator = np.random.default_rng(0)
    x, y = (generator.random(shape, np.float32) - 0.25 for _ in range(2))
    rows = generator.integers(0, shape[0], shape[0], np.int32)
    return compile_and_run(OPS[name], (x, y, rows))[1]
