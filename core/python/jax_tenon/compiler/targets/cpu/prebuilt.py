"""Launches of prebuilt kernels, which are part of the driver and read their sizes from a descriptor."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from jax_tenon.compiler.loops.expr import Array, Buffer
from jax_tenon.support.structs import NamedTuple


class Prebuilt(NamedTuple):
    """The kernel's arguments are the descriptor, the arrays, and any pack cache and scratch memory."""

    name: str  # the driver calls it `{runtime}_kernel_{name}`
    descriptor: Sequence[int]  # int64 each
    arrays: Sequence[Array]
    tasks: int
    cycles: float
    scratch_bytes: int = 0  # for each worker
    entry: str | None = None  # a generated function that calls it, with code that does not depend on sizes
    packs: tuple[int, tuple[int, ...]] | None = None  # the bytes of its pack cache, and the arrays in it

    def buffers(self) -> list[Buffer]:
        words = struct.pack(f"<{len(self.descriptor)}q", *self.descriptor)
        return [Buffer(len(words), "descriptor", words), *(array.buffer.final for array in self.arrays)]
