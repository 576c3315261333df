"""Checks that fusion gave every array a writer."""

from __future__ import annotations

from collections.abc import Hashable

from jax_tenon.compiler.fusion.fuse import Fusion, Reshaped
from jax_tenon.compiler.fusion.groups import FusionGroup
from jax_tenon.compiler.fusion.recompute import can_inline
from jax_tenon.compiler.graph.ops import Op


class MalformedFusionError(AssertionError):
    pass


def verify_fusion(fusion: Fusion) -> None:
    written: set[Hashable] = set()
    for step in fusion.steps:
        if isinstance(step, FusionGroup):
            if (step.special is None) == (not step.outputs):
                raise MalformedFusionError("a fusion group needs either outputs or a special op")
            written.update([step.special], (output.target for output in step.outputs))
        else:
            written.add(step.target if isinstance(step, Reshaped) else step)
    for value in fusion.stored - written:
        needs_no_step = value.op in (Op.CONSTANT, Op.RESULT, Op.AFTER_ALL) and not can_inline(value)
        if value.size and not needs_no_step:
            raise MalformedFusionError(f"{value} is stored, but no step writes it")
    for key, value in fusion.copies.items():
        if key not in written:
            raise MalformedFusionError(f"{value} is copied, but no step writes the copy")
    for regions in fusion.regions.values():
        for region in regions:
            verify_fusion(region)
