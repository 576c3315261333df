"""A scatter into several arrays at once, as scatters into one."""

from __future__ import annotations

from collections.abc import Sequence

from jax_tenon.graph import array as xp
from jax_tenon.graph.builder import emit, trace
from jax_tenon.graph.ir import Graph, Value
from jax_tenon.graph.ops import Op
from jax_tenon.graph.rewrite import inline
from jax_tenon.graph.types import I32, I64
from jax_tenon.passes.decompose.table import decomposes


def separate(region: Graph) -> list[Graph] | None:
    """A region of (*left, *right) as one region for each pair, if no result reads another's pair."""
    count = len(region.results)
    reads = {parameter: {i % count} for i, parameter in enumerate(region.parameters)}
    for value in region.values:
        reads[value] = set().union(*(reads[x] for x in value.operands))
    if region.has_effect or any(reads[result] - {i} for i, result in enumerate(region.results)):
        return None

    def only(i: int) -> Graph:
        def combine(left: Value, right: Value) -> Value:
            arguments = [xp.full(p.shape, 0, p.dtype) for p in region.parameters]
            arguments[i::count] = left, right
            return inline(region, arguments)[i]

        return trace(combine, [p.type for p in region.parameters[i::count]])

    return [only(i) for i in range(count)]


@decomposes(Op.JOINT_SCATTER)
def joint_scatter(value: Value) -> Sequence[Value]:
    count = len(value.types)
    arrays, updates = value.operands[:count], value.operands[count : 2 * count]
    keep, *starts = value.operands[2 * count :]
    if not keep.size or not arrays[0].size:
        return arrays
    regions = separate(value.regions[0])
    if regions is None:
        return _one_update_at_a_time(value, arrays, updates, keep, starts)
    results = []
    for x, update, region in zip(arrays, updates, regions, strict=True):
        combines = () if region.results[0] is region.parameters[1] else (region,)
        results.append(emit(Op.SCATTER, (x, update, keep, *starts), *x.type, value.attribute, combines))
    return results


def _one_update_at_a_time(
    value: Value, arrays: Sequence[Value], updates: Sequence[Value], keep: Value, starts: Sequence[Value]
) -> list[Value]:
    count, shape, size = len(arrays), arrays[0].shape, arrays[0].size
    index = I32 if max(size, keep.size) <= I32.limits[1] else I64
    numbering = xp.reshape(xp.iota((size,), 0, index), shape)
    targets = emit(Op.GATHER, (numbering, *starts), index, keep.shape, value.attribute)

    def element(x: Value, position: Value) -> Value:
        return xp.at(xp.dynamic_slice(x, [position], (1,)), 0)

    def step(i: Value, *operands: Value) -> list[Value]:
        carries = operands[:count]
        target, kept, *incoming = (element(x, i) for x in operands[count:])
        old = [element(x, target) for x in carries]
        new = inline(value.regions[0], [*old, *incoming])
        written = (xp.at(xp.where(kept, a, b), None) for a, b in zip(new, old, strict=True))
        return [i + 1, *(xp.dynamic_update(x, y, [target]) for x, y in zip(carries, written, strict=True))]

    flat = [xp.reshape(x, (x.size,)) for x in (*arrays, targets, keep, *updates)]
    carries = [xp.full((), 0, index), *flat[:count]]
    _, *results = xp.while_loop(lambda i, *_: i < keep.size, step, carries, flat[count:])
    return [xp.reshape(x, shape) for x in results]
