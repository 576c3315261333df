"""Dead store elimination."""

from __future__ import annotations

from dataclasses import replace

from jax_tenon.compiler.loops.block import Block
from jax_tenon.compiler.loops.stage import Stage


def eliminate_dead_stores(block: Block) -> None:
    """Drops stores that no later item reads. Multi-output fusion leaves them if one group has every use."""
    live, kept = set(block.results), []
    for item in reversed(block.items):
        if isinstance(item, Stage) and not live.issuperset(item.writes):
            stores = tuple(x for x in item.stores if x.access.array in live)
            if not stores:
                continue
            item = replace(item, stores=stores)
        for inner in item.blocks:
            eliminate_dead_stores(inner)
        live.update(item.reads, item.updates.values())
        kept.append(item)
    block.items = kept[::-1]
