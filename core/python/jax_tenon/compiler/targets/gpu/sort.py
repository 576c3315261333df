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
from jax_tenon.compiler.targets.gpu.axes import next_power_of_two
from jax_tenon.compiler.targets.gpu.kernel import Kernel, workgroups_for
from jax_tenon.compiler.targets.gpu.schedule import KernelSchedule
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.values import MAX_ACCESS_BYTES, counter_type
from jax_tenon.compiler.targets.gpu.workgroup import Workgroup, divide, smin

_MAX_TILE = 2048
_COMPARISON_INSTRUCTIONS = 30  # with the loads and stores around it


class Order(NamedTuple):
    comparator: Combiner | None  # None for one unsigned key
    compared: tuple[int, ...]  # the operands of the sort that are keys

    def less(self, workgroup: Workgroup, first: list[Value], second: list[Value]) -> Value:
        if self.comparator is None:
            return first[0] < second[0]
        arguments = [workgroup.function.constant(0, x.dtype) for x in self.comparator.arguments]
        for operand, x, y in zip(self.compared, first, second):
            arguments[2 * operand : 2 * operand + 2] = x, y
        return workgroup.evaluator.combine(self.comparator, arguments)[0].cast(BOOL)


class Runs(NamedTuple):
    """Rows made of sorted runs of `width` entries. Only the first `kept` of each run are stored."""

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

    def write(self, workgroup: Workgroup, place: Value, entry: list[Value]) -> None:
        for array, value in zip(self.arrays, entry, strict=True):
            if array is not None:
                workgroup.write(array, place, value)


@dataclass(frozen=True)
class BitonicSortSchedule(KernelSchedule):
    tile: int  # entries
    threads_per_tile: int


