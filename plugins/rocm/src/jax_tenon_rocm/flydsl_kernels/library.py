"""Claims products and attention for the FlyDSL kernels."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from typing import TypeAlias

from jax_tenon import TenonError
from jax_tenon.codegen import (
    Arrangement,
    Attention,
    Declined,
    GroupedProduct,
    KernelLibrary,
    LibraryKernel,
    MatrixProduct,
    Pattern,
    ScaledProduct,
)
from jax_tenon.tuning import choose
from jax_tenon_rocm.chips import Chip
from jax_tenon_rocm.flydsl_kernels import plan, toolchain
from jax_tenon_rocm.flydsl_kernels.attention import claim_attention
from jax_tenon_rocm.flydsl_kernels.plan import FP4, Factor, Problem, Tile

Product: TypeAlias = MatrixProduct | GroupedProduct | ScaledProduct

# The same instructions read different formats on the two chips.
_FP8_TYPES = {
    "gfx942": ("float8_e4m3fnuz", "float8_e5m2fnuz"),
    "gfx950": ("float8_e4m3fn", "float8_e5m2"),
}
_FEWEST_MULTIPLICATIONS = 1 << 20
_FEWEST_TOTALS = 1024  # of one matrix: what the smallest tile holds


class FlyDslKernels(KernelLibrary):
    name = "FlyDSL"
    fuses_epilogues = True

    def __init__(self, chip: Chip) -> None:
        self._chip = chip

    def claim(self, pattern: Pattern) -> LibraryKernel | Declined | None:
        try:
            if isinstance(pattern, Attention):
                return claim_attention(pattern, self._chip)
            return self._claim_product(pattern) if isinstance(pattern, Product) else None
        except TenonError as error:
            warnings.warn(f"FlyDSL failed on {pattern}, so Tenon's own code is used: {error}", stacklevel=1)
            return Declined(f"the build failed: {error}", temporary=True)

    def _claim_product(self, product: Product) -> LibraryKernel | Declined:
        problem = problem_of(product)
        if reason := toolchain.obstacle() or _obstacle(problem, self._chip):
            return Declined(reason)
        outcome: LibraryKernel | Declined = Declined("it is too large for a tile's 32-bit offsets")
        for tile in _chosen_first(plan.candidates(problem, self._chip)):
            outcome = build_product(problem, tile, self._chip)
            if isinstance(outcome, LibraryKernel):
                break
        return outcome


def _chosen_first(tiles: list[Tile]) -> list[Tile]:
    """The others stay, since a tile that spills gives way to the next."""
    names = [str(tile) for tile in tiles]
    chosen = choose("tile", names[0], names) if names else None
    return sorted(tiles, key=lambda tile: str(tile) != chosen)


def problem_of(product: Product) -> Problem:
    rows, columns, depth = product.rows, product.columns, product.depth
    if isinstance(product, ScaledProduct):
        left, right = Factor(FP4, rows, depth, True), Factor(FP4, columns, depth, True)
        return Problem("mxfp4", product.batch, left, right, product.result_type)
    right = Factor(product.right_type, columns, depth, product.right_transposed)
    if isinstance(product, GroupedProduct):
        left = Factor(product.left_type, rows, depth, True)
        return Problem("grouped", product.groups, left, right, product.result_type)
    left = Factor(product.left_type, rows, depth, not product.left_transposed)
    return Problem("gemm", product.batch, left, right, product.result_type, product.epilogue)


def build_product(problem: Problem, tile: Tile, chip: Chip) -> LibraryKernel | Declined:
    function = f"{__package__}.product_kernel:write"
    source = toolchain.Source(
        problem.kind, function, (problem, tile, chip.name), problem.pointers, tile.threads
    )
    grid = (math.prod(plan.tile_counts(problem, tile)), 1, 1)
    kernel = toolchain.build(source, chip, grid, f"{problem.kind} on MFMA, in {tile}")
    return kernel if isinstance(kernel, Declined) else replace(kernel, arrangements=_arrangements(problem))


def _obstacle(problem: Problem, chip: Chip) -> str | None:
    left, right = problem.left, problem.right
    types = {left.type, right.type}
    if problem.kind == "mxfp4":
        if chip.name != "gfx950":
            return f"{chip.name} has no scaled MFMA"
    elif types not in ({"bfloat16"}, {"float16"}) and not types <= set(_FP8_TYPES[chip.name]):
        return f"the factors are not both bfloat16, both float16, or {' or '.join(_FP8_TYPES[chip.name])}"
    if problem.result_type not in (*plan.RESULT_BYTES, *_FP8_TYPES[chip.name]):
        return f"the result is {problem.result_type}"
    for step in problem.epilogue:
        if step.type not in plan.RESULT_BYTES:
            return f"its epilogue has a step in {step.type}"
    if problem.kind != "gemm":
        return None
    totals = left.lines * right.lines
    if totals < _FEWEST_TOTALS or min(right.lines, left.depth) < plan.ATOM:
        return "it would leave most of a tile empty"
    if problem.matrices * totals * left.depth < _FEWEST_MULTIPLICATIONS:
        return "it is small enough to be better fused"
    return None


def _arrangements(problem: Problem) -> tuple[Arrangement | None, ...]:
    batch = (problem.matrices,)
    factors = (
        _padded(problem.left, () if problem.kind == "grouped" else batch),
        _padded(problem.right, batch),
    )
    if problem.kind != "mxfp4":
        return factors
    return (*factors, _scales(problem.left, problem.matrices), _scales(problem.right, problem.matrices))


def _padded(factor: Factor, batch: tuple[int, ...]) -> Arrangement | None:
    rows, width = factor.stored_shape
    if width == factor.pitch:
        return None
    shape = (*batch, rows, factor.pitch * 8 // factor.bits)
    return Arrangement(shape, shape, tuple(range(len(shape))))


def _scales(factor: Factor, batch: int) -> Arrangement:
    """A word holds two steps of two fragments, and a wave's words follow each other."""
    lines = plan.round_up(factor.lines, plan.SCALE_LINES)
    blocks = plan.round_up(factor.depth // 32, plan.SCALE_BLOCKS)
    # The lines are split into band, fragment and place, and the blocks into tile, step and quarter.
    shape = (batch, lines // plan.SCALE_LINES, 2, plan.ATOM, blocks // plan.SCALE_BLOCKS, 2, 4)
    return Arrangement((batch, lines, blocks), shape, (0, 1, 4, 6, 3, 5, 2))
