"""The prefix scan: the threads of a row scan one chunk of it at a time, and carry the total to the next."""

from __future__ import annotations

from dataclasses import dataclass

from jax_tenon.compiler.llvm.arithmetic import apply
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops.accumulators import Accumulator
from jax_tenon.compiler.loops.contraction import points
from jax_tenon.compiler.loops.expr import Array
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.gpu.axes import coalesced_order, contiguous_axis, next_power_of_two
from jax_tenon.compiler.targets.gpu.kernel import StageKernel, workgroups_for
from jax_tenon.compiler.targets.gpu.schedule import KernelSchedule
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.values import MAX_ACCESS_BYTES
from jax_tenon.compiler.targets.gpu.workgroup import Workgroup, divide, smin

_MIN_LENGTH = 32


@dataclass(frozen=True)
class ScanSchedule(KernelSchedule):
    row_axes: tuple[Axis, ...]
    threads_per_row: int


@dataclass(eq=False)
class Scan(StageKernel):
    schedule: ScanSchedule

    def workgroups(self, target: GpuTarget) -> int:
        return workgroups_for(points(self.schedule.row_axes), self.schedule.threads_per_row, target)

    def shared_bytes(self, target: GpuTarget) -> int:
        each = max(MAX_ACCESS_BYTES, 8 * target.threads // target.subgroup)
        return each if self.schedule.threads_per_row > target.subgroup else 0

    def may_overwrite(self, written: Array, read: Array) -> bool:
        """Threads past the end read the last row or element again, while another may be storing it."""
        return False

    def describe_schedule(self) -> str:
        return f"a scan by {self.schedule.threads_per_row} threads for each row"

    def emit(self, workgroup: Workgroup, number: Value) -> None:
        assert self.stage.scan is not None
        (axis, op), (store,) = self.stage.scan, self.stage.stores
        threads = self.schedule.threads_per_row
        row, rank, is_active = workgroup.assign_rows(number, threads, points(self.schedule.row_axes))
        carried = Accumulator.empty(workgroup.function, op, store.dtype)
        padded = -(-axis.extent // threads) * threads  # so that all threads reach every shuffle and barrier
        with (
            workgroup.at(self.schedule.row_axes, row),
            workgroup.strided_loop(padded, rank.like(0), threads, [carried]) as start,
        ):
            position = start + rank.cast(start.dtype)
            with workgroup.at([axis], smin(position, axis.extent - 1)):
                running, total = self._scan_across_threads(workgroup, workgroup.values(store.operands)[0])
                with workgroup.when(is_active & (position < axis.extent)):
                    workgroup.evaluator.store([store], [carried.prefix(running)])
            carried.add(total)

    def _combine(self, earlier: Value, later: Value) -> Value:
        assert self.stage.scan is not None
        return apply(self.stage.scan[1], [earlier, later], later.dtype)

    def _sklansky_step(
        self, workgroup: Workgroup, value: Value, position: Value, source: Value, half: int
    ) -> Value:
        """The second half of each block adds the `source` of the last lane of the first half.

        Consecutive prefixes then round alike, so a cumsum of positive floats never decreases.
        """
        earlier = workgroup.shuffle(source, (position & -half) - 1 & workgroup.target.subgroup - 1)
        return (position & half).ne(0).select(self._combine(earlier, value), value)

    def _scan_across_threads(self, workgroup: Workgroup, value: Value) -> tuple[Value, Value]:
        """The inclusive scan up to this thread, and the total of the row's threads."""
        subgroup = workgroup.target.subgroup
        for half in _halves(min(self.schedule.threads_per_row, subgroup)):
            value = self._sklansky_step(workgroup, value, workgroup.lane, value, half)
        if self.schedule.threads_per_row <= subgroup:
            return value, workgroup.shuffle(value, workgroup.lane | self.schedule.threads_per_row - 1)
        count, (own, lane) = self.schedule.threads_per_row // subgroup, divide(workgroup.thread, subgroup)
        totals = workgroup.shared_array(value.dtype, (workgroup.target.threads // subgroup,))
        with workgroup.when(lane.eq(subgroup - 1)):
            workgroup.write(totals, own, value)
        workgroup.barrier()
        sums = workgroup.read(totals, own & -count | lane & count - 1)
        workgroup.barrier()
        for half in _halves(count):
            value = self._sklansky_step(workgroup, value, own & count - 1, sums, half)
            sums = self._sklansky_step(workgroup, sums, lane, sums, half)
        return value, workgroup.shuffle(sums, lane.like(count - 1))


def _halves(count: int) -> list[int]:
    return [1 << i for i in range(count.bit_length() - 1)]


def plan_scan(stage: Stage, target: GpuTarget) -> Scan | None:
    """None if a thread for each row does better."""
    assert stage.scan is not None
    axis, store = stage.scan[0], stage.stores[0]
    rows = coalesced_order((x for x in stage.axes if x is not axis), store)
    is_along_memory = contiguous_axis(store, stage.axes) is axis
    if stage.ordered or axis.extent < _MIN_LENGTH or not (is_along_memory or points(rows) < target.threads):
        return None
    limit = target.subgroup if points(rows) * target.subgroup >= target.saturating_threads else target.threads
    return Scan(ScanSchedule(target.threads, rows, min(limit, next_power_of_two(axis.extent))), stage)
