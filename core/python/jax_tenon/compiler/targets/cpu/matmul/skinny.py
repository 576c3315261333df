"""A skinny matmul: a small M by a large rhs, such as a small batch by a layer's weights.

Packing the rhs would take longer than using it, and leave the multipliers idle while memory is read.
So it is streamed in the order in which it lies, converted in registers, and prefetched a few rows ahead.
"""

from __future__ import annotations

import math

from jax_tenon.choices.options import choose, part
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.contraction import ContractionDims, contraction_dims, points
from jax_tenon.compiler.loops.expr import Array, Expr, Form, Reduction, post_order
from jax_tenon.compiler.loops.index import ZERO, Axis, Index
from jax_tenon.compiler.loops.nest import emit_nest
from jax_tenon.compiler.loops.schedule import Schedule, Split
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.substitution import Substitution
from jax_tenon.compiler.loops.values import CACHE_LINE
from jax_tenon.compiler.targets.cpu.blocking import Span, block_size, counters, cover, starts, whole
from jax_tenon.compiler.targets.cpu.context import Context, flat, nest_of
from jax_tenon.compiler.targets.cpu.cost import weight
from jax_tenon.compiler.targets.cpu.matmul.dot_instructions import (
    MULTIPLY_ADD,
    as_fields,
    as_words,
    select_instruction,
    words_in_place,
)
from jax_tenon.compiler.targets.cpu.matmul.epilogue import emit_epilogue
from jax_tenon.compiler.targets.cpu.matmul.packing import Matrix
from jax_tenon.compiler.targets.cpu.matmul.schedule import MatmulSchedule
from jax_tenon.compiler.targets.cpu.target import CpuTarget
from jax_tenon.compiler.targets.cpu.tile_accumulator import TileAccumulator

MIN_SIDE = 64  # of the rhs
MAX_M = 32  # a tuner may try twice as many
_BYTES_IN_WORD = 4
_MAX_CONVERSION = 6  # instructions that make an element of the rhs, which each register block repeats


def _source(rhs: Expr) -> Expr:
    """The load of the operand's largest array."""
    return max((x for x in post_order([rhs]) if x.op is Form.LOAD), key=lambda x: points(x.axes))


def streams_along_k(dims: ContractionDims) -> bool:
    return _source(dims.rhs).access.offset.stride(dims.k[0]) == 1


