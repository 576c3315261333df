"""Lets CasADi call compiled JAX functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import casadi
import jax
import numpy as np
from jax import Array

Shape = tuple[int, int]


class Compiled(casadi.Callback):  # type: ignore[misc]
    """A function of dense matrices. CasADi stores by column, so JAX sees each one transposed."""

    def __init__(
        self, name: str, function: Callable[..., Array], shapes: Sequence[Shape], options: dict[str, Any]
    ) -> None:
        casadi.Callback.__init__(self)
        lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, np.float64) for shape in shapes))
        self.run, self.shapes, self.result_shape = lowered.compile(), shapes, lowered.out_info.shape
        self.construct(name, options)

    def get_n_in(self) -> int:
        return len(self.shapes)

    def get_sparsity_in(self, n: int) -> Any:
        return casadi.Sparsity.dense(*self.shapes[n][::-1])

    def get_sparsity_out(self, n: int) -> Any:
        return casadi.Sparsity.dense(*self.result_shape[::-1])

    def has_eval_buffer(self) -> bool:
        return True

    def eval_buffer(
        self, arguments: Sequence[memoryview | None], results: Sequence[memoryview | None]
    ) -> int:
        # CasADi passes no buffer for an argument that is all zeros, or for a result that it does not want.
        arrays = [np.frombuffer(a).reshape(s) if a else np.zeros(s) for a, s in zip(arguments, self.shapes)]
        if results[0]:
            np.frombuffer(results[0])[:] = np.asarray(self.run(*arrays)).ravel()
        return 0


class WithAdjoint(Compiled):
    """A function of one matrix, whose reverse mode is `jax.vjp`."""

    def __init__(self, name: str, function: Callable[[Array], Array], shape: Shape) -> None:
        def adjoint(x: Array, seed: Array) -> Any:
            return jax.vjp(function, x)[1](seed)[0]

        result = jax.eval_shape(function, jax.ShapeDtypeStruct(shape, np.float64))
        self.adjoint = Compiled(f"{name}_adjoint", adjoint, [shape, result.shape], {})
        super().__init__(name, function, [shape], {})

    def has_reverse(self, seeds: int) -> bool:
        return seeds == 1  # CasADi makes more sweeps from this one

    def get_reverse(
        self, seeds: int, name: str, inputs: list[str], outputs: list[str], options: dict[str, Any]
    ) -> Any:
        x, seed = self.adjoint.mx_in()
        unused_result = casadi.MX.sym("result", casadi.Sparsity(*seed.shape))
        return casadi.Function(
            name, [x, unused_result, seed], [self.adjoint(x, seed)], inputs, outputs, options
        )
