"""What a program is, apart from where its lines lie and what its operations are called."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from jax_tenon.compiler.frontend.attributes import Location
from jax_tenon.compiler.frontend.limits import DEEPEST_REGIONS
from jax_tenon.compiler.frontend.parse import parse


@dataclass(frozen=True)
class Identity:
    digest: str
    names: list[str]  # of each operation, in an order that depends only on the digest


def identify(code: bytes) -> Identity | None:
    """None for a program that nests too deeply to print."""
    module = parse(code)
    names = []
    waiting = [(module.operation, -1)]
    while waiting:
        outer, depth = waiting.pop()
        if depth > DEEPEST_REGIONS:
            return None
        for region in outer.regions:
            for block in region.blocks:
                for view in block.operations:
                    op = view.operation
                    names.append(Location(op).name)
                    if len(op.regions):
                        waiting.append((op, depth + 1))
    # The generic form leaves nothing out, and numbers values without regard to their names.
    text = module.operation.get_asm(binary=True, enable_debug_info=False, print_generic_op_form=True)
    return Identity(hashlib.blake2b(text, digest_size=32).hexdigest(), names)