@dataclass(eq=False)
class BitonicSort(Kernel):
    schedule: BitonicSortSchedule
    order: Order
    keys: tuple[Array, ...]
    types: tuple[DType, ...]  # of an entry's parts
    runs: Runs

    def __post_init__(self) -> None:
        self.reads, self.writes = list(dict.fromkeys(self.keys)), [x for x in self.runs.arrays if x]

    def workgroups(self, target: GpuTarget) -> int:
        return workgroups_for(self.runs.rows * self.runs.per_row, self.schedule.threads_per_tile, target)

    def shared_bytes(self, target: GpuTarget) -> int:
        entries = self.runs.width * target.threads // self.schedule.threads_per_tile
        return sum(entries * dtype.size + MAX_ACCESS_BYTES for dtype in self.types)

    def instructions(self, target: GpuTarget) -> int:
        exchanges = (
            -(-self.runs.width // (2 * self.schedule.threads_per_tile))
            * self.runs.width.bit_length() ** 2
            // 2
        )
        return self.workgroups(target) * exchanges * _COMPARISON_INSTRUCTIONS

    def describe_schedule(self) -> str:
        return f"a bitonic sort of tiles of {self.schedule.tile} in shared memory"

    def emit(self, workgroup: Workgroup, number: Value) -> None:
        f, runs, threads = workgroup.function, self.runs, self.schedule.threads_per_tile
        tile, rank, is_active = workgroup.assign_rows(number, threads, runs.rows * runs.per_row)
        places = [
            workgroup.shared_array(dtype, (workgroup.target.threads // threads, runs.width))
            for dtype in self.types
        ]
        base = divide(workgroup.thread, threads)[0] * runs.width
        row, run = divide(tile.cast(counter_type(runs.rows * runs.per_row * runs.width)), runs.per_row)
        start = run.cast(I32) * runs.width
        size = smin(runs.length - start, runs.width)
        with workgroup.strided_loop(runs.width, rank, threads) as i, workgroup.when(i < size):
            entry = [workgroup.read(x, row * runs.length + (start + i).cast(row.dtype)) for x in self.keys]
            for place, value in zip(places, [*entry, start + i]):
                workgroup.write(place, base + i, value)
        workgroup.barrier()
        # Every exchange puts the lesser first, so missing entries act as the greatest, and need no room.
        with f.loop(f.constant(0, I32), runs.width.bit_length() - 1) as level:
            with f.loop(f.constant(0, I32), level + 1) as step:
                distance = 1 << level - step
                with workgroup.strided_loop(runs.width // 2, rank, threads) as pair:
                    low = (pair & -distance) * 2 + (pair & distance - 1)
                    high = low ^ step.eq(0).select(2 * distance - 1, distance)
                    with workgroup.when(high < size):
                        self._exchange(workgroup, places, base + low, base + high)
                workgroup.barrier()
        with workgroup.strided_loop(runs.kept, rank, threads) as i, workgroup.when(is_active & (i < size)):
            entry = [workgroup.read(place, base + i) for place in places]
            runs.write(workgroup, tile.cast(row.dtype) * runs.kept + i.cast(row.dtype), entry)

    def _exchange(self, workgroup: Workgroup, places: list[Array], low: Value, high: Value) -> None:
        first, second = ([workgroup.read(place, at) for place in places] for at in (low, high))
        swaps = self.order.less(workgroup, second, first)
        if len(places) > len(self.keys):
            swaps |= (second[-1] < first[-1]) & ~self.order.less(workgroup, first, second)
        with workgroup.when(swaps):
            for place, x, y in zip(places, first, second, strict=True):
                workgroup.write(place, low, y)
                workgroup.write(place, high, x)


@dataclass(frozen=True)
class MergeSchedule(KernelSchedule):
    run_length: int  # of each of the two inputs


@dataclass(eq=False)
class MergeRuns(Kernel):
    """Merge path: a thread for each output finds by binary search how many before it came from each run."""

    schedule: MergeSchedule
    order: Order
    source: Runs
    merged: Runs

    def __post_init__(self) -> None:
        self.reads, self.writes = ([x for x in runs.arrays if x] for runs in (self.source, self.merged))

    def workgroups(self, target: GpuTarget) -> int:
        return workgroups_for(self.merged.size, 1, target)

    def instructions(self, target: GpuTarget) -> int:
        return self.workgroups(target) * self.source.kept.bit_length() * _COMPARISON_INSTRUCTIONS

    def describe_schedule(self) -> str:
        return f"a merge of sorted runs of {self.schedule.run_length}"

    def emit(self, workgroup: Workgroup, number: Value) -> None:
        f, source, merged = workgroup.function, self.source, self.merged
        point, _, is_active = workgroup.assign_rows(number, 1, merged.size)
        point = point.cast(counter_type(max(source.size, merged.size)))
        pair, rank = divide(point, merged.kept)
        row, pair = divide(pair, merged.per_row)
        left_size, right_size = source.filled(2 * pair), source.filled(2 * pair + 1)
        left = (row * source.per_row + 2 * pair) * source.kept

        def entry(place: Value) -> list[Value]:
            return [workgroup.read(array, place) for array in self.reads]

        with workgroup.when(is_active & (rank < left_size + right_size)):
            low, high = Variable(f.intrinsic("smax", rank - right_size, 0)), Variable(smin(rank, left_size))
            with f.forever() as go_on_if:
                go_on_if(low.get() < high.get())
                middle = low.get() + (high.get() - low.get() >> 1)
                right_first = self.order.less(
                    workgroup, entry(left + source.kept + (rank - middle - 1)), entry(left + middle)
                )
                low.set(right_first.select(low.get(), middle + 1))
                high.set(right_first.select(middle, high.get()))
            i = low.get()
            has_left, has_right = i < left_size, rank - i < right_size
            first = entry(left + smin(i, left_size - 1))
            second = entry(has_right.select(left + source.kept + (rank - i), left))
            takes_right = has_right & (~has_left | self.order.less(workgroup, second, first))
            merged.write(
                workgroup, point, [takes_right.select(y, x) for x, y in zip(first, second, strict=True)]
            )


def plan_sort(stage: Stage, target: GpuTarget) -> list[Kernel]:
    assert stage.sort is not None
    (along, writes_keys, comparator), (result,) = stage.sort.sorting, stage.writes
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

    runs = runs_of(max(2, min(_MAX_TILE, next_power_of_two(length), next_power_of_two(fitting + 1) // 2)))
    schedule = BitonicSortSchedule(target.threads, runs.width, min(target.threads, runs.width // 2))
    kernels: list[Kernel] = [
        BitonicSort(schedule, order, keys, types, runs, origin=stage.origin, fused=stage.fused)
    ]
    while runs.width < length:
        source, runs = runs, runs_of(2 * runs.width)
        merge = MergeSchedule(target.threads, source.kept)
        kernels.append(MergeRuns(merge, order, source, runs, origin=stage.origin, fused=stage.fused))
    return kernels
