"""What stages read from memory and not from a cache, such as one layer's state in a large model."""

from __future__ import annotations

from contextlib import ExitStack

from jax_tenon.compiler.graph.types import U8
from jax_tenon.compiler.llvm import memory
from jax_tenon.compiler.loops.block import Block
from jax_tenon.compiler.loops.expr import Form
from jax_tenon.compiler.loops.index import by_serial
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.values import CACHE_LINE
from jax_tenon.compiler.targets.cpu.blocking import whole
from jax_tenon.compiler.targets.cpu.context import Context
from jax_tenon.compiler.targets.cpu.matmul.lookahead import regions

MAX_CACHED_BYTES = 16 << 20
_FETCHED_BYTES = range(16 << 10, 256 << 10)


def mark_cold_reads(block: Block) -> None:
    """An array that the block does not compute is cold, if all such arrays together overflow the caches."""
    fresh = {x for item in block.items for x in item.writes if x not in item.updates}
    for item in block.items:
        fresh.update(new for new, old in item.updates.items() if old in fresh)
        for inner in item.blocks:
            mark_cold_reads(inner)
    given = {x for item in block.items for x in item.reads} - fresh
    if sum(x.bytes for x in given) <= MAX_CACHED_BYTES:
        return
    for stage in block.items:
        if isinstance(stage, Stage):
            touched = {x.access.array: stage.trips(x.axes) * x.dtype.size for x in stage.accesses}
            stage.cold_bytes = sum(min(x.bytes, touched[x]) for x in stage.reads if x in given)


def prefetch_cold_reads(context: Context, stage: Stage) -> None:
    """Fetches a reduction's input in the order in which it lies, if it is too short for a stream."""
    if not stage.reductions or stage.cold_bytes < _FETCHED_BYTES.start:
        return
    evaluator = context.evaluator
    loads = [x for x in stage.accesses if x.op is Form.LOAD and not x.inputs and not x.access.checks]
    short = [x for x in loads if stage.trips(x.axes) * x.dtype.size in _FETCHED_BYTES]
    for region in regions(short, whole(sorted(stage.loop_axes, key=by_serial))):
        with ExitStack() as loops:
            for axis in region.axes:
                loops.enter_context(evaluator.loop(axis))
            start = evaluator.address(region.access.access.array, region.offset)
            with context.function.loop(0, region.run, CACHE_LINE) as line:
                memory.prefetch(memory.advance(start, line, U8), level=2)
