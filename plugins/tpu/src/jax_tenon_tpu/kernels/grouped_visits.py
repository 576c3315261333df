"""What the kernels for experts share.

Their grid is (visits, steps). A visit takes a tile of one expert's rows through all of that expert's
weights, a slice of the width at each step. Pallas fetches the next step's slice during this one. The number
of visits is known only at run time, and an expert with no rows has none.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_tenon_tpu.chips import Chip
from jax_tenon_tpu.kernels.mlp import IN_OUT, Combine, Mlp, Order, Weight, check_operands
from jax_tenon_tpu.kernels.products import dot, scale_and_shift, with_row_vectors
from jax_tenon_tpu.kernels.tiles import LANES, SUBLANES, Phase, round_up, vmem_limit


@dataclass(frozen=True)
class GroupedTiles:
    rows: int  # of one visit
    chunk: int  # rows of one product; a visit skips the chunks that it does not fill
    width: int  # of one step


class Visits(NamedTuple):
    """For each visit, and for one more so that the last may look ahead."""

    expert: jax.Array
    first: Any = None  # the visit's first row
    count: Any = None  # rows from there to the end of the tile or of the expert


def plan_visits(firsts: jax.Array, counts: jax.Array, rows: int, total: int) -> tuple[Visits, jax.Array]:
    """Cuts each expert's span into visits, and counts them. The spans have at most `total` rows in all."""
    experts = len(counts)
    needed = (counts + (rows - 1)) // rows
    ends = jnp.cumsum(needed, dtype=jnp.int32)
    visit = jnp.arange(experts + total // rows + 1, dtype=jnp.int32)
    # Entries past the end repeat the last visit, so that a look ahead fetches no other expert.
    visit = jnp.minimum(visit, ends[-1] - 1)[:, None]
    owner = (ends - needed <= visit) & (visit < ends)
    done = (visit - (ends - needed)) * rows
    fields = jnp.arange(experts, dtype=jnp.int32), firsts + done, jnp.minimum(counts - done, rows)
    return Visits(*(jnp.where(owner, field, 0).sum(1, dtype=jnp.int32) for field in fields)), ends[-1]


def repeat(count: jax.Array, body: Callable[[jax.Array], None]) -> None:
    lax.fori_loop(jnp.int32(0), count, lambda index, _: body(index), None)


def pieces_of(count: jax.Array, size: int) -> jax.Array:
    return lax.div(count + (size - 1), jnp.int32(size))


@dataclass(frozen=True)
class Walk:
    """How the steps of a visit go through an expert's weights."""

    up: Phase
    down: Phase

    @classmethod
    def of(cls, mlp: Mlp, tiles: GroupedTiles, order: Order = IN_OUT) -> "Walk":
        (_, hidden, width), out = mlp.up.values.shape, mlp.down.values.shape[2]
        tile = min(tiles.width, width)
        return cls(
            Phase(0, hidden, width, hidden, tile, order.up), Phase(0, width, out, tile, out, order.down)
        )

    def operands(self, mlp: Mlp) -> tuple[Mlp, Mlp]:
        """The weights as HBM has them, and their blocks. The first prefetched scalars must be `Visits`."""

        def block(shape: tuple[int, int], stepping_axis: int | None, order: int = 1) -> Any:
            def index(visit: jax.Array, step: jax.Array, visits: Visits, *_: Any) -> tuple[Any, ...]:
                tile = [step if axis == stepping_axis else jnp.int32(0) for axis in (0, 1)]
                return visits.expert[visit], *tile[::order]

            return pl.BlockSpec((None, *shape[::order]), index)

        def operand(weight: Weight, phase: Phase, stepping_axis: int) -> tuple[Weight, Weight]:
            matrix = block(
                (phase.depth_tile, phase.width_tile), stepping_axis, -1 if phase.is_transposed else 1
            )
            vector = block((1, phase.width_tile), stepping_axis or None)
            blocks = Weight(matrix, *jax.tree.map(lambda _: vector, (weight.scale, weight.bias)))
            return weight._replace(values=weight.values.mT) if phase.is_transposed else weight, blocks

        mlp = with_row_vectors(mlp)
        up, down = operand(mlp.up, self.up, 1), operand(mlp.down, self.down, 0)
        gate = (None, None) if mlp.gate is None else operand(mlp.gate, self.up, 1)
        return Mlp(up[0], down[0], gate[0]), Mlp(up[1], down[1], gate[1])

    def down_product(self, x: jax.Array, mlp: Mlp, combine: Combine, step: jax.Array) -> jax.Array:
        """This step's part of the sum over the width. `mlp` holds the step's blocks."""
        up_axis, down_axis = int(self.up.is_transposed), int(self.down.is_transposed)
        inner = [mlp.up] if mlp.gate is None else [mlp.up, mlp.gate]
        middle = combine(*(scale_and_shift(dot(x, weight.values[...], up_axis), weight) for weight in inner))
        down = mlp.down.values[...].astype(x.dtype)
        if self.up.width % self.up.width_tile:
            # Past the edge both blocks hold anything, NaN included, so both need zeros.
            left = self.up.width - step * self.up.width_tile
            middle = jnp.where(lax.broadcasted_iota(jnp.int32, middle.shape, 1) < left, middle, 0)
            down = jnp.where(lax.broadcasted_iota(jnp.int32, down.shape, down_axis) < left, down, 0)
        return dot(middle.astype(x.dtype), down, down_axis)


def for_chunks(count: jax.Array, tiles: GroupedTiles, body: Callable[[Any], None]) -> None:
    """Calls `body` with the slice of each chunk that holds any of the first `count` rows."""
    size = tiles.chunk
    repeat(pieces_of(count, size), lambda chunk: body(pl.ds(pl.multiple_of(chunk * size, size), size)))


def fitting_tiles(x: Any, mlp: Mlp, chip: Chip, *, row_bytes: int) -> list[GroupedTiles]:
    """The tiles that fit, best first, for a kernel whose buffers take `row_bytes` for each row."""
    _, hidden, width = mlp.up.values.shape
    hidden, out = round_up(hidden, LANES), round_up(mlp.down.values.shape[2], LANES)
    sides = [(mlp.up, hidden), (mlp.down, out)] + ([] if mlp.gate is None else [(mlp.gate, hidden)])

    def vmem(tiles: GroupedTiles) -> int:
        blocks = sum(2 * tiles.width * side * weight.values.dtype.itemsize for weight, side in sides)
        # Mosaic may keep a loaded or widened block, and a chunk's values, in VMEM of its own.
        loaded = tiles.width * max(hidden, out) * x.dtype.itemsize
        values = tiles.chunk * (hidden * x.dtype.itemsize + 4 * out + 16 * tiles.width)
        vectors = 2 * 2 * 8 * 4 * (out + 2 * tiles.width)
        total: int = tiles.rows * row_bytes + blocks + loaded + values + vectors
        return total

    rows = x.shape[0]
    most = round_up(rows, SUBLANES if rows <= LANES else LANES)
    heights = {min(height, most) for height in (16, 32, 64, 128, 256, 384, 512, 768, 1024)}
    widths = {min(size, round_up(width, LANES)) for size in (128, 256, 512)}
    candidates = [GroupedTiles(height, min(height, LANES), size) for height in heights for size in widths]

    def merit(tiles: GroupedTiles) -> tuple[int, ...]:
        # The matrix unit is up to 256 wide. After that, taller visits read the weights less often.
        fills = tiles.width >= min(256, width)
        return min(tiles.rows, LANES), fills, tiles.rows, -round_up(width, tiles.width), tiles.width

    return sorted((tiles for tiles in candidates if vmem(tiles) <= vmem_limit(chip)), key=merit, reverse=True)


def compiler_params(chip: Chip) -> Any:
    # Visits depend on each other, so they must run in order on one core.
    return pltpu.CompilerParams(dimension_semantics=("arbitrary",) * 2, vmem_limit_bytes=vmem_limit(chip))


def choose_tiles(tiles: GroupedTiles | None, candidates: list[GroupedTiles], chip: Chip) -> GroupedTiles:
    if tiles is None:
        if not candidates:
            raise ValueError(f"No tile of these experts fits the VMEM of a {chip.name}.")
        return candidates[0]
    if min(tiles.rows, tiles.chunk, tiles.width) < 1 or (
        tiles.chunk % SUBLANES or tiles.rows % tiles.chunk or tiles.width % LANES
    ):
        raise ValueError(
            f"{tiles} needs rows in whole chunks, chunks in multiples of {SUBLANES}, "
            f"and a width in multiples of {LANES}."
        )
    return tiles


def check_experts(x: Any, mlp: Mlp, out_dtype: Any) -> None:
    if mlp.up.values.ndim != 3 or not mlp.up.values.shape[0]:
        raise ValueError(f"Grouped weights need one or more experts in front, not {mlp.up.values.shape}")
    check_operands(x, mlp, out_dtype, mlp.up.values.shape[:1])
