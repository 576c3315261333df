"""Sorts rows: integer keys by the driver's routines, and anything else by merging."""

from __future__ import annotations

from jax_tenon.graph.types import BOOL, I32, I64
from jax_tenon.llvm import memory
from jax_tenon.llvm.function import Variable
from jax_tenon.llvm.values import Value
from jax_tenon.loops.block import Sort
from jax_tenon.loops.cpu.context import Context
from jax_tenon.loops.cpu.target import CpuTarget
from jax_tenon.loops.cpu.tiling import task_count

_CYCLES_PER_KEY = 20
_SORTED_WITHOUT_SCRATCH = 64
_COUNTER_BYTES = 65536


def sort_tasks(sort: Sort, target: CpuTarget) -> int:
    keys = sort.reads[0]
    return min(keys.size // keys.shape[-1], task_count(keys.size * _CYCLES_PER_KEY, target))


def emit_sort(context: Context, sort: Sort, task: Value) -> None:
    f, pointers, (result,) = context.function, context.evaluator.pointers, sort.writes
    length, wanted = sort.reads[0].shape[-1], result.shape[-1]
    rows, tasks = result.size // wanted, sort_tasks(sort, context.target)
    with f.loop(task * rows / tasks, (task + 1) * rows / tasks) as row:
        keys = [memory.advance(pointers[array], row * length, array.dtype) for array in sort.reads]
        target = memory.advance(pointers[result], row * wanted, result.dtype)
        if sort.comparator is not None:
            _merge_sort(context, sort, keys, target)
        else:
            _call_driver(context, sort, keys[0], target)


def _call_driver(context: Context, sort: Sort, keys: Value, target: Value) -> None:
    f, dtype = context.function, sort.reads[0].dtype
    length, wanted = sort.reads[0].shape[-1], sort.writes[0].shape[-1]
    routine, counts, room = "argsort", [length], 2 * length * (dtype.size + 4) + _COUNTER_BYTES
    if sort.writes_keys:
        routine, room = "sort", length * dtype.size + _COUNTER_BYTES
    if wanted < length:
        routine, counts = "smallest", [length, wanted]
        room = 2 * min(length, 4 * wanted + 256) * (dtype.size + 4) + _COUNTER_BYTES
    elif length <= _SORTED_WITHOUT_SCRATCH:
        room = 0
    sizes = [f.constant(count, I64) for count in counts]
    f.call(f"{context.target.runtime}_{routine}_u{dtype.bits}", keys, target, *sizes, context.take(room))


def _merge_sort(context: Context, sort: Sort, keys: list[Value], target: Value) -> None:
    """Stable, and safe even if the comparator is not an order."""
    assert sort.comparator is not None
    f, length = context.function, sort.reads[0].shape[-1]
    passes = (length - 1).bit_length()
    places = [target, context.take(4 * length)][:: -1 if passes % 2 else 1]
    with f.loop(0, length) as i:
        memory.store(memory.advance(places[0], i, I32), i.cast(I32))
    with f.loop(0, passes) as number:
        width = 1 << number
        source, merged = (number & 1).eq(0).select(*places), (number & 1).eq(0).select(*places[::-1])
        left, right = Variable(f.constant(0, I64)), Variable(f.constant(0, I64))
        with f.loop(0, length) as i:
            start = i & -(2 * width)
            middle, end = (f.intrinsic("smin", start + n * width, length) for n in (1, 2))
            a, b = i.eq(start).select(start, left.get()), i.eq(start).select(middle, right.get())
            first, second = (
                memory.load(memory.advance(source, f.intrinsic("smin", x, length - 1), I32), I32)
                for x in (a, b)
            )
            pairs = zip(keys, sort.reads, strict=True)
            elements = [
                memory.load(memory.advance(p, x, array.dtype), array.dtype)
                for p, array in pairs
                for x in (second, first)
            ]
            (less,) = context.evaluator.combine(sort.comparator, elements)
            takes_right = (b < end) & ((a >= middle) | less.cast(BOOL))
            memory.store(memory.advance(merged, i, I32), takes_right.select(second, first))
            left.set(a + (~takes_right).cast(I64))
            right.set(b + takes_right.cast(I64))