def schedule_skinny(stage: Stage, blocked: ContractionDims, target: CpuTarget) -> MatmulSchedule | None:
    """None unless streaming an operand beats a blocked matmul of these dimensions."""
    given, dtype = contraction_dims(stage), blocked.lhs.dtype
    if given is None or stage.fixed_axes or len(given.k) != 1:
        return None
    if not dtype.is_float and select_instruction(given, target.machine).group != _BYTES_IN_WORD:
        return None
    dims = _streamable(stage, given, target) or _streamable(stage, given.transposed(), target)
    if not dims or not choose("streams the matrix", _beats_packing(dims, blocked, target), (False, True)):
        return None
    instruction = MULTIPLY_ADD if dtype.is_float else select_instruction(dims, target.machine)
    (m, n, k), registers, group = dims.sizes, target.machine.vector_registers, instruction.group
    with part("streaming"):
        if streams_along_k(dims):
            room, multiple = target.l1_bytes // 2, 48
            vectors = register_n = prefetch = choose("register columns", 3, (2, 4, 6))
        else:
            room, multiple = target.l2_bytes // 8, 64  # a wide block makes for long runs of memory
            vectors = choose("register vectors", registers // 8, (2, 4))
            register_n = vectors * target.lanes(dtype)
            k = prefetch = block_size(k, choose("rows at once", 16 if group == 1 else 32, (8, 16, 32)), group)
        # The accumulators fill the registers, less the vectors of the rhs and one more.
        most = max(1, min(8, (registers - 1) // vectors - 1))
        register_m = math.ceil(m / math.ceil(m / choose("register rows", most, range(2, most))))
    block_n = block_size(n, max(MIN_SIDE, room // dtype.size // m), multiple)
    block = m, block_n, k
    return MatmulSchedule(dims, block, (register_m, register_n), "packed", "streamed", prefetch, instruction)


def _streamable(stage: Stage, dims: ContractionDims, target: CpuTarget) -> ContractionDims | None:
    """With one axis for N. None unless M is small, and the rhs is cheap to make in whole vectors."""
    nodes, m, (k,) = post_order([dims.rhs]), points(dims.m), dims.k
    loads = [x for x in nodes if x.op is Form.LOAD]
    if not loads or dims.rhs.reduces or any(x.access.checks for x in loads):
        return None
    stride = _source(dims.rhs).access.offset.stride
    n = min(dims.n, key=lambda axis: abs(stride(axis) or math.inf))
    vector, across = (k, n) if stride(k) == 1 else (n, k)
    if (
        stride(vector) == 1
        and (stride(across) or 0) > 0
        and all(x.access.offset.stride(vector) in (0, 1) for x in loads)
        and weight(x for x in nodes if vector in x.axes) <= _MAX_CONVERSION
        and m <= 2 * MAX_M
        and min(n.extent, k.extent) >= max(MIN_SIDE, m)
        and m * k.extent * dims.lhs.dtype.size <= target.l2_bytes // 2
    ):
        return dims._replace(batch=tuple(x for x in stage.axes if x not in (n, *dims.m)), n=(n,))
    return None


def _beats_packing(dims: ContractionDims, blocked: ContractionDims, target: CpuTarget) -> bool:
    (m, _, k), source, along_k = dims.sizes, _source(dims.rhs), streams_along_k(dims)
    # Packing costs the same for any M. Here each accumulator has a cost, for any K.
    if m > min(MAX_M, k // 16 + 4):
        return False
    if not dims.lhs.dtype.is_float:  # each register block of rows makes its words again, unless they lie so
        return m <= (MAX_M if along_k else MAX_M // 2)
    has_pairs, is_load = select_instruction(dims, target.machine).group > 1, dims.rhs is source
    if along_k and blocked.n[0] in dims.m:
        # M can be the vector axis of a blocked matmul, which then packs only the small operand.
        if has_pairs or (is_load and m % target.lanes(dims.lhs.dtype)):
            return m < MAX_M * 3 // 4
        return not is_load or m < MAX_M // 2
    if has_pairs and m > MAX_M // 2:  # only packed operands are multiplied in pairs
        return False
    row_bytes = (source.access.offset.stride(dims.k[0]) or 0) * source.dtype.size
    if along_k or not is_load:
        return along_k or row_bytes > 2 * CACHE_LINE
    # A plain rhs that stays in the cache is not packed anyway.
    return row_bytes > 4 * CACHE_LINE and k >= max(256, target.l2_bytes // 2 // row_bytes)


def emit_skinny(context: Context, stage: Stage, schedule: MatmulSchedule, may_repeat: bool) -> None:
    dims, evaluator = schedule.dims, context.evaluator
    for batch in cover(evaluator, whole(dims.batch), [1] * len(dims.batch), exact=True):
        with context.frame():
            matmul = _Skinny(context, schedule, starts(batch))
            for (columns,) in cover(evaluator, whole(dims.n), [schedule.block[1]], exact=not may_repeat):
                with context.frame():
                    result, block = matmul.multiply(columns), [*whole(dims.m), columns]
                    emit_epilogue(context, stage, result, starts(batch), block, may_repeat)


class _Skinny:
    """One matmul of the batch. It packs the lhs once, and then multiplies any block of N."""

    def __init__(self, context: Context, schedule: MatmulSchedule, batch: dict[Axis, Index]) -> None:
        self._context, self._schedule, self._batch, dims = context, schedule, batch, schedule.dims
        self._along_k, source = streams_along_k(dims), _source(dims.rhs).access
        (line,) = dims.n if self._along_k else dims.k
        self._prefetch_bytes = schedule.prefetch * (source.offset.stride(line) or 0) * source.array.dtype.size
        if (group := schedule.instruction.group) > 1:
            fields = as_fields(dims, group)
            dims = as_words(fields, group)
            words = words_in_place(fields.rhs, fields.k[0], dims.k[0], context.evaluator.pointers)
            dims = dims._replace(rhs=words or dims.rhs)
        self._dims, self._dtype = dims, dims.lhs.dtype
        self._lhs = self._local_rows(dims.k[0].extent)
        (row_axes, row), k = counters(whole(dims.m)), Axis(dims.k[0].extent)
        (value,) = Substitution(batch | starts(whole(dims.m + dims.k), [*row_axes, k]))([dims.lhs])
        copy = e.store(flat(self._lhs.array, row * self._lhs.outer + k.index), value)
        context.nest(nest_of([*row_axes, k], [copy]), True)

    def multiply(self, columns: Span) -> Matrix:
        result, k = self._local_rows(columns.size), whole(self._dims.k)
        step = self._schedule.block[2] // self._schedule.instruction.group
        if self._along_k:
            self._multiply_block(result, columns, k[0])
            return result
        accumulator = TileAccumulator(self._context, Op.ADD, result.array, -(-k[0].size // step), step)
        accumulator.fill(e.constant(0, self._dtype))
        for (block,) in cover(self._context.evaluator, k, [step], exact=True):
            with accumulator.step():
                self._multiply_block(result, columns, block)
        accumulator.finish()
        return result

    def _local_rows(self, length: int) -> Matrix:
        """M rows, an odd number of cache lines apart, so that they fall in different cache sets."""
        line = CACHE_LINE // self._dtype.size
        stride = (-(-length // line) | 1) * line
        array = self._context.local(Array(self._dtype, (points(self._dims.m) * stride,)))
        return Matrix(array, ZERO, stride, 1)

    def _multiply_block(self, result: Matrix, columns: Span, block: Span) -> None:
        dims, dtype, (register_m, register_n) = self._dims, self._dtype, self._schedule.registers
        n, m, k = axes = [Axis(columns.size), Axis(points(dims.m)), Axis(block.size, 1)]
        lhs = e.load(flat(self._lhs.array, m.index * self._lhs.outer + block.start + k.index))
        (rhs,) = Substitution(self._batch | starts([columns, block], [n, k]))([dims.rhs])
        place = flat(result.array, m.index * result.outer + n.index)
        initial = e.constant(0, dtype) if self._along_k else e.load(place)
        product = e.apply(Op.MUL, dtype, lhs, rhs) if dtype.is_float else Expr(Form.DOT, dtype, (lhs, rhs))
        total = e.reduce(dtype, (initial, product), Reduction((k,), Op.ADD))
        splits = {m: Split(1, register_m), n: Split(register_n)}
        if self._along_k:
            splits |= {n: Split(1, register_n), k: Split(self._context.target.lanes(dtype))}
        prefetch = {_source(dims.rhs).access.array: self._prefetch_bytes}
        schedule = Schedule(axes, splits, prefetch_bytes=prefetch, dot=self._schedule.instruction.emit)
        emit_nest(self._context.evaluator, nest_of([n, m], [e.store(place, total)]), schedule, self._along_k)
