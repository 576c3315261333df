"""Regions of scalars: the combiners and comparators of reductions, scatters and sorts."""

from __future__ import annotations

from collections.abc import Sequence

from jax_tenon.errors import UnsupportedError
from jax_tenon.graph.builder import emit
from jax_tenon.graph.ir import Graph, Value
from jax_tenon.graph.ops import ELEMENTWISE, Op, Shape


def is_elementwise(region: Graph) -> bool:
    return all(v.shape == () and (v.op in ELEMENTWISE or v.op is Op.CONSTANT) for v in region.values)


def require_elementwise(region: Graph) -> None:
    for value in region.values:
        if value.shape != () or not (value.op in ELEMENTWISE or value.op is Op.CONSTANT):
            raise UnsupportedError(
                f"Tenon does not support {value.op} of {[x.type for x in value.operands]} in the body of a "
                f"reduction, scatter, sort or map, at {value.origin.line or 'an unknown line'}"
            )


def spread(region: Graph, arrays: Sequence[Value], shape: Shape) -> dict[Value, Value]:
    """Applies the region at every position of the arrays, and maps each of its values to an array."""
    require_elementwise(region)
    copies = dict(zip(region.parameters, arrays, strict=True))
    for v in region.values:
        copies[v] = emit(v.op, [copies[x] for x in v.operands], v.dtype, shape, v.attribute)
    return copies
