"""Brings MXFP4 scales to registers. They are arranged so that a lane's word holds four of its own."""

from __future__ import annotations

import math

import flydsl.expr as fx

from jax_tenon_rocm.chips import WAVE
from jax_tenon_rocm.flydsl_kernels.plan import ATOM, SCALE_BLOCKS, SCALE_LINES, Factor
from jax_tenon_rocm.flydsl_kernels.staging import Region, Staging
from jax_tenon_rocm.flydsl_kernels.tracing import Value, buffer, registers, uniform

_FRAGMENTS = SCALE_LINES // ATOM  # that share a word


class Scales:
    """In memory they are words, [matrix, band of lines, depth tile, lane]."""

    def __init__(self, factor: Factor, region: Region, side: Staging, pointer: Value) -> None:
        bands = math.ceil(factor.lines / SCALE_LINES)
        band = (region.first_line + side.line(0, 0)) // SCALE_LINES
        self.copies = side.fragments // _FRAGMENTS
        self._pointer, self._depth_tiles = pointer, region.depth_tiles
        self._pitch = math.ceil(factor.depth / 32 / SCALE_BLOCKS) * WAVE
        self._first = (fx.Int64(region.matrix) * bands + fx.Int64(band)) * self._pitch
        # LLVM clamps in a vector register, and would then loop over the lanes at every load.
        self._count = uniform(fx.max(fx.min(bands - band, fx.Int32(self.copies)), fx.Int32(0))) * self._pitch
        self._fetched, self._arrived, self._used = (registers(self.copies, fx.Int32) for _ in range(3))

    def fetch(self, depth_tile: Value) -> None:
        count = (depth_tile < self._depth_tiles).select(self._count, fx.Int32(0))
        window = buffer(self._pointer, fx.Int32, self._first + fx.Int64(depth_tile * WAVE), count)
        words = fx.make_view(window, fx.make_layout((1, WAVE, self.copies), (1, 1, self._pitch)))
        lane = fx.Int32(fx.thread_idx.x) % WAVE
        for band in range(self.copies):
            self._fetched[band] = words[0, lane, band]

    def commit(self) -> None:
        self._arrived.store(self._fetched.load())

    def use(self) -> None:
        self._used.store(self._arrived.load())

    def of(self, fragment: int, step: int) -> tuple[Value, int]:
        """A word, and the byte of it that scales the lane's block."""
        return self._used[fragment // _FRAGMENTS], step * _FRAGMENTS + fragment % _FRAGMENTS
