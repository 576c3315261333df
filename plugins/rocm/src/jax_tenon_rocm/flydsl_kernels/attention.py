"""Decides whether the flash-attention kernel fits a pattern, and how it is launched."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jax_tenon.codegen import Arrangement, Attention, Declined, LibraryKernel
from jax_tenon_rocm.chips import WAVE, Chip
from jax_tenon_rocm.flydsl_kernels.toolchain import Source, build

THREADS = 4 * WAVE
ROWS = 128  # of a group of threads. A row is one query of one head
KEYS = 64  # of a tile
PIECE = 8  # the elements in a load of 16 bytes
WIDEST = 256
REACH = 1 << 28  # no element of a tile is this far from its first


@dataclass(frozen=True)
class Plan:
    pattern: Attention
    chip_name: str

    @property
    def group(self) -> int:
        """The heads that share a key. Their rows go side by side, so that they share its tiles too."""
        return self.pattern.heads // self.pattern.key_heads

    @property
    def rows(self) -> int:
        return self.pattern.queries * self.group

    @property
    def row_tiles(self) -> int:
        return -(-self.rows // ROWS)

    @property
    def stored_width(self) -> int:
        """Of the operands in global memory."""
        return -(-self.pattern.width // PIECE) * PIECE

    @property
    def tile_width(self) -> int:
        """Of the tiles in LDS."""
        return max(32, 1 << (self.pattern.width - 1).bit_length())


def claim_attention(pattern: Attention, chip: Chip) -> LibraryKernel | Declined:
    p, plan = pattern, Plan(pattern, chip.name)
    groups = p.batch * p.key_heads * plan.row_tiles
    if p.type not in ("bfloat16", "float16"):
        return Declined(f"flash attention takes bfloat16 and float16, not {p.type}")
    if p.width > WIDEST:
        return Declined(f"flash attention takes heads up to {WIDEST} wide, not {p.width}")
    if max((ROWS + 1) * p.heads * plan.stored_width, plan.rows, p.keys, groups * THREADS // 16) >= REACH:
        return Declined("the arrays are too large for flash attention's 32-bit counters")
    writer = f"{__package__}.attention_kernel:write"
    source = Source("attention", writer, (plan,), 4, THREADS, waves_per_simd=1 if p.width > 128 else 2)
    kernel = build(source, chip, (groups, 1, 1), f"flash attention, in tiles of {ROWS} rows by {KEYS} keys")
    if isinstance(kernel, Declined) or plan.stored_width == p.width:
        return kernel
    query, key = ((p.batch, *x, plan.stored_width) for x in ((p.queries, p.heads), (p.keys, p.key_heads)))
    return replace(kernel, arrangements=tuple(Arrangement(x, x, (0, 1, 2, 3)) for x in (query, key, key)))
