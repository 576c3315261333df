"""Turns blocks whose arrays have buffers into the core's slots and steps."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import TYPE_CHECKING

from jax_tenon.api.errors import TenonError
from jax_tenon.compiler.bufferize.signature import Signature
from jax_tenon.compiler.graph.ops import Shape, TensorType
from jax_tenon.compiler.loops.block import Alias, Block, Branch, Call, Item, Loop, Move
from jax_tenon.compiler.loops.expr import Array, Buffer
from jax_tenon.compiler.loops.moves import parallel_moves, swappable_moves
from jax_tenon.compiler.targets.generator import CodeGenerator
from jax_tenon.executable import program

if TYPE_CHECKING:
    from jax_tenon.api.kernel_library import LibraryKernel
    from jax_tenon.compiler.frontend.module import Source

_MAX_PERIOD = 6
_MIN_SWAPPED_BYTES = 4096
_MIN_SWAPPED_BYTES_UNCOUNTED = 32 << 10  # such a loop pays for a branch too


def _swaps(loop: Loop, min_bytes: int) -> list[Move]:
    body = loop.blocks[1]
    if any(isinstance(item, Loop) for item in body.walk()):  # unrolling nested loops would multiply
        return []
    return swappable_moves(body, [array.buffer.final for array in loop.writes], min_bytes)


def _can_test_again(condition: Block) -> bool:
    """Whether it has no effect, and one kernel of its own stores the predicate."""
    (predicate,) = condition.results
    is_plain = all(item.stages or isinstance(item, Alias) for item in condition.items)
    return is_plain and any(
        predicate in item.writes and item.stages and not item.updates for item in condition.items
    )


def _swap(swapped: dict[Buffer, Buffer], move: Move) -> None:
    source, target = move.source.final, move.target.final
    swapped[source], swapped[target] = (
        swapped.get(target, target),
        swapped.get(source, source),
    )


def _period(swaps: list[Move]) -> int:
    """The number of trips after which the swaps put every buffer back."""
    swapped: dict[Buffer, Buffer] = {}
    for period in range(1, _MAX_PERIOD + 1):
        for move in swaps:
            _swap(swapped, move)
        if all(a is b for a, b in swapped.items()):
            return period
    return _MAX_PERIOD + 1


def array_type(type: TensorType, order: Shape = ()) -> program.ArrayType:
    return program.ArrayType(type.dtype.name, type.shape, order)


class StepWriter:
    """Numbers the slots, and has the code generator emit each kernel as it writes its launch."""

    def __init__(self, generator: CodeGenerator) -> None:
        self._generator = generator
        self._slots: dict[Buffer, int] = {}
        self._swapped: dict[Buffer, Buffer] = {}
        self._library_code: dict[str, bytes] = {}  # by symbol
        self.launched: dict[int, Item] = {}  # by the step's identity, since equal steps differ

    def objects(self) -> tuple[bytes, ...]:
        return (*self._generator.objects(), *dict.fromkeys(self._library_code.values()))

    def slot(self, buffer: Buffer) -> int:
        return self._number(self._swapped.get(buffer.final, buffer.final))

    def _number(self, buffer: Buffer) -> int:
        return self._slots.setdefault(buffer, len(self._slots))

    def slots(self) -> tuple[program.Slot, ...]:
        return tuple(program.Slot(x.size, x.label, x.constant, self._pack_cache(x)) for x in self._slots)

    def _pack_cache(self, buffer: Buffer) -> program.PackCache | None:
        if buffer.packs is None:
            return None
        size, sources, is_repeated = buffer.packs
        return program.PackCache(size, tuple(self._slots[x] for x in sources), is_repeated)

    def interface(
        self, source: Source, signature: Signature
    ) -> tuple[tuple[program.Parameter, ...], tuple[program.Output, ...]]:
        graph, donated = source.graph, set(signature.donated)
        arguments = zip(graph.parameters, signature.arguments, source.parameter_memories, strict=True)
        results = zip(graph.results, signature.results, source.result_memories, strict=True)
        orders = (source.layouts.get(position, ()) for position in itertools.count())
        parameters = tuple(
            program.Parameter(array_type(x.type, next(orders)), self.slot(buffer), buffer in donated, memory)
            for x, buffer, memory in arguments
        )
        return parameters, tuple(
            program.Output(array_type(x.type, next(orders)), self.slot(buffer), memory)
            for x, buffer, memory in results
        )

    def steps(self, block: Block) -> tuple[program.Step, ...]:
        return tuple(step for item in block.items for step in self._steps(item))

    def _steps(self, item: Item) -> list[program.Step]:
        if isinstance(item, Alias):
            return []
        if (launch := self._launch(item)) is not None:
            if isinstance(launch, program.Launch):
                launch = replace(launch, read_only=self._read_only(item, launch))
            launches = (step for step in program.walk([launch]) if isinstance(step, program.Launch))
            self.launched.update(dict.fromkeys(map(id, launches), item))
            return [launch]
        if isinstance(item, Loop):
            return self._while(item) if item.trips is None else self._repeat(item.trips, item)
        step = self._step(item)
        if isinstance(item, Call):
            self.launched[id(step)] = item
        return [step]

    def _read_only(self, item: Item, launch: program.Launch) -> tuple[int, ...]:
        """An argument that the item does not name, such as scratch, counts as written."""
        slots = {self._slots.get(self._swapped.get(x, x)) for x in item.read_only_buffers()}
        return tuple(slot for slot in launch.arguments if slot in slots)

    def _launch(self, item: Item) -> program.Step | None:
        if isinstance(item, Call) and item.call.kernel is not None:
            return self._library_launch(item, item.call.kernel)
        return None if isinstance(item, Move | Call) else self._generator.launch(item, self.slot)

    def _library_launch(self, item: Call, kernel: LibraryKernel) -> program.Launch:
        if self._library_code.setdefault(kernel.symbol, kernel.code) != kernel.code:
            raise TenonError(f"{item.call.target} gave other code for a symbol in use: {kernel.symbol}")
        return program.Launch(
            kernel.symbol,
            tuple(self.slot(array.buffer) for array in (*item.operands, *item.writes)),
            kernel.grid,
            kernel.block,
            kernel.shared_bytes,
            item.origin.name,
            flops=min(item.call.flops, (1 << 63) - 1),
            bytes_accessed=sum(array.bytes for array in (*item.operands, *item.writes))
            - kernel.scratch_bytes,
        )

    def _repeat(self, trips: int, loop: Loop) -> list[program.Step]:
        """Double buffering: swaps a carry's two buffers where the body would copy one to the other.

        Steps have fixed slots, so the loop is unrolled until every buffer is back in its first role.
        """
        body, swaps = loop.blocks[1], _swaps(loop, _MIN_SWAPPED_BYTES)
        period = _period(swaps)
        if not swaps or period > min(trips, _MAX_PERIOD):
            return [program.Repeat(trips, self.steps(body))]
        unrolled = tuple(step for _ in range(period) for step in self._swapping_trip(loop, swaps))
        rest = [program.Repeat(trips % period, self.steps(body))] if trips % period else []
        return [program.Repeat(trips // period, unrolled), *rest]

    def _while(self, loop: Loop) -> list[program.Step]:
        """Double buffering as in `_repeat`, with a branch on the condition between the unrolled trips.

        If that fails, the carries are copied home, where the loop's own test then fails too.
        """
        (condition, body), swaps = loop.blocks, _swaps(loop, _MIN_SWAPPED_BYTES_UNCOUNTED)
        predicate, period = condition.results[0].buffer.final, _period(swaps)
        test = self.steps(condition), self.slot(predicate)
        if not swaps or period > _MAX_PERIOD or not _can_test_again(condition):
            return [program.While(*test, self.steps(body))]
        selector = Buffer(4, "selector")  # the predicate is one of its bytes, and the others stay zero
        homes = [array.buffer.final for array in loop.writes]

        def trips(left: int) -> tuple[program.Step, ...]:
            steps = self._swapping_trip(loop, swaps)
            if left > 1:
                self._swapped[predicate] = selector
                steps += self.steps(condition)
                del self._swapped[predicate]
                moves = parallel_moves([(self._swapped.get(x, x), x) for x in homes])
                leave = tuple(program.Copy(self._number(x.source), self._number(x.target)) for x in moves)
                steps.append(program.Branch(self.slot(selector), (leave, trips(left - 1))))
            return tuple(steps)

        zero = program.Copy(self.slot(Buffer(4, "constant", bytes(4))), self.slot(selector))
        return [zero, program.While(*test, trips(period))]

    def _swapping_trip(self, loop: Loop, swaps: list[Move]) -> list[program.Step]:
        body = loop.blocks[1]
        kept = {*(x.buffer.final for x in loop.writes), *(x for move in swaps for x in move.buffers())}
        written = (x.buffer.final for item in body.items if not isinstance(item, Alias) for x in item.writes)
        # A slot that every copy named would be live throughout, and share memory with no other.
        temporaries = {x: Buffer(x.size, x.label) for x in written if x not in kept}
        self._swapped.update(temporaries)
        steps: list[program.Step] = []
        for item in body.items:
            if isinstance(item, Move) and item in swaps:
                _swap(self._swapped, item)
            else:
                steps += self._steps(item)
        for buffer in temporaries:
            del self._swapped[buffer]
        return steps

    def _step(self, item: Item) -> program.Step:
        if isinstance(item, Move):
            return program.Copy(self.slot(item.source), self.slot(item.target))
        if isinstance(item, Call):
            call = item.call
            operands = self._described(call.operand_types, item.operands)
            results = self._described(call.result_types, item.writes)
            return program.CustomCall(call.target, operands, results, call.attributes, item.origin.name)
        assert isinstance(item, Branch)
        return program.Branch(self.slot(item.selector.buffer), tuple(map(self.steps, item.blocks)))

    def _described(
        self, types: tuple[TensorType, ...], arrays: list[Array]
    ) -> tuple[tuple[program.ArrayType, int], ...]:
        return tuple(
            (array_type(type), self.slot(array.buffer)) for type, array in zip(types, arrays, strict=True)
        )
