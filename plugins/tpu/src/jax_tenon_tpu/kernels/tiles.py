"""How a fused MLP is cut into steps that fit a chip's VMEM."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_tenon_tpu.chips import Chip
from jax_tenon_tpu.kernels.mlp import IN_OUT, Mlp, Order, Weight

LANES = 128
SUBLANES = 16  # rows of bfloat16 in one register
_MXU_COLUMNS = 256
# Enough rows to hide the weights' DMA on every chip. A step is unrolled, so more only grows the code.
_MOST_TOKENS = 1024
# Enough to hide the cost of a step. Nothing hides the first tile's DMA, so larger is not better.
_WEIGHT_TILE_ELEMENTS = 2**21
_WIDEST_TILE = 1024
# From this inner width, waiting for the next tokens costs less than the VMEM to prefetch them.
_WIDE_INNER = 8192
_DEPTHS = 8192, 4096, 2048, 1024
# Float32 tiles that the compiler may spill between a product and its store.
_LIVE_TILES = 4


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The sizes that one step works on. Each is cut down to fit its dimension."""

    tokens: int
    inner: int  # columns of the up and gate weights
    out: int  # columns of the down weights
    depth: int  # rows of any weights

    def __post_init__(self) -> None:
        for name, multiple in ("tokens", SUBLANES), ("inner", LANES), ("out", LANES), ("depth", LANES):
            size = getattr(self, name)
            if size <= 0 or size % multiple:
                raise ValueError(f"Tiles.{name} must be a positive multiple of {multiple}, not {size}")


@dataclasses.dataclass(frozen=True)
class Phase:
    """The steps that walk over weights of shape [depth, width], one strip of columns after another."""

    start: int
    depth: int
    width: int
    depth_tile: int
    width_tile: int
    is_out_in: bool = False

    @property
    def is_transposed(self) -> bool:
        """Whether XLA keeps the weights by column. It takes the order with less padding, or else the given.

        The kernel then takes their transpose, which costs no copy. A wrong guess costs one copy.
        """
        by_row = round_up(self.depth, 8) * round_up(self.width, LANES)
        by_column = round_up(self.width, 8) * round_up(self.depth, LANES)
        return self.is_out_in if by_column == by_row else by_column < by_row

    @property
    def depth_steps(self) -> int:
        return math.ceil(self.depth / self.depth_tile)

    @property
    def width_steps(self) -> int:
        return math.ceil(self.width / self.width_tile)

    @property
    def steps(self) -> int:
        return self.depth_steps * self.width_steps

    @property
    def stop(self) -> int:
        return self.start + self.steps


@dataclasses.dataclass(frozen=True)
class Plan:
    """For each tile of tokens, `up` fills the intermediate and then `down` consumes it."""

    tokens: int
    token_tile: int
    up: Phase
    down: Phase

    @classmethod
    def of(cls, tokens: int, mlp: Mlp, tiles: Tiles, order: Order = IN_OUT) -> "Plan":
        def phase(start: int, weight: Weight, width_tile: int, is_out_in: bool) -> Phase:
            depth, width = weight.values.shape
            even_part = math.ceil(depth / math.ceil(depth / tiles.depth))
            depth_tile = min(round_up(even_part, _MXU_COLUMNS), tiles.depth, depth)
            return Phase(start, depth, width, depth_tile, min(width_tile, width), is_out_in)

        up = phase(0, mlp.up, tiles.inner, order.up)
        return cls(tokens, min(tiles.tokens, tokens), up, phase(up.stop, mlp.down, tiles.out, order.down))

    @property
    def token_steps(self) -> int:
        return math.ceil(self.tokens / self.token_tile)

    @property
    def input_buffers(self) -> int:
        return 1 if self.token_steps == 1 or self.up.width >= _WIDE_INNER else 2

    def weights(self, mlp: Mlp) -> list[tuple[Phase, Weight]]:
        pairs = (self.up, mlp.up), (self.up, mlp.gate), (self.down, mlp.down)
        return [(phase, weight) for phase, weight in pairs if weight is not None]


def vmem_limit(chip: Chip) -> int:
    """What a kernel may use. The rest is left to XLA."""
    return chip.vmem_bytes * 15 // 16


def vmem_needed(plan: Plan, x: Any, mlp: Mlp, out_dtype: DTypeLike) -> int:
    """An estimate from above of the kernel's buffers and spills."""
    rows, up, down = plan.token_tile, plan.up, plan.down
    total = plan.input_buffers * _padded_bytes(rows, up.depth, x.dtype)
    total += _padded_bytes(rows, up.width_steps * up.width_tile, x.dtype)
    total += 2 * _padded_bytes(rows, down.width_tile, out_dtype)
    for phase, weight in plan.weights(mlp):
        tile = (phase.depth_tile, phase.width_tile)[:: -1 if phase.is_transposed else 1]
        total += 2 * _padded_bytes(tile[0], tile[1], weight.values.dtype)
        total += 4 * _padded_bytes(1, phase.width_tile, jnp.float32)  # scale and bias
        if weight.values.dtype != x.dtype:
            total += _padded_bytes(phase.depth_tile, phase.width_tile, x.dtype)
        if phase.depth_steps > 1:
            total += _padded_bytes(rows, phase.width_tile, jnp.float32)

    def spills(phase: Phase) -> int:
        # The left operand may be spilled whole. Float32 is first split into parts.
        operand = _padded_bytes(rows, phase.depth_tile, x.dtype) * (2 if x.dtype == jnp.float32 else 1)
        return operand + _LIVE_TILES * _padded_bytes(rows, phase.width_tile, jnp.float32)

    return total + max(spills(up), spills(down))


def candidates(x: Any, mlp: Mlp, *, chip: Chip, out_dtype: DTypeLike) -> Iterator[Tiles]:
    """The tiles that fit, with the default first. The arguments need only shapes and types."""
    tokens, hidden = x.shape
    inner, out = mlp.down.values.shape
    depths = [depth for depth in _DEPTHS if depth < 2 * max(hidden, inner)] or [_DEPTHS[-1]]
    # Each further tile of tokens reads the weights again, so tokens shrink last.
    for rows, depth in itertools.product(_token_tiles(tokens), depths):
        for widths in itertools.product(_widths(inner, min(depth, hidden)), _widths(out, min(depth, inner))):
            tiles = Tiles(rows, *widths, depth)
            if vmem_needed(Plan.of(tokens, mlp, tiles), x, mlp, out_dtype) <= vmem_limit(chip):
                yield tiles


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _padded_bytes(rows: int, columns: int, dtype: DTypeLike) -> int:
    itemsize = jnp.dtype(dtype).itemsize
    return round_up(rows, 32 // itemsize) * round_up(columns, LANES) * itemsize


def _token_tiles(tokens: int) -> Iterator[int]:
    """Falling tile sizes, each of which cuts the tokens into nearly equal parts."""
    parts = math.ceil(tokens / _MOST_TOKENS)
    while (tile := round_up(math.ceil(tokens / parts), SUBLANES)) > SUBLANES:
        yield tile
        parts *= 2
    yield SUBLANES


def _widths(width: int, depth: int) -> list[int]:
    """Tile widths that fill the matrix unit: those that waste the fewest columns first, then the widest."""
    most = max(_MXU_COLUMNS, min(_WEIGHT_TILE_ELEMENTS // depth, _WIDEST_TILE))
    widths = range(_MXU_COLUMNS, min(most, round_up(width, _MXU_COLUMNS)) + 1, _MXU_COLUMNS)
    return sorted(widths, key=lambda tile: (round_up(width, tile), -tile))
