"""Joins stages that can run tile by tile, so that what passes between them stays in cache."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from jax_tenon.loops.block import Block, Item, Loop
from jax_tenon.loops.cpu.blocking import block_size
from jax_tenon.loops.cpu.cost import CostModel
from jax_tenon.loops.cpu.kernel import Kernel, Member, Tiling
from jax_tenon.loops.cpu.partials import row_bytes, split_totals, splittable_axes
from jax_tenon.loops.cpu.target import CpuTarget
from jax_tenon.loops.cpu.tiling import kernels_of, partial_count, task_count
from jax_tenon.loops.expr import Array, Expr, Form
from jax_tenon.loops.index import Axis
from jax_tenon.loops.normalise import normalise
from jax_tenon.loops.stage import Stage

_LEAST_SHARED_BYTES = 192 << 10
_MOST_STAGES = 16
_GUESSED_TRIPS = 100
_LARGEST_TILE_BYTES = 640 << 10
_LEAST_PRODUCT_SIDE = 48  # a product packs its other factor again for each tile
_LEAST_CONTIGUOUS = 256
_SHALLOW = 128  # a product with a depth or a side this short is limited by memory
_MOST_PARTIAL_BYTES = 64 << 10


@dataclass
class _Cut:
    """One way to cut all the stages of a group alike."""

    extent: int
    axes: dict[Stage, Axis]
    dimensions: dict[Array, int]


@dataclass
class _Group:
    stages: list[Stage]
    cuts: list[_Cut]

    def is_partial(self, stage: Stage) -> bool:
        return any(cut.axes[stage] not in stage.axes for cut in self.cuts)


def make_kernels(block: Block, target: CpuTarget, repeats: int = 1) -> None:
    """Replaces the stages of the block, and of those inside it, with kernels."""
    readers = Counter(array for item in block.items for array in (*item.reads, *item.updates.values()))
    readers.update(block.results)
    for stage in block.items:
        if isinstance(stage, Stage):
            stage.repeats = repeats
    items: list[Item] = []
    for entry in _group(block.items, target):
        if isinstance(entry, Item):
            items.append(entry)
            for inner in entry.blocks:
                make_kernels(
                    inner, target, repeats * (entry.trips or _GUESSED_TRIPS if isinstance(entry, Loop) else 1)
                )
        elif len(entry.stages) == 1:
            items += kernels_of(entry.stages[0], target)
        else:
            items += _kernels(entry, readers, target)
    block.items = items


def _group(items: list[Item], target: CpuTarget) -> list[Item | _Group]:
    entries: list[Item | _Group] = []
    written_by: dict[Array, int] = {}
    writers = Counter(array for item in items for array in item.writes)
    for item in items:
        place = len(entries)
        if isinstance(item, Stage):
            can_join = not item.updates and item.ragged is None and all(writers[x] == 1 for x in item.writes)
            latest = max([written_by.get(array, -1) for array in item.reads], default=-1)
            host = entries[latest] if can_join and latest >= 0 else None
            joined = _joined(host, item, target) if isinstance(host, _Group) else None
            if joined is not None:
                place, entries[latest] = latest, joined
            else:
                cuts = [_extended(_Cut(axis.extent, {}, {}), item, axis) for axis in item.axes if can_join]
                entries.append(_Group([item], [cut for cut in cuts if cut]))
        else:
            entries.append(item)
        written_by.update(dict.fromkeys(item.writes, place))
    return entries


def _extended(cut: _Cut, stage: Stage, axis: Axis) -> _Cut | None:
    """The cut with the stage added, if tiles along this axis of it write their own parts of its arrays."""
    dimensions = dict(cut.dimensions)
    if axis in stage.axes:
        hoisted = (x for x in stage.reductions if x.axes <= set(stage.axes))
        if axis in stage.serial or any(axis not in x.axes for x in hoisted):
            return None
        for store in stage.stores:
            array, indices, _ = store.detail
            found = [
                d for d, index in enumerate(indices) if index.axis is axis and array.shape[d] == axis.extent
            ]
            if not found or dimensions.setdefault(array, found[0]) != found[0]:
                return None
    elif stage.product or axis not in splittable_axes(stage) or row_bytes([stage]) > _MOST_PARTIAL_BYTES:
        return None
    return _Cut(cut.extent, cut.axes | {stage: axis}, dimensions) if axis.extent == cut.extent else None


def _joined(group: _Group, stage: Stage, target: CpuTarget) -> _Group | None:
    made = {array for member in group.stages for array in member.writes}
    loads: list[Expr] = [x for x in stage.accesses if x.op is Form.LOAD and x.detail.array in made]
    if max(x.detail.array.bytes for x in loads) < _LEAST_SHARED_BYTES or len(group.stages) == _MOST_STAGES:
        return None
    cuts = []
    for cut in group.cuts:
        axes = {
            x.detail.indices[cut.dimensions[x.detail.array]].axis
            if x.detail.array in cut.dimensions
            else None
            for x in loads
        }
        axis = axes.pop()
        is_new = axis is not None and not axes and all(other.axes[stage] is not axis for other in cuts)
        if is_new and axis is not None and (extended := _extended(cut, stage, axis)):
            cuts.append(extended)
    joined = _Group([*group.stages, stage], cuts)
    return joined if cuts and _tile_sizes(joined, target) is not None else None


def _sides(stage: Stage) -> list[frozenset[Axis]]:
    assert stage.product is not None
    left, right = (x.axes.intersection(stage.axes) for x in stage.product.operands[1].operands)
    return [left - right, right - left]


def _tile_sizes(group: _Group, target: CpuTarget) -> list[int] | None:
    """Shrinks the tile, outermost cut first, until what the stages pass on fits in cache. None if it cannot."""
    cuts, products = group.cuts, [stage for stage in group.stages if stage.product]
    passed = [
        x for x in dict.fromkeys(x for stage in group.stages for x in stage.reads) if x in cuts[0].dimensions
    ]
    sizes = [cut.extent for cut in cuts]

    def footprint() -> float:
        return sum(array.bytes for array in passed) * math.prod(sizes) / math.prod(cut.extent for cut in cuts)

    def side_length(stage: Stage, side: frozenset[Axis]) -> int:
        cut_to = {cut.axes[stage]: size for cut, size in zip(cuts, sizes, strict=True)}
        return math.prod(cut_to.get(axis, axis.extent) for axis in side)

    wanted = min(target.l2_bytes / 2 if products else target.l1_bytes / 2, footprint() / (2 * target.threads))
    on_a_side = [any(cut.axes[stage] in side for stage in products for side in _sides(stage)) for cut in cuts]
    for i in sorted(
        range(len(cuts)), key=lambda i: (on_a_side[i], -passed[0].strides[cuts[i].dimensions[passed[0]]])
    ):
        cut = cuts[i]
        contiguous = min(array.strides[d] for array, d in cut.dimensions.items())
        least = -(-_LEAST_CONTIGUOUS // contiguous) if contiguous < 16 else 1
        for stage in products:
            for side in (side for side in _sides(stage) if cut.axes[stage] in side):
                least = max(least, -(-_LEAST_PRODUCT_SIDE * cut.extent // side_length(stage, side)))
        if any(group.is_partial(stage) and cut.axes[stage] not in stage.axes for stage in group.stages):
            least = max(least, 4)
        size = max(least, int(cut.extent * wanted / footprint()))
        sizes[i] = block_size(cut.extent, size, 16 if size > 64 else 2 if on_a_side[i] and size > 2 else 1)
        if on_a_side[i] and sizes[i] < min(least, cut.extent) * 2 // 3:
            sizes[i] = least
    for stage in products:
        assert stage.product is not None
        depth = math.prod(axis.extent for axis in stage.product.detail.axes)
        lengths = [
            (side_length(stage, side), math.prod(axis.extent for axis in side)) for side in _sides(stage)
        ]
        is_cut = any(tile < whole and tile < 4 * _LEAST_PRODUCT_SIDE for tile, whole in lengths)
        if is_cut and min(depth, *(whole for _, whole in lengths)) > _SHALLOW:
            return None
    tiles = math.prod(Tiling(cut.extent, size).count for cut, size in zip(cuts, sizes, strict=True))
    # Even a tile too large for the cache saves memory, if there are many.
    fits = footprint() <= _LARGEST_TILE_BYTES or (not products and tiles >= 4 * target.threads)
    return sizes if fits and tiles >= max(2, min(target.threads, 8)) else None


def _kernels(group: _Group, readers: Counter[Array], target: CpuTarget) -> list[Kernel]:
    sizes = _tile_sizes(group, target)
    assert sizes is not None
    tilings = [Tiling(cut.extent, size) for cut, size in zip(group.cuts, sizes, strict=True)]
    tiles = math.prod(tiling.count for tiling in tilings)
    cycles = sum(
        stage.flops / 32 if stage.product else CostModel(normalise(stage), target).cycles
        for stage in group.stages
    )
    totals = [stage for stage in group.stages if group.is_partial(stage)]
    task = Axis(
        partial_count(cycles, tiles, row_bytes(totals))
        if totals
        else min(tiles, 2 * task_count(cycles, target))
    )
    members, partials, finals = [], {}, []
    for stage in group.stages:
        running = stage
        if stage in totals:
            running, starts, final = split_totals(stage, task)
            partials |= starts
            finals += kernels_of(final, target)
        members.append(Member(running, tuple(cut.axes[stage] for cut in group.cuts)))
    inside = Counter(array for stage in group.stages for array in stage.reads)
    whole = [array for stage in group.stages if stage not in totals for array in stage.writes]
    transient = {x: tuple(cut.dimensions[x] for cut in group.cuts) for x in whole if inside[x] == readers[x]}
    return [Kernel(members, tilings, task, transient, partials), *finals]
