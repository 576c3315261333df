"""A recipe as the tuner sees it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jax_tenon.tuning import choose
from jax_tenon_tpu.rewriting.lowering import kernel_tiles
from jax_tenon_tpu.rewriting.recipes import AnyTiles, Recipe
from jax_tenon_tpu.tuning import IsolatedKernel, choose_tiles, synthetic_input

_BFLOAT16_STEP = 2.0**-7


@dataclass
class RecipeAlone(IsolatedKernel):
    recipe: Recipe
    rows: int  # that are in groups

    def __str__(self) -> str:
        x, down = self.recipe.operands[0], self.recipe.operands[self.recipe.layers[1].weights]
        width = down.shape[-1 if self.recipe.layers[1].is_out_in else -2]
        experts = f" of {down.shape[0]} experts" * self.recipe.is_grouped
        return f"{'gated ' * (len(self.recipe.layers) > 2)}MLP{experts}, {x.dtype}{list(x.shape)} by {width}"

    def choice(self) -> AnyTiles | None:
        """None leaves the MLP to XLA."""
        return choose_tiles(kernel_tiles(self.recipe, self.chip)) if choose("fused", True, [False]) else None

    def compute(self, choice: AnyTiles | None, *operands: Any) -> jax.Array:
        if choice is None:
            return self.recipe.compute_unfused(operands)
        return self.recipe.compute(operands, self.chip, self.interpret, choice)

    def fault(self, actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> str | None:
        """Where XLA's activation differs in its last bit, the intermediate may round to another bfloat16."""
        fault = super().fault(actual, expected)
        if fault is None or (self.recipe.is_precise and self.recipe.operands[0].dtype == np.float32):
            return fault
        found, wanted = (results[0].astype(np.float32) for results in (actual, expected))
        return None if np.abs(found - wanted).max() <= _BFLOAT16_STEP * np.abs(wanted).max() else fault

    def operands(self) -> Sequence[Any]:
        recipe = self.recipe
        depths = {
            x.weights: recipe.operands[x.weights].shape[-1 if x.is_out_in else -2] for x in recipe.layers
        }
        operands = [synthetic_input(like, i, depths.get(i, 1)) for i, like in enumerate(recipe.operands)]
        if recipe.is_stacked:
            operands[1] = np.zeros_like(operands[1])
        elif recipe.is_grouped:
            even = np.full(len(operands[1]), 1 / len(operands[1]))
            operands[1] = np.random.default_rng(0).multinomial(self.rows, even).astype(np.int32)
        return operands
