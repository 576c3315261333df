"""Lends results' memory to temporaries that are dead before the results are written."""

from __future__ import annotations

from collections.abc import Sequence

from jax_tenon.compiler.loops.block import Alias, Block, Branch, Call, Loop, Move
from jax_tenon.compiler.loops.expr import Buffer

_MIN_LENT_BYTES = 64 << 10
_MAX_LENDERS = 64  # keeps the search linear in the size of the program


def lend_results(entry: Block, arguments: Sequence[Buffer], results: Sequence[Buffer]) -> None:
    spans: dict[Buffer, tuple[int, int]] = {}
    fixed = {*arguments, *results}
    for time, item in enumerate(entry.items):
        buffers = (
            [item.source, item.target]
            if isinstance(item, Move)
            else [x.buffer for x in (*item.reads, *item.writes)]
        )
        for buffer in (x.final for x in buffers if not isinstance(item, Alias)):
            spans[buffer] = spans.get(buffer, (time,))[0], time
            if isinstance(item, Move | Loop | Branch | Call) or buffer.constant is not None:
                fixed.add(buffer)  # these steps go by the size of the whole buffer
    lenders = sorted(
        {x for x in results if x in spans}.difference(arguments), key=lambda x: (-x.size, spans[x], x.label)
    )
    busy = {x: [(spans[x][0], len(entry.items))] for x in reversed(lenders[:_MAX_LENDERS])}
    borrowers = [x for x in spans if x not in fixed and x.size >= _MIN_LENT_BYTES]
    # What is large and long-lived adds the most to the arena's peak.
    for buffer in sorted(borrowers, key=lambda x: x.size * (spans[x][0] - spans[x][1])):
        first, last = spans[buffer]
        for lender, taken in busy.items():
            if lender.size >= buffer.size and all(last < start or first > end for start, end in taken):
                taken.append((first, last))
                buffer.replacement = lender
                break
