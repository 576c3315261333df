"""Buffer reuse: puts a temporary in a result's buffer, if it is dead before that result is written."""

from __future__ import annotations

from jax_tenon.compiler.bufferize.signature import Signature
from jax_tenon.compiler.loops.block import Alias, Block, Branch, Call, Loop, Move
from jax_tenon.compiler.loops.expr import Buffer

_MIN_REUSED_BYTES = 64 << 10
_MAX_REUSED_RESULTS = 64  # keeps the search linear in the size of the program


def reuse_buffers(entry: Block, signature: Signature) -> None:
    arguments, results, _ = signature
    live_ranges: dict[Buffer, tuple[int, int]] = {}
    fixed = {*arguments, *results}
    for time, item in enumerate(entry.items):
        buffers = (
            [item.source, item.target]
            if isinstance(item, Move)
            else [x.buffer for x in (*item.reads, *item.writes)]
        )
        for buffer in (x.final for x in buffers if not isinstance(item, Alias)):
            live_ranges[buffer] = live_ranges.get(buffer, (time,))[0], time
            if isinstance(item, Move | Loop | Branch | Call) or buffer.constant is not None:
                fixed.add(buffer)  # these steps take their size from the buffer, so it must not grow
    reusable = sorted(
        {x for x in results if x in live_ranges}.difference(arguments),
        key=lambda x: (-x.size, live_ranges[x], x.label),
    )
    occupied = {x: [(live_ranges[x][0], len(entry.items))] for x in reversed(reusable[:_MAX_REUSED_RESULTS])}
    temporaries = [x for x in live_ranges if x not in fixed and x.size >= _MIN_REUSED_BYTES]
    # What is large and long-lived adds the most to the arena's peak.
    for buffer in sorted(temporaries, key=lambda x: x.size * (live_ranges[x][0] - live_ranges[x][1])):
        first, last = live_ranges[buffer]
        for result, taken in occupied.items():
            if result.size >= buffer.size and all(last < start or first > end for start, end in taken):
                taken.append((first, last))
                buffer.replacement = result
                break
