"""Traces and lowers a recipe in the middle of someone else's compile."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
from jax.sharding import AbstractDevice, AbstractMesh

from jax_tenon_tpu.chips import Chip
from jax_tenon_tpu.rewriting.recipes import AnyTiles, Recipe

_T = TypeVar("_T")


def _isolated(work: Callable[[], _T], chip: Chip) -> _T:
    """A new thread has none of the caller's traces and contexts. Global settings are overridden."""

    def with_defaults() -> _T:
        mesh = AbstractMesh((), (), abstract_device=AbstractDevice(chip.device_kind, 1, "tpu"))
        with (
            jax.sharding.use_abstract_mesh(mesh),
            jax.enable_x64(False),
            jax.default_matmul_precision(None),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            jax.disable_jit(False),
        ):
            return work()

    with ThreadPoolExecutor(1, "tenon-rewrite") as thread:
        return thread.submit(with_defaults).result()


@functools.lru_cache(256)
def kernel_traffic(recipe: Recipe, chip: Chip, rows: int) -> int | None:
    return _isolated(lambda: recipe.traffic(chip, rows), chip)


@functools.lru_cache(256)
def kernel_tiles(recipe: Recipe, chip: Chip) -> Sequence[AnyTiles]:
    return _isolated(lambda: recipe.tiles(chip), chip)


@functools.lru_cache(32)
def kernel_module(recipe: Recipe, chip: Chip, interpret: bool, tiles: AnyTiles) -> bytes:
    """MLIR bytecode. Lowering looks up JAX's default device, as it did for the program being compiled."""

    def tenon_mlp(*operands: jax.Array) -> jax.Array:
        return recipe.compute(operands, chip, interpret, tiles)

    def lower() -> bytes:
        traced, stream = jax.jit(tenon_mlp, keep_unused=True).trace(*recipe.operands), io.BytesIO()
        traced.lower(lowering_platforms=("tpu",)).compiler_ir().operation.write_bytecode(stream)
        return stream.getvalue()

    return _isolated(lower, chip)
