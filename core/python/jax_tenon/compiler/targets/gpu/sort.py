"""Sorts tiles of each row by a bitonic network in shared memory, and then merges them in pairs.

An entry is its keys and, unless the keys are the result, its first position. That position breaks
ties, so the sort is stable. For the first k of a row, every run keeps only its first k.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from jax_tenon.api.errors import UnsupportedError
from jax_tenon.compiler.graph.types import BOOL, I32, DType
from jax_tenon.compiler.llvm.function import Variable
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops.expr import Array, Combiner, post_order
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.gpu.axes import power_of_two_from
from jax_tenon.compiler.targets.gpu.kernel import Kernel, groups_for
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.values import WIDEST_ACCESS_BYTES, counter_type
from jax_tenon.compiler.targets.gpu.workgroup import Group, divide, least

_LONGEST_TILE = 2048
_COMPARISON_STEPS = 30  # with the loads and stores around it


class Order(NamedTuple):
    comparator: Combiner | None  # None for one unsigned key
    compared: tuple[int, ...]  # the operands of the sort that are keys

    def less(self, group: Group, first: list[Value], second: list[Value]) -> Value:
        if self.comparator is None:
            return first[0] < second[0]
        arguments = [group.function.constant(0, x.dtype) for x in self.comparator.arguments]
        for operand, x, y in zip(self.compared, first, second):
            arguments[2 * operand : 2 * operand + 2] = x, y
        return group.evaluator.combine(self.comparator, arguments)[0].cast(BOOL)


class Runs(NamedTuple):
    """Rows whose stretches of `width` entries are each in order, with the first `kept` of each stored."""

    rows: int
    length: int
    width: int
    kept: int
    arrays: tuple[Array | None, ...]  # for each part of an entry; None if nothing needs it

    @property
    def per_row(self) -> int:
        return -(-self.length // self.width)

    @property
    def size(self) -> int:
        return self.rows * self.per_row * self.kept

    def filled(self, run: Value) -> Value:
        """How many entries the run holds. It may be the one past the last."""
        last = self.length - (self.per_row - 1) * self.width
        before_last = (run < self.per_row - 1).select(run.like(self.kept), 0)
        return run.eq(self.per_row - 1).select(min(last, self.kept), before_last)

    def write(self, group: Group, place: Value, entry: list[Value]) -> None:
        for array, value in zip(self.arrays, entry, strict=True):
            if array is not None:
                group.write(array, place, value)


@dataclass(eq=False)
class SortTiles(Kernel):
    order: Order
    keys: tuple[Array, ...]
    types: tuple[DType, ...]  # of an entry's parts
    runs: Runs

    def __post_init__(self) -> None:
        self.reads, self.writes = list(dict.fromkeys(self.keys)), [x for x in self.runs.arrays if x]

    def _team(self, target: GpuTarget) -> int:
        return max(1, min(target.threads, self.runs.width // 2))

    def groups(self, target: GpuTarget) -> int:
        return groups_for(self.runs.rows * self.runs.per_row, self._team(target), target)

    def shared_bytes(self, target: GpuTarget) -> int:
        entries = self.runs.width * target.threads // self._team(target)
        return sum(entries * dtype.size + WIDEST_ACCESS_BYTES for dtype in self.types)

    def steps(self, target: GpuTarget) -> int:
        exchanges = -(-self.runs.width // (2 * self._team(target))) * self.runs.width.bit_length() ** 2 // 2
        return self.groups(target) * exchanges * _COMPARISON_STEPS

    def describe_schedule(self) -> str:
        return f"a bitonic sort of tiles of {self.runs.width} in shared memory"

    def emit(self, group: Group, number: Value) -> None:
        f, runs, team = group.function, self.runs, self._team(group.target)
        tile, member, has_work = group.team(number, team, runs.rows * runs.per_row)
        places = [group.shared(dtype, (group.target.threads // team, runs.width)) for dtype in self.types]
        base = divide(group.thread, team)[0] * runs.width
        row, run = divide(tile.cast(counter_type(runs.rows * runs.per_row * runs.width)), runs.per_row)
        start = run.cast(I32) * runs.width
        size = least(runs.length - start, runs.width)
        with group.share_out(runs.width, member, team) as i, group.when(i < size):
            entry = [group.read(x, row * runs.length + (start + i).cast(row.dtype)) for x in self.keys]
            for place, value in zip(places, [*entry, start + i]):
                group.write(place, base + i, value)
        group.barrier()
        # Every exchange puts the lesser first, so missing entries act as the greatest, and need no room.
        with f.loop(f.constant(0, I32), runs.width.bit_length() - 1) as level:
            with f.loop(f.constant(0, I32), level + 1) as step:
                distance = 1 << level - step
                with group.share_out(runs.width // 2, member, team) as pair:
                    low = (pair & -distance) * 2 + (pair & distance - 1)
                    high = low ^ step.eq(0).select(2 * distance - 1, distance)
                    with group.when(high < size):
                        self._exchange(group, places, base + low, base + high)
                group.barrier()
        with group.share_out(runs.kept, member, team) as i, group.when(has_work & (i < size)):
            entry = [group.read(place, base + i) for place in places]
            runs.write(group, tile.cast(row.dtype) * runs.kept + i.cast(row.dtype), entry)

    def _exchange(self, group: Group, places: list[Array], low: Value, high: Value) -> None:
        first, second = ([group.read(place, at) for place in places] for at in (low, high))
        swaps = self.order.less(group, second, first)
        if len(places) > len(self.keys):
            swaps |= (second[-1] < first[-1]) & ~self.order.less(group, first, second)
        with group.when(swaps):
            for place, x, y in zip(places, first, second, strict=True):
                group.write(place, low, y)
                group.write(place, high, x)


@dataclass(eq=False)
class MergeRuns(Kernel):
    """A thread for each merged entry, which finds by bisection how many before it came from each run."""

    order: Order
    source: Runs
    merged: Runs

    def __post_init__(self) -> None:
        self.reads, self.writes = ([x for x in runs.arrays if x] for runs in (self.source, self.merged))

    def groups(self, target: GpuTarget) -> int:
        return groups_for(self.merged.size, 1, target)

    def steps(self, target: GpuTarget) -> int:
        return self.groups(target) * self.source.kept.bit_length() * _COMPARISON_STEPS

    def describe_schedule(self) -> str:
        return f"a merge of sorted runs of {self.source.kept}"

    def emit(self, group: Group, number: Value) -> None:
        f, source, merged = group.function, self.source, self.merged
        point, _, has_work = group.team(number, 1, merged.size)
        point = point.cast(counter_type(max(source.size, merged.size)))
        pair, rank = divide(point, merged.kept)
        row, pair = divide(pair, merged.per_row)
        left_size, right_size = source.filled(2 * pair), source.filled(2 * pair + 1)
        left = (row * source.per_row + 2 * pair) * source.kept

        def entry(place: Value) -> list[Value]:
            return [group.read(array, place) for array in self.reads]

        with group.when(has_work & (rank < left_size + right_size)):
            low, high = Variable(f.intrinsic("smax", rank - right_size, 0)), Variable(least(rank, left_size))
            with f.forever() as go_on_if:
                go_on_if(low.get() < high.get())
                middle = low.get() + (high.get() - low.get() >> 1)
                right_first = self.order.less(
                    group, entry(left + source.kept + (rank - middle - 1)), entry(left + middle)
                )
                low.set(right_first.select(low.get(), middle + 1))
                high.set(right_first.select(middle, high.get()))
            i = low.get()
            has_left, has_right = i < left_size, rank - i < right_size
            first = entry(left + least(i, left_size - 1))
            second = entry(has_right.select(left + source.kept + (rank - i), left))
            takes_right = has_right & (~has_left | self.order.less(group, second, first))
            merged.write(group, point, [takes_right.select(y, x) for x, y in zip(first, second, strict=True)])


def sort_kernels(stage: Stage, target: GpuTarget) -> list[Kernel]:
    assert stage.sort is not None
    (along, writes_keys, comparator), (result,) = stage.sort.detail, stage.writes
    compared: tuple[int, ...] = (0,)
    if comparator is not None:
        used = set(post_order(comparator.results))
        compared = tuple(sorted({i // 2 for i, x in enumerate(comparator.arguments) if x in used}))
    order, keys = Order(comparator, compared), tuple(stage.sort.operands[i].access.array for i in compared)
    types = tuple(x.dtype for x in keys) + (I32,) * (not writes_keys)
    length, wanted, rows = along.extent, result.shape[-1], stage.points
    fitting = target.shared_bytes // 2 // sum(dtype.size for dtype in types)
    if fitting < 2 * target.threads:
        raise UnsupportedError(f"Tenon does not support sorting by {len(keys)} keys at once on this device")

    def runs_of(width: int) -> Runs:
        if width >= length:
            return Runs(rows, length, width, wanted, (*[None] * (len(types) - 1), result))
        runs = Runs(rows, length, width, min(width, wanted), ())
        return runs._replace(arrays=tuple(Array(dtype, (runs.size,)) for dtype in types))

    runs = runs_of(max(2, min(_LONGEST_TILE, power_of_two_from(length), power_of_two_from(fitting + 1) // 2)))
    kernels: list[Kernel] = [SortTiles(order, keys, types, runs, origin=stage.origin, fused=stage.fused)]
    while runs.width < length:
        source, runs = runs, runs_of(2 * runs.width)
        kernels.append(MergeRuns(order, source, runs, origin=stage.origin, fused=stage.fused))
    return kernels
