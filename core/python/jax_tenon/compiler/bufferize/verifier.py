"""Checks that no buffer is overwritten while its array is live, and that steps use only slots that exist."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from jax_tenon.compiler.loops.block import Alias, Block, Branch, Item, Loop, Move
from jax_tenon.compiler.loops.expr import Array, Buffer
from jax_tenon.compiler.loops.verifier import MalformedBlockError, describe_item, verify_block
from jax_tenon.executable import program


def verify_buffers(block: Block, destinations: Sequence[Buffer]) -> None:
    """`destinations` are the buffers in which the block must leave its results."""
    verify_block(block)
    _trace(block, destinations)


def _trace(block: Block, destinations: Sequence[Buffer], invariants: Sequence[Array] = ()) -> None:
    """Runs the block symbolically, tracking which arrays each buffer holds."""
    used = [x for item in block.items for x in (*item.reads, *item.updates.values(), *item.writes)]
    arrays = (*block.parameters, *used, *block.results)
    if not all(hasattr(x, "buffer") and x.buffer.final.size >= x.bytes for x in arrays):
        raise MalformedBlockError("an array has no buffer, or one that is too small")
    contents: defaultdict[Buffer, set[Array]] = defaultdict(set)
    for array in (*block.parameters, *(x for x in arrays if x.elements is not None)):
        contents[array.buffer.final].add(array)

    def holds(buffer: Buffer, array: Array) -> bool:
        return not array.bytes or array in contents[buffer.final]

    for number, item in enumerate(block.items):
        if isinstance(item, Move):
            contents[item.target.final] = set(contents[item.source.final])
        elif isinstance(item, Alias):
            if holds(item.writes[0].buffer, item.reads[0]):
                contents[item.writes[0].buffer.final].add(item.writes[0])
        else:
            if not all(holds(x.buffer, x) for x in item.reads):
                raise MalformedBlockError(f"{describe_item(item, number)} reads an overwritten array")
            if not all(holds(new.buffer, old) or holds(new.buffer, new) for new, old in item.updates.items()):
                raise MalformedBlockError(f"{describe_item(item, number)} updates the wrong buffer")
            _trace_inner(item)
            contents.update({x.buffer.final: {x} for x in item.writes})
    if not all(map(holds, destinations, block.results)):
        raise MalformedBlockError("a block does not leave a result in its destination")
    if not all(holds(x.buffer, x) for x in invariants):
        raise MalformedBlockError("a loop overwrites an array that its next trip reads")


def _trace_inner(item: Item) -> None:
    results = [x.buffer for x in item.writes]
    if isinstance(item, Loop):
        condition, body = item.blocks
        _trace(condition, (), condition.parameters)
        _trace(body, results, body.parameters[len(results) :])
    elif isinstance(item, Branch):
        for block in item.blocks:
            _trace(block, results)


def verify_steps(steps: Sequence[program.Step], slots: Sequence[program.Slot]) -> None:
    for step in program.walk(steps):
        if isinstance(step, program.Copy):
            used = [step.source, step.target]
        else:
            used = list(step.arguments) if isinstance(step, program.Launch) else []
        if not all(0 <= slot < len(slots) for slot in used):
            raise MalformedBlockError(f"{step} uses a slot that does not exist")
        if isinstance(step, program.Copy) and slots[step.source].size != slots[step.target].size:
            raise MalformedBlockError(f"{step} copies between slots of different sizes")
