"""Lays out the memory in which a kernel keeps its matmuls' packed weights from run to run.

The core grants it only once the weights have come back unchanged. Until then, and past the core's limit,
the kernel packs into scratch memory. The bits are the same either way.
"""

from __future__ import annotations

from jax_tenon.compiler.loops.contraction import points
from jax_tenon.compiler.loops.expr import Buffer, Form, post_order
from jax_tenon.compiler.loops.index import Axis, Index, by_serial, row_major
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.cpu.kernel import Kernel
from jax_tenon.compiler.targets.cpu.matmul.schedule import MatmulSchedule
from jax_tenon.executable.program import PACK_HEADER_BYTES
from jax_tenon.support.structs import NamedTuple

_MIN_BYTES = 64 << 10
_MAX_ROWS = 512  # more repay their packing anyway
_MAX_GROWTH = 1.5  # so narrow and quantised weights are never kept widened
_MIN_REPEATS = 8  # of a kernel in one run, which repay the memory at once


class Region(NamedTuple):
    """A tile's part of the cache."""

    state: Index  # the place of its byte in the header
    start: Index


def steady_reads(kernel: Kernel) -> tuple[int, ...]:
    """The positions of the arrays whose packed form might be kept."""
    if not any(stage.matmul for stage in kernel.stages):
        return ()
    return tuple(i for i, x in enumerate(kernel.reads) if x.buffer.final.is_steady and x.bytes >= _MIN_BYTES)


def cache_argument(kernel: Kernel, size: int, sources: tuple[int, ...]) -> Buffer:
    """A zero, in whose place the core may pass the cache."""
    buffer = Buffer(8, "pack cache", bytes(8))
    if sources:
        is_repeated = kernel.stages[0].repeats >= _MIN_REPEATS
        buffer.packs = size, [kernel.reads[i].buffer.final for i in sources], is_repeated
    return buffer


class PackLayout:
    def __init__(self, kernel: Kernel) -> None:
        self._steady = {kernel.reads[i]: i for i in steady_reads(kernel)}
        self._states = 1  # the first byte says that there is a cache
        self.bytes = PACK_HEADER_BYTES
        self.sources: tuple[int, ...] = ()

    def reserve(self, stage: Stage, how: MatmulSchedule, size: int) -> Region | None:
        """Room for `size` bytes for each tile with another rhs. None if keeping that would not pay."""
        rhs = how.dims.rhs
        arrays = {x.access.array for x in post_order([rhs]) if x.op is Form.LOAD}
        varying: list[Axis] = sorted(rhs.axes - stage.loop_axes, key=by_serial)
        count = points(varying)
        if not arrays or not arrays <= self._steady.keys() or how.dims.sizes[0] > _MAX_ROWS:
            return None
        if not _MIN_BYTES <= count * size <= _MAX_GROWTH * max(x.bytes for x in arrays):
            return None
        if self._states + count > PACK_HEADER_BYTES:
            return None
        number = row_major([x.index for x in varying], [x.extent for x in varying])
        region = Region(number + self._states, number * size + self.bytes)
        self._states, self.bytes = self._states + count, self.bytes + count * size
        self.sources = tuple(sorted({*self.sources, *map(self._steady.__getitem__, arrays)}))
        return region
