"""A program after fusion: blocks of items that read and write arrays."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jax_tenon.choices.options import Chooser, current_chooser
from jax_tenon.compiler.graph import ops
from jax_tenon.compiler.graph.ir import Origin
from jax_tenon.compiler.loops.expr import Array, Buffer

if TYPE_CHECKING:
    from jax_tenon.compiler.loops.stage import Stage


@dataclass(eq=False, kw_only=True)
class Item:
    reads: list[Array] = field(default_factory=list)
    writes: list[Array] = field(default_factory=list)
    # Written arrays that start out as another's contents, and take over its memory if it is free.
    updates: dict[Array, Array] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    fused: list[Origin] = field(default_factory=list)  # the operations that it computes, for people
    blocks: list[Block] = field(default_factory=list)
    chooser: Chooser | None = field(default_factory=current_chooser)  # if it is made for a tuned kernel

    @property
    def stages(self) -> list[Stage]:
        """The loop nests that a kernel runs."""
        return []

    def may_overwrite(self, written: Array, read: Array) -> bool:
        """Whether the item works even if the two arrays share their memory."""
        return False

    def describe_schedule(self) -> str:
        return ""

    def inner_items(self) -> Iterator[Item]:
        return (inner for block in self.blocks for inner in block.walk())

    def buffers(self) -> list[Buffer]:
        """Those that the item itself uses, once arrays have them."""
        return [array.buffer.final for array in (*self.reads, *self.writes)]


@dataclass(eq=False)
class Block:
    parameters: list[Array]
    items: list[Item]
    results: list[Array]

    def walk(self) -> Iterator[Item]:
        for item in self.items:
            yield item
            for block in item.blocks:
                yield from block.walk()


@dataclass(eq=False)
class Alias(Item):
    """The written array is the read one's bytes under another shape."""


@dataclass(eq=False)
class Loop(Item):
    """`updates` are the carries and `reads` the invariants. `blocks` are the condition and the body."""

    trips: int | None

    def buffers(self) -> list[Buffer]:
        return super().buffers() + [array.buffer.final for array in self.blocks[0].results]


@dataclass(eq=False)
class Branch(Item):
    selector: Array
    arguments: list[Array]  # of every block; those that are updated stand as their results


@dataclass(eq=False)
class Call(Item):
    call: ops.Call
    operands: list[Array]  # an aliased one stands as its result


@dataclass(eq=False)
class Move(Item):
    source: Buffer
    target: Buffer

    def buffers(self) -> list[Buffer]:
        return [self.source.final, self.target.final]
