"""Takes a wave's totals through the epilogue, and to memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import flydsl.expr as fx

from jax_tenon_rocm.chips import WAVE
from jax_tenon_rocm.flydsl_kernels.epilogue import FLOATS, evaluate, narrow
from jax_tenon_rocm.flydsl_kernels.plan import ATOM, Problem, Tile
from jax_tenon_rocm.flydsl_kernels.staging import Region, Staging
from jax_tenon_rocm.flydsl_kernels.tracing import OUTSIDE, Value, buffer, registers

_TOTALS = 4  # of a lane, in one MFMA


def write_results(
    problem: Problem,
    tile: Tile,
    sides: tuple[Staging, Staging],
    regions: tuple[Region, Region],
    totals: list[list[Value]],
    pointers: Sequence[Value],
) -> None:
    """`pointers` are the epilogue's operands, and last the result."""
    left, right = sides
    lane = fx.Int32(fx.thread_idx.x) % WAVE
    order = [(fragment, place) for fragment in range(right.fragments) for place in range(_TOTALS)]
    if right.interleaved:
        order.sort(key=lambda pair: pair[::-1])
    run = math.gcd(problem.right.lines, _TOTALS)  # so that no access straddles the end of a row
    columns = [right.line(fragment, lane // ATOM * _TOTALS + place) for fragment, place in order[::run]]
    window = _Window(problem, tile, regions, columns, run)
    loads = [step for step in problem.epilogue if step.op in ("row", "column", "element")]
    for fragment, row_totals in enumerate(totals):
        row = left.line(fragment, lane % ATOM)
        vectors = [held.load() for held in row_totals]
        values = fx.Vector.from_elements([vectors[index][place] for index, place in order])
        operands = [window.load(step.op, step.type, p, row) for step, p in zip(loads, pointers, strict=False)]
        values = evaluate(problem.epilogue, values, operands)
        window.store(narrow(values, problem.result_type), pointers[-1], row)
        fx.rocdl.sched_barrier(0)  # or all rows' temporaries would be alive at once


class _Window:
    """A lane's part of a row of the tile, in the result or in an operand. The rest is masked."""

    def __init__(
        self, problem: Problem, tile: Tile, regions: tuple[Region, Region], columns: list[Value], run: int
    ) -> None:
        rows, self._first_column = regions[0], regions[1].first_line
        self._width, self._columns, self._run = problem.right.lines, columns, run
        self._ragged = self._width % tile.columns != 0
        self._first_row = rows.first_line
        self._rows = fx.min(rows.end_line - rows.first_line, fx.Int32(tile.rows))
        self._rows_before = fx.Int64(rows.matrix) * problem.left.lines + fx.Int64(rows.first_line)

    def load(self, kind: str, type_name: str, pointer: Value, row: Value) -> Value:
        type = FLOATS[type_name]
        if kind == "row":
            value = buffer(pointer, type, self._first_row, self._rows)[row]
            return fx.Vector.from_elements([value] * (len(self._columns) * self._run))
        values = []
        for source in self._runs(pointer, type, row if kind == "element" else None):
            held = registers(self._run, type)
            fx.copy(self._atom(type), source, held)
            values.extend(held.load())
        return fx.Vector.from_elements(values)

    def store(self, values: Value, pointer: Value, row: Value) -> None:
        for index, target in enumerate(self._runs(pointer, values.dtype, row)):
            held = registers(self._run, values.dtype)
            held.store(values.shuffle(values, [index * self._run + i for i in range(self._run)]))
            fx.copy(self._atom(values.dtype), held, target)

    def _atom(self, type: Value) -> Value:
        return fx.make_copy_atom(fx.rocdl.BufferCopy(self._run * type.width), type)

    def _runs(self, pointer: Value, type: Value, row: Value | None) -> list[Value]:
        """With no row, the array has just one."""
        if row is None:
            start, row = buffer(pointer, type, 0, self._width), 0
        else:
            start = buffer(pointer, type, self._rows_before * self._width, self._rows * self._width)
        runs = []
        for column in self._columns:
            offset = row * self._width + self._first_column + column
            if self._ragged:
                inside = self._first_column + column < self._width
                offset = inside.select(offset, fx.Int32(OUTSIDE * 8 // type.width))
            runs.append(fx.make_view(start + offset, fx.make_layout(self._run, 1)))
        return runs
