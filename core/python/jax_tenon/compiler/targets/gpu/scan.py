"""A team of threads for each row of a running fold. They take it a stretch at a time."""

from __future__ import annotations

from dataclasses import dataclass

from jax_tenon.compiler.llvm.arithmetic import apply
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops.accumulators import Accumulator
from jax_tenon.compiler.loops.expr import Array
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.gpu.axes import far_to_near, nearest_axis, power_of_two_from, volume
from jax_tenon.compiler.targets.gpu.kernel import StageKernel, groups_for
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.values import WIDEST_ACCESS_BYTES
from jax_tenon.compiler.targets.gpu.workgroup import Group, divide, least

_MIN_LENGTH = 32


@dataclass(eq=False)
class Scan(StageKernel):
    rows: tuple[Axis, ...]
    team: int

    def groups(self, target: GpuTarget) -> int:
        return groups_for(volume(self.rows), self.team, target)

    def shared_bytes(self, target: GpuTarget) -> int:
        each = max(WIDEST_ACCESS_BYTES, 8 * target.threads // target.subgroup)
        return each if self.team > target.subgroup else 0

    def may_overwrite(self, written: Array, read: Array) -> bool:
        """Threads past the end read the last row or element again, while another may be storing it."""
        return False

    def describe_schedule(self) -> str:
        return f"a scan by {self.team} threads for each row"

    def emit(self, group: Group, number: Value) -> None:
        assert self.stage.scan is not None
        (axis, op), (store,) = self.stage.scan, self.stage.stores
        row, member, has_work = group.team(number, self.team, volume(self.rows))
        carried = Accumulator.empty(group.function, op, store.dtype)
        whole = -(-axis.extent // self.team) * self.team  # so that the team stays together
        with group.at(self.rows, row), group.share_out(whole, member.like(0), self.team, [carried]) as start:
            position = start + member.cast(start.dtype)
            with group.at([axis], least(position, axis.extent - 1)):
                running, total = self._across_team(group, group.values(store.operands)[0])
                with group.when(has_work & (position < axis.extent)):
                    group.evaluator.store([store], [carried.prefix(running)])
            carried.add(total)

    def _join(self, earlier: Value, later: Value) -> Value:
        assert self.stage.scan is not None
        return apply(self.stage.scan[1], [earlier, later], later.dtype)

    def _sklansky_step(self, group: Group, value: Value, position: Value, source: Value, half: int) -> Value:
        """The second half of each block takes in the last of the first, as that lane has it in `source`.

        Every prefix is so grouped as the one before it is, which keeps a running total from falling.
        """
        earlier = group.shuffle(source, (position & -half) - 1 & group.target.subgroup - 1)
        return (position & half).ne(0).select(self._join(earlier, value), value)

    def _across_team(self, group: Group, value: Value) -> tuple[Value, Value]:
        """The fold up to this member, and the whole team's."""
        subgroup = group.target.subgroup
        for half in _halves(min(self.team, subgroup)):
            value = self._sklansky_step(group, value, group.lane, value, half)
        if self.team <= subgroup:
            return value, group.shuffle(value, group.lane | self.team - 1)
        count, (own, lane) = self.team // subgroup, divide(group.thread, subgroup)
        totals = group.shared(value.dtype, (group.target.threads // subgroup,))
        with group.when(lane.eq(subgroup - 1)):
            group.write(totals, own, value)
        group.barrier()
        sums = group.read(totals, own & -count | lane & count - 1)
        group.barrier()
        for half in _halves(count):
            value = self._sklansky_step(group, value, own & count - 1, sums, half)
            sums = self._sklansky_step(group, sums, lane, sums, half)
        return value, group.shuffle(sums, lane.like(count - 1))


def _halves(count: int) -> list[int]:
    return [1 << i for i in range(count.bit_length() - 1)]


def scan(stage: Stage, target: GpuTarget) -> Scan | None:
    """None if a thread for each row does better."""
    assert stage.scan is not None
    axis, store = stage.scan[0], stage.stores[0]
    rows = far_to_near((x for x in stage.axes if x is not axis), store)
    is_along_memory = nearest_axis(store, stage.axes) is axis
    if stage.ordered or axis.extent < _MIN_LENGTH or not (is_along_memory or volume(rows) < target.threads):
        return None
    most = target.subgroup if volume(rows) * target.subgroup >= target.busy_threads else target.threads
    return Scan(stage, rows, min(most, power_of_two_from(axis.extent)))
