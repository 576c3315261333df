"""Plans a blocked matmul for the driver's routine, which `plugins/cpu/native/matmul.h` describes."""

from __future__ import annotations

import math
from collections.abc import Container

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import F32, F64
from jax_tenon.compiler.llvm.library import Library
from jax_tenon.compiler.loops.block import Hotness
from jax_tenon.compiler.loops.contraction import points
from jax_tenon.compiler.loops.expr import Array, Expr
from jax_tenon.compiler.loops.index import Axis, Index
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.values import CACHE_LINE
from jax_tenon.compiler.targets.cpu.blocking import block_size, block_sizes, whole
from jax_tenon.compiler.targets.cpu.matmul.maps import define_map
from jax_tenon.compiler.targets.cpu.matmul.schedule import MIN_COLD_BYTES, MatmulSchedule, stride_over
from jax_tenon.compiler.targets.cpu.matmul.sides import (
    Side,
    Sides,
    added_load,
    find_sides,
    is_access,
    is_same_place,
)
from jax_tenon.compiler.targets.cpu.target import CpuTarget
from jax_tenon.compiler.targets.cpu.tile_accumulator import flush_periods
from jax_tenon.support.structs import NamedTuple

_MIN_RUN, _MIN_MAPPED_RUN = 16, 256  # elements
# A small matmul that runs often is some 5 % faster with code of its own.
_MAX_SMALL_POINTS, _MANY_CALLS = 1 << 20, 32
_MAX_ROWS = 8  # of the driver's microkernels


class Term(NamedTuple):
    """Its value where all the matmul's axes are 0: a position, or the offset of an element of `array`."""

    start: Index
    array: Array | None
    lookups: tuple[Expr, ...]


def routine_sides(stage: Stage, how: MatmulSchedule, target: CpuTarget) -> Sides | None:
    """None unless the routine can follow the schedule."""
    if not has_microkernels(how, target) or len(_k_blocks(how)[1]) > 1:
        return None
    is_small = math.prod(how.dims.sizes) <= _MAX_SMALL_POINTS
    if stage.hotness is Hotness.HOT and is_small and stage.repeats >= _MANY_CALLS:
        return None
    sides = find_sides(stage, how.dims)
    return sides if sides and (stage.hotness is not Hotness.HOT or _copies_well(sides, how)) else None


