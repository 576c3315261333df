"""Scatters whose updates may meet at one element."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import BOOL, I64, U32, unsigned
from jax_tenon.compiler.llvm import memory
from jax_tenon.compiler.llvm.function import Variable
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.expr import Access, Array, Expr, Form, post_order
from jax_tenon.compiler.loops.index import Axis, Lookup, row_major
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.gpu.axes import volume
from jax_tenon.compiler.targets.gpu.kernel import StageKernel, groups_for
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.workgroup import Group, divide

_MAX_IN_TURN = 64
_MAX_IN_TURN_WHEN_BUSY = 1024
# LLVM's names for signed and for unsigned integers.
_ATOMICS: dict[Form | Op, tuple[str, str]] = {
    Op.ADD: ("add", "add"),
    Op.AND: ("and", "and"),
    Op.OR: ("or", "or"),
    Op.XOR: ("xor", "xor"),
    Op.MAX: ("max", "umax"),
    Op.MIN: ("min", "umin"),
}


def runs_in_turn(stage: Stage, target: GpuTarget) -> bool:
    """Whether there are so few updates of each element that one thread should make them, in order."""
    turns = volume(stage.serial)
    is_busy = stage.points // turns >= target.busy_threads
    return turns <= (_MAX_IN_TURN_WHEN_BUSY if is_busy else _MAX_IN_TURN)


def old_values(stage: Stage) -> list[Expr]:
    return [x for x in stage.accesses if x.op is Form.LOAD and x.access.array in stage.writes]


def elect_last_updates(stage: Stage) -> list[Stage]:
    """Stages in which the last update of each element is the only one, so that a window is never torn."""
    (store,) = stage.stores
    array, indices, _ = store.detail
    lookups = (atom for index in indices for atom in index.atoms() if isinstance(atom, Lookup))
    contested = stage.serial.union(
        *(x.axes for x in lookups), stage.predicate.axes if stage.predicate else ()
    )
    # The elements of a window that no start moves along share one winner.
    kept = [d for d, index in enumerate(indices) if not index.axes.isdisjoint(contested)]
    at = tuple(indices[d] for d in kept)
    axes = tuple(x for x in stage.axes if x in contested or any(x in index.axes for index in at))
    in_order = [x for x in stage.axes if x in stage.serial]
    turn = e.position(row_major([x.index for x in in_order], [x.extent for x in in_order]))
    cleared, winners = (Array(turn.dtype, tuple(array.shape[d] for d in kept)) for _ in range(2))
    winner = e.load(Access(winners, at))
    wins = e.apply(Op.EQ, BOOL, winner, turn)
    return [
        Stage(axes, (e.store(Access(cleared, at), e.constant(0, turn.dtype)),), origin=stage.origin),
        Stage(
            axes,
            (e.store(winner.detail, e.apply(Op.MAX, turn.dtype, winner, turn)),),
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


@dataclass(eq=False)
class AtomicScatter(StageKernel):
    """A thread for each update. They are combined in whatever order the threads come."""

    order: tuple[Axis, ...]
    uses_atomics = True

    def groups(self, target: GpuTarget) -> int:
        return groups_for(self.stage.points, 1, target)

    def describe_schedule(self) -> str:
        return "a thread for each update, with atomics"

    def emit(self, group: Group, number: Value) -> None:
        stage, (store,) = self.stage, self.stage.stores
        point, _, has_work = group.team(number, 1, stage.points)
        with group.when(has_work), group.at(self.order, point):
            (kept,) = group.values([stage.predicate or e.constant(True, BOOL)])
            with group.when(kept):
                group.values([*store.inputs[1:], *self._updates()])
                if not self._in_one_step(group, store):
                    self._until_unchanged(group, store)

    def _updates(self) -> list[Expr]:
        """What the new value is made of, besides the old."""
        changing, found = set(old_values(self.stage)), []
        for x in post_order(self.stage.stores[0].operands):
            if not changing.isdisjoint(x.operands):
                found += [y for y in x.operands if y not in changing]
                changing.add(x)
        return found

    def _in_one_step(self, group: Group, store: Expr) -> bool:
        (new,), dtype, updates, old = store.operands, store.dtype, self._updates(), old_values(self.stage)
        if len(updates) != 1 or {*new.operands} - {*old} != {*updates}:
            return False
        op, (update,) = new.op, group.values(updates)
        if op is Op.ADD and dtype.name in group.target.float_atomics:
            name = "fadd"
        elif op in _ATOMICS and dtype.is_integer and dtype.bits >= 32:
            name = _ATOMICS[op][not dtype.is_signed]
        else:
            return False
        address = group.evaluator.address(store.access.array, store.access.offset)
        group.function.effect(f"atomicrmw {name} {address}, {update} {_scope(group)} monotonic", dtype)
        return True

    def _until_unchanged(self, group: Group, store: Expr) -> None:
        """Compares and swaps. An element narrower than 32 bits is swapped with its neighbours."""
        f, evaluator, dtype = group.function, group.evaluator, store.dtype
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
            pair = f.effect(f"cmpxchg {address}, {before}, {after} {_scope(group)} monotonic monotonic", word)
            found = f.effect(f"extractvalue {{{pair.type}, i1}} {pair.text}, 0", word)
            seen.set(found)
            go_on_if(found.ne(before))


def _scope(group: Group) -> str:
    name = group.target.atomic_scope
    return f'syncscope("{name}")' if name else ""
