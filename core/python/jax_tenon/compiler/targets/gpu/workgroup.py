"""What kernels are emitted with: thread ids, barriers, shuffles, shared memory (LDS) and strided loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from jax_tenon.compiler.graph.ops import Op, Shape
from jax_tenon.compiler.graph.types import BOOL, I32, U8, U32, U64, DType, unsigned
from jax_tenon.compiler.llvm import memory
from jax_tenon.compiler.llvm.function import Function
from jax_tenon.compiler.llvm.values import SHARED_POINTER, Value
from jax_tenon.compiler.loops.accumulators import Accumulators, blocked_loop, plan_blocks
from jax_tenon.compiler.loops.expr import Array, Expr, Form, post_order
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.nest import emit_nest, emit_values
from jax_tenon.compiler.loops.schedule import Schedule, Split
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.gpu.axes import coalesced_order, dominant_access
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.values import MAX_ACCESS_BYTES, ThreadEvaluator, counter_type

_UNROLL = 4
_MAX_UNROLLED_NODES = 256


def divide(number: Value, divisor: int) -> tuple[Value, Value]:
    """The quotient and remainder of a number that is not negative."""
    if divisor == 1:
        return number, number.like(0)
    natural = number.bitcast(unsigned(number.dtype.bits))
    if divisor & divisor - 1 == 0:
        parts = natural >> divisor.bit_length() - 1, natural & divisor - 1
    else:
        quotient = natural / divisor
        parts = quotient, natural - quotient * divisor
    return parts[0].bitcast(number.dtype), parts[1].bitcast(number.dtype)


def smin(value: Value, limit: Value | int) -> Value:
    return value.function.intrinsic("smin", value, limit)


class Workgroup:
    def __init__(self, function: Function, target: GpuTarget) -> None:
        self.function, self.target = function, target
        self.evaluator = ThreadEvaluator(function, {})
        self.number = function.effect("call i32 @tenon.group()", I32)
        self.thread = function.effect("call i32 @tenon.thread()", I32)
        self.shared_symbol = f"@{function.name}.shared"
        self.shared_bytes = 0  # at the peak
        self._allocated_bytes = 0

    # Threads.

    def barrier(self) -> None:
        self.function.line("call void @tenon.barrier()")

    def device_barrier(self) -> None:
        self.function.line("call void @tenon.device_barrier()")

    @property
    def lane(self) -> Value:
        return self.thread & self.target.subgroup - 1

    def shuffle(self, value: Value, lane: Value) -> Value:
        """The value that another lane has. The whole subgroup must come here together."""

        def word(bits: Value) -> Value:
            return self.function.effect(f"call i32 @tenon.shuffle({bits.cast(U32)}, {lane})", U32)

        if value.dtype is BOOL:
            return word(value).ne(0)
        bits = value.bitcast(unsigned(8 * value.dtype.size))
        if bits.dtype is U64:
            return (word(bits >> 32).cast(U64) << 32 | word(bits).cast(U64)).bitcast(value.dtype)
        return word(bits).cast(bits.dtype).bitcast(value.dtype)

    def assign_rows(self, number: Value, size: int, count: int) -> tuple[Value, Value, Value]:
        """Gives `size` threads to each of `count` rows. Returns the row, the rank in it, and if it exists.

        Threads past the end get the last row, so that they reach the same barriers.
        """
        rows_per_workgroup = self.target.threads // size
        local, rank = divide(self.thread, size)
        dtype = counter_type(count)
        row = number.cast(dtype) * rows_per_workgroup + local.cast(dtype)
        if count % rows_per_workgroup == 0:
            return row, rank, self.function.constant(True, BOOL)
        return smin(row, count - 1), rank, row < count

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with nullcontext() if condition.number else self.function.when(condition), self.evaluator.scope():
            yield

    @contextmanager
    def strided_loop(
        self, count: int, rank: Value, size: int, accumulators: Accumulators = (), terms: int = 1
    ) -> Iterator[Value]:
        """for i in range(rank, count, size). Each iteration adds `terms` to each accumulator."""
        first, trips = rank.cast(counter_type(count)), -(-count // size)
        (blocks,) = plan_blocks([trips], terms)
        with self.when(first < count if count < size else self.function.constant(True, BOOL)):
            with blocked_loop(accumulators, blocks, first, first.like(count), size, trips) as number:
                yield number

    # Shared memory.

    def allocate_shared(self, size: int) -> Value:
        """It is freed at the end of the enclosing `shared_scope`."""
        start = self._allocated_bytes
        self._allocated_bytes += -(-size // MAX_ACCESS_BYTES) * MAX_ACCESS_BYTES
        self.shared_bytes = max(self.shared_bytes, self._allocated_bytes)
        return memory.advance(Value(self.function, SHARED_POINTER, 1, self.shared_symbol, 0), start, U8)

    def shared_array(self, dtype: DType, shape: Shape) -> Array:
        array = Array(dtype, shape)
        self.evaluator.pointers[array] = self.allocate_shared(array.bytes)
        return array

    @contextmanager
    def shared_scope(self) -> Iterator[None]:
        allocated = self._allocated_bytes
        yield
        self._allocated_bytes = allocated

    def read(self, array: Array, position: Value) -> Value:
        address = memory.advance(self.evaluator.pointers[array], position, array.dtype)
        return memory.load(address, array.dtype)

    def write(self, array: Array, position: Value, value: Value) -> None:
        memory.store(memory.advance(self.evaluator.pointers[array], position, array.dtype), value)

    # Expressions.

    @contextmanager
    def at(self, axes: Sequence[Axis], point: Value) -> Iterator[None]:
        """Delinearises `point` in row-major order, and binds the axes to the result."""
        with ExitStack() as stack:
            stack.enter_context(self.evaluator.scope())
            for axis in reversed(axes):
                point, position = (point, point) if axis is axes[0] else divide(point, axis.extent)
                stack.enter_context(self.evaluator.scope(axis, position))
            yield

    def values(self, roots: Sequence[Expr]) -> list[Value]:
        """A reduction that is not known yet becomes a serial loop in this thread."""
        return emit_values(self.evaluator, list(roots), self._serial_schedule((), roots))

    def run(self, stage: Stage, axes: tuple[Axis, ...] = ()) -> None:
        """The thread runs the stage along `axes`, in order. The stage's other axes are bound."""
        emit_nest(self.evaluator, replace(stage, axes=axes), self._serial_schedule(axes, stage.roots), False)

    def _serial_schedule(self, axes: tuple[Axis, ...], roots: Sequence[Expr]) -> Schedule:
        loops = list(axes)
        splits: dict[Axis, Split] = {}
        nodes = post_order(roots, self.evaluator.known)
        reductions = [x for x in nodes if x.op is Form.REDUCE]
        for x in reductions:
            order = x.reduction.axes
            if isinstance(x.reduction.combiner, Op):
                order = coalesced_order(order, dominant_access(x.operands))
            loops += [axis for axis in order if axis not in loops]
            is_innermost = not any(y.reduces for y in x.operands)
            if order and is_innermost and len(nodes) * _UNROLL <= _MAX_UNROLLED_NODES:
                splits[order[-1]] = Split(unroll=min(order[-1].extent, _UNROLL))
        return Schedule(loops, splits)