def has_microkernels(how: MatmulSchedule, target: CpuTarget) -> bool:
    """Whether the driver has those that the schedule needs."""
    dims, (rows, columns), registers = how.dims, how.registers, target.machine.vector_registers
    if not target.has_prebuilt or how.rhs == "streamed" or how.fields or dims.lhs.dtype not in (F32, F64):
        return False
    vectors = -(-min(columns, dims.sizes[1]) // target.lanes(dims.lhs.dtype))
    fits = rows <= _MAX_ROWS and 8 * vectors <= registers and (rows + 1) * vectors < registers
    return fits and how.k_unroll in (1, 4)


def _copies_well(sides: Sides, how: MatmulSchedule) -> bool:
    """Short or cut runs, as in a convolution of few features, gain much from code that knows their length."""
    for side in sides:
        axis, group = side.along, next(x for x in (how.dims.m, how.dims.n, how.dims.k) if side.along in x)
        is_short = len(group) > 1 and axis.extent < (_MIN_RUN if side.is_copy else _MIN_MAPPED_RUN)
        if is_short or not side.is_vectorised or any(x.at.stride(axis) for x in side.bounds):
            return False
    return True


def _k_blocks(how: MatmulSchedule) -> tuple[int, list[int]]:
    """Their size, and after how many of them each level of accumulators is flushed."""
    size = math.prod(block_sizes([axis.extent for axis in how.dims.k], how.block[2]))
    return size, flush_periods(Op.ADD, how.dims.lhs.dtype, -(-points(how.dims.k) // size), size)


class RoutinePlan:
    """`is_shared` says that another thread may write the same results, or that earlier tiles add to them."""

    def __init__(self, stage: Stage, how: MatmulSchedule, target: CpuTarget, is_shared: bool) -> None:
        assert how.sides is not None and stage.matmul is not None
        self._how, self._target, self._matmul, dims = how, target, stage.matmul, how.dims
        self._axes = (*dims.batch, *dims.m, *dims.n, *dims.k)
        (m, n, k), (lhs, rhs, result), size = dims.sizes, how.sides, dims.lhs.dtype.size
        self._block_k, periods = _k_blocks(how)
        self._flush_period, in_steps = max(periods, default=0), self._block_k < k
        self._block_m = block_size(m, how.block[0], how.lhs_panel or 2)
        self._block_n = block_size(n, how.block[1], how.registers[1])
        direct = None if in_steps and (is_shared or periods) else self._direct(result, in_steps)
        self._is_direct, self.sides = direct is not None, Sides(lhs, rhs, direct or result)
        self._packs_lhs = how.lhs == "packed" or not _is_matrix(lhs, dims.m, dims.k)
        self._packs_rhs = how.rhs == "packed" or not _is_matrix(rhs, dims.k, dims.n) or not _by_rows(rhs)
        self._rows = block_size(m, how.accumulated_rows, self._block_m) if in_steps and not direct else m
        self.keeps_rhs = not in_steps and self._block_n == n and dims.rhs.axes.isdisjoint(dims.batch)

        lanes, panel, columns = target.lanes(dims.lhs.dtype), how.lhs_panel or 1, how.registers[1]
        width, height = -(-self._block_n // lanes) * lanes, -(-self._block_m // panel) * panel
        packed = -(-self._block_n // columns) * columns if self._packs_rhs else columns * bool(n % lanes)
        self.panel_bytes = packed * self._block_k * size
        self._has_one_rhs = dims.rhs.axes.isdisjoint(dims.batch)
        blocks, rest = divmod(n, self._block_n)
        padded = sum(count * -(-x // columns) * columns for count, x in ((blocks, self._block_n), (1, rest)))
        self.all_panel_bytes = (1 if self._has_one_rhs else points(dims.batch)) * padded * k * size
        lhs_bytes = -(-height * self._block_k * size // CACHE_LINE) * CACHE_LINE * self._packs_lhs
        tile_bytes = 0 if direct else (self._rows if in_steps else self._block_m) * width * size
        self._places = 0, lhs_bytes, lhs_bytes + tile_bytes
        self.scratch_bytes = lhs_bytes + tile_bytes * (1 + len(periods))

    def _direct(self, result: Side, in_steps: bool) -> Side | None:
        """The result as the microkernels can store it, if the epilogue adds one matrix at most."""
        store, arguments, dims = result.roots[0], result.arguments, self._how.dims
        if not result.is_copy:
            if arguments[1:] != (added_load(store, self._matmul),):
                return None
            if in_steps and not is_same_place(*arguments):  # it would be added before the last block
                return None
        is_matrix = all(x.access.offset.stride(dims.n[0]) == 1 for x in arguments)
        is_matrix &= all(stride_over(x, whole(dims.m)) is not None for x in arguments)
        return result._replace(is_copy=True) if is_matrix else None

    def words(self, local: Container[Array] = ()) -> list[int]:
        """The driver's `Plan`. The `local` arrays are in cache."""
        how, dims = self._how, self._how.dims
        words, first = [dims.lhs.dtype.size, len(self._axes)], 0
        for group in dims.batch, dims.m, dims.n, dims.k:
            words += first, len(group), points(group)
            first += len(group)
        first = 0
        for side in self.sides:
            words += first, len(side.arguments), len(side.bounds), side.is_transposed
            first += len(side.arguments) + len(side.bounds)
        words += self._block_m, self._block_n, self._block_k, *how.registers, self._rows, self._flush_period
        words += self._packs_lhs, self._packs_rhs, self.keeps_rhs, self._has_one_rhs
        words += how.lhs_panel, self._is_direct
        words += how.n_outermost, how.looks_ahead, how.prefetch, *self._places
        words += [axis.extent for axis in self._axes]
        for side in self.sides:
            for x in side.arguments:
                size = x.dtype.size if is_access(x) else 1
                words += 0, size * _is_cold(x, side.along, local), *self._strides(x.indices[0], size)
            for at, limit in side.bounds:
                words += limit, 0, *self._strides(at, 1)
        return list(map(int, words))

    def _strides(self, index: Index, size: int) -> list[int]:
        strides = dict(index.terms)
        return [strides.get(axis, 0) * size for axis in self._axes]

    def terms(self) -> list[Term]:
        def start(index: Index) -> Index:
            return Index(tuple(term for term in index.terms if term[0] not in self._axes), index.offset)

        terms = []
        for side in self.sides:
            for x in side.arguments:
                terms.append(
                    Term(start(x.indices[0]), x.access.array if is_access(x) else None, x.index_inputs)
                )
            terms += [Term(start(x.at), None, ()) for x in side.bounds]
        return terms

    def maps(self, library: Library) -> list[str | None]:
        """For each side, the symbol of its map if it has one."""
        return [
            None if x.is_copy else define_map(library, self._target, x, self._matmul, self._grain(x))
            for x in self.sides
        ]

    def _grain(self, side: Side) -> int:
        """What divides the length of every run along the side's vectors."""
        how, axis = self._how, side.along
        if any(x.at.stride(axis) for x in side.bounds):
            return 1
        if axis in how.dims.m:
            return math.gcd(axis.extent, self._block_m, self._rows, how.lhs_panel)
        if axis in how.dims.k:
            return math.gcd(axis.extent, self._block_k)
        return math.gcd(axis.extent, self._block_n, how.registers[1])


def _is_matrix(side: Side, rows: tuple[Axis, ...], columns: tuple[Axis, ...]) -> bool:
    is_plain = side.is_copy and not side.bounds
    return is_plain and all(stride_over(side.roots[0], whole(x)) is not None for x in (rows, columns))


def _by_rows(side: Side) -> bool:
    return side.is_vectorised and not side.is_transposed


def _is_cold(x: Expr, along: Axis, local: Container[Array]) -> bool:
    if not is_access(x) or x.access.array.bytes < MIN_COLD_BYTES or x.access.array in local:
        return False
    return x.access.offset.stride(along) == 1 and along.extent * x.dtype.size >= CACHE_LINE
