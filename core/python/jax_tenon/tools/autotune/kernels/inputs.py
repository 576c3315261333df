"""The arrays on which candidates are checked: the user's examples, and fresh ones like them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax_tenon.api.errors import TenonError
from jax_tenon.tools.autotune.agreement import precision

Arrays: TypeAlias = Sequence[NDArray[Any]]


def on_host(inputs: Any) -> list[NDArray[Any]]:
    """NumPy copies of the inputs, in the dtypes that JAX would give them."""
    if not isinstance(inputs, list | tuple) or not inputs:
        raise TenonError(f"The inputs must be a list or tuple of arrays, not {_brief(inputs)}.")
    for number, value in enumerate(inputs):
        if isinstance(value, jax.core.Tracer):
            raise TenonError("tune_kernel needs real arrays. Call it outside jit, and its result inside.")
        if not isinstance(value, np.ndarray | np.generic | jax.Array) or not _holds_numbers(value):
            raise TenonError(
                f"Input {number} is {_brief(value)}, not an array of numbers. "
                "Bind other arguments with functools.partial."
            )
        if isinstance(value, jax.Array) and len(value.devices()) > 1:
            raise TenonError(f"Input {number} is on several devices. Tune the kernel on one shard.")
    return [canonical(x) for x in inputs]


def canonical(value: Any) -> NDArray[Any]:
    array = np.asarray(value)
    return np.array(array, jax.dtypes.canonicalize_dtype(array.dtype), order="C")


def signature(arrays: Arrays) -> list[str]:
    return [f"{x.dtype}{list(x.shape)}" for x in arrays]


def fresh_like(example: NDArray[Any], random: np.random.Generator) -> NDArray[Any]:
    """Other values that should be as valid: indices stay in range, and positive numbers positive."""
    values = example.ravel()
    if precision(example.dtype) is not None:
        # Zeros would hide almost any fault.
        values = random.permutation(values) if values.any() else np.ones_like(values)
        values = values * random.uniform(0.5, 1, values.size)
    elif not np.all(values[:-1] <= values[1:]):  # sorted integers may be offsets, and so stay
        values = random.choice(values, values.size, replace=np.unique(values).size < values.size)
    return np.array(values, example.dtype).reshape(example.shape)


def check_untouched(after: Arrays, before: Arrays) -> str | None:
    for number, (found, given) in enumerate(zip(after, before, strict=True)):
        if found.tobytes() != given.tobytes():
            return f"it changes input {number}"
    return None


def _holds_numbers(value: Any) -> bool:
    return bool(value.dtype == bool) or jnp.issubdtype(value.dtype, np.number)


def _brief(value: object) -> str:
    dtype = getattr(value, "dtype", None)
    if isinstance(value, list | tuple) and not value:
        return "an empty one"
    return f"an array of {dtype}" if dtype is not None else f"of type {type(value).__name__}"
