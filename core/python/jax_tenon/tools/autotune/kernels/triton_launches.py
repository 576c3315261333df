"""Learns which Triton kernels a launcher starts, by calling it with arrays that hold nothing."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from jax_tenon.api.errors import TenonError
from jax_tenon.tools.autotune.kernels.inputs import Arrays

_POINTEES = {"bool": "u1", "float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}
_POINTEES |= {f"{name}{bits}": f"{name[0]}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)}
_POINTEES |= {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5", "float8_e4m3fnuz": "fp8e4b8"}
_MAX_PROGRAMS = (1 << 31) - 1


@dataclass(frozen=True)
class Operand:
    """It has what launchers read of a contiguous PyTorch tensor, so that one launcher serves both."""

    number: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self, axis: int | None = None) -> Any:
        strides = tuple(math.prod(self.shape[n + 1 :]) for n in range(self.ndim))
        return strides if axis is None else strides[axis]

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def is_contiguous(self) -> bool:
        return True


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    arguments: dict[str, Any]  # all of the kernel's, in order
    options: dict[str, Any]  # such as num_warps


def pointer_type(operand: Operand) -> str:
    if operand.dtype.name not in _POINTEES:
        raise TenonError(f"Triton has no pointers to {operand.dtype}")
    return f"*{_POINTEES[operand.dtype.name]}"


def launches_of(launcher: Callable[..., Any], arrays: Arrays) -> list[Launch]:
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    launches: list[Launch] = []

    def note(kernel: Any, /, *positional: Any, grid: Any, warmup: bool, **named: Any) -> None:
        options = {name: named.pop(name) for name in list(named) if name not in kernel.arg_names}
        bound = inspect.signature(kernel.fn).bind(*positional, **named)
        bound.apply_defaults()
        arguments = {
            name: x.item() if isinstance(x, np.generic) else x for name, x in bound.arguments.items()
        }
        launches.append(
            Launch(kernel, _grid(grid(arguments) if callable(grid) else grid), arguments, options)
        )

    with mock.patch.object(JITFunction, "run", note), mock.patch.object(InterpretedFunction, "run", note):
        launcher(*(Operand(number, x.shape, x.dtype) for number, x in enumerate(arrays)))
    if not launches:
        raise TenonError(
            "it takes more arrays than the inputs, as a Triton launcher does, but starts no kernel"
        )
    return [launch for launch in launches if all(launch.grid)]


def _grid(given: Any) -> tuple[int, int, int]:
    sides = [operator.index(side) for side in given]
    if not 1 <= len(sides) <= 3 or not all(0 <= side <= _MAX_PROGRAMS for side in sides):
        raise TenonError(f"its grid is {given}, not one to three counts")
    x, y, z, *_ = *sides, 1, 1
    return x, y, z
