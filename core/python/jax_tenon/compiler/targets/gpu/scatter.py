"""Scatters whose indices may collide."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import BOOL, I64, U32, unsigned
from jax_tenon.compiler.llvm import memory
from jax_tenon.compiler.llvm.function import Variable
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.contraction import points
from jax_tenon.compiler.loops.expr import Access, Array, Expr, Form, Lookup, post_order
from jax_tenon.compiler.loops.index import Axis, row_major
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.gpu.kernel import StageKernel, workgroups_for
from jax_tenon.compiler.targets.gpu.schedule import KernelSchedule
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.workgroup import Workgroup, divide

_MAX_SERIAL_UPDATES = 64
_MAX_SERIAL_UPDATES_WHEN_SATURATED = 1024
# LLVM's names for signed and for unsigned integers.
_ATOMICS: dict[Form | Op, tuple[str, str]] = {
    Op.ADD: ("add", "add"),
    Op.AND: ("and", "and"),
    Op.OR: ("or", "or"),
    Op.XOR: ("xor", "xor"),
    Op.MAX: ("max", "umax"),
    Op.MIN: ("min", "umin"),
}


def runs_serially(stage: Stage, target: GpuTarget) -> bool:
    """Whether there are so few updates of each element that one thread should make them, in order."""
    updates = points(stage.serial)
    is_saturated = stage.points // updates >= target.saturating_threads
    return updates <= (_MAX_SERIAL_UPDATES_WHEN_SATURATED if is_saturated else _MAX_SERIAL_UPDATES)


def old_values(stage: Stage) -> list[Expr]:
    return [x for x in stage.accesses if x.op is Form.LOAD and x.access.array in stage.writes]


def elect_last_updates(stage: Stage) -> list[Stage]:
    """For a scatter that only sets: an atomic max finds each element's last update, which alone is stored."""
    (store,) = stage.stores
    array, indices, _ = store.access
    lookups = (atom for index in indices for atom in index.atoms() if isinstance(atom, Lookup))
    contested = stage.serial.union(
        *(x.axes for x in lookups), stage.predicate.axes if stage.predicate else ()
    )
    # The elements of a window that no start moves along share one winner.
    kept = [d for d, index in enumerate(indices) if not index.axes.isdisjoint(contested)]
    at = tuple(indices[d] for d in kept)
    axes = tuple(x for x in stage.axes if x in contested or any(x in index.axes for index in at))
    in_order = [x for x in stage.axes if x in stage.serial]
    sequence_number = e.position(row_major([x.index for x in in_order], [x.extent for x in in_order]))
    cleared, winners = (Array(sequence_number.dtype, tuple(array.shape[d] for d in kept)) for _ in range(2))
    winner = e.load(Access(winners, at))
    wins = e.apply(Op.EQ, BOOL, winner, sequence_number)
    return [
        Stage(
            axes, (e.store(Access(cleared, at), e.constant(0, sequence_number.dtype)),), origin=stage.origin
        ),
        Stage(
            axes,
            (e.store(winner.access, e.apply(Op.MAX, sequence_number.dtype, winner, sequence_number)),),
            stage.predicate,
            stage.ordered,
            stage.serial,
            updates={winners: cleared},
            origin=stage.origin,
        ),
        replace(
            stage,
            predicate=wins if stage.predicate is None else e.apply(Op.AND, BOOL, stage.predicate, wins),
            ordered=frozenset(),
            serial=frozenset(),
        ),
    ]


@dataclass(frozen=True)
class AtomicScatterSchedule(KernelSchedule):
    parallel_axes: tuple[Axis, ...]


@dataclass(eq=False)
class AtomicScatter(StageKernel):
    """A thread for each update. They are combined in whatever order the threads come."""

    schedule: AtomicScatterSchedule
    uses_atomics = True

    def workgroups(self, target: GpuTarget) -> int:
        return workgroups_for(self.stage.points, 1, target)

    def describe_schedule(self) -> str:
        return "a thread for each update, with atomics"

    def emit(self, workgroup: Workgroup, number: Value) -> None:
        stage, (store,) = self.stage, self.stage.stores
        point, _, is_active = workgroup.assign_rows(number, 1, stage.points)
        with workgroup.when(is_active), workgroup.at(self.schedule.parallel_axes, point):
            (kept,) = workgroup.values([stage.predicate or e.constant(True, BOOL)])
            with workgroup.when(kept):
                workgroup.values([*store.inputs[1:], *self._updates()])
                if not self._try_atomic_rmw(workgroup, store):
                    self._compare_and_swap(workgroup, store)

    def _updates(self) -> list[Expr]:
        """The operands of the combiner that do not depend on the old value."""
        changing, found = set(old_values(self.stage)), []
        for x in post_order(self.stage.stores[0].operands):
            if not changing.isdisjoint(x.operands):
                found += [y for y in x.operands if y not in changing]
                changing.add(x)
        return found

    def _try_atomic_rmw(self, workgroup: Workgroup, store: Expr) -> bool:
        (new,), dtype, updates, old = store.operands, store.dtype, self._updates(), old_values(self.stage)
        if len(updates) != 1 or {*new.operands} - {*old} != {*updates}:
            return False
        op, (update,) = new.op, workgroup.values(updates)
        if op is Op.ADD and dtype.name in workgroup.target.float_atomics:
            name = "fadd"
        elif op in _ATOMICS and dtype.is_integer and dtype.bits >= 32:
            name = _ATOMICS[op][not dtype.is_signed]
        else:
            return False
        address = workgroup.evaluator.address(store.access.array, store.access.offset)
        workgroup.function.effect(
            f"atomicrmw {name} {address}, {update} {_scope(workgroup)} monotonic", dtype
        )
        return True

    def _compare_and_swap(self, workgroup: Workgroup, store: Expr) -> None:
        """A compare-and-swap loop. An element narrower than 32 bits is swapped inside its whole word."""
        f, evaluator, dtype = workgroup.function, workgroup.evaluator, store.dtype
        bits = unsigned(8 * dtype.size)
        word = bits if bits.bits >= 32 else U32
        position, part = divide(evaluator.index(store.access.offset), word.size // bits.size)
        address = memory.advance(evaluator.pointers[store.access.array], position.cast(I64), word)
        shift = part.cast(word) * bits.bits
        seen = Variable(memory.load(address, word))
        with f.forever() as go_on_if, evaluator.scope():
            before = seen.get()
            old = (before >> shift).cast(bits)
            evaluator.known.update(
                dict.fromkeys(old_values(self.stage), old.ne(0) if dtype is BOOL else old.bitcast(dtype))
            )
            (new,) = evaluator.values(store.operands)
            changed = old ^ (new.cast(bits) if dtype is BOOL else new.bitcast(bits))
            after = before ^ changed.cast(word) << shift
            pair = f.effect(
                f"cmpxchg {address}, {before}, {after} {_scope(workgroup)} monotonic monotonic", word
            )
            found = f.effect(f"extractvalue {{{pair.type}, i1}} {pair.text}, 0", word)
            seen.set(found)
            go_on_if(found.ne(before))


def _scope(workgroup: Workgroup) -> str:
    name = workgroup.target.atomic_scope
    return f'syncscope("{name}")' if name else ""
