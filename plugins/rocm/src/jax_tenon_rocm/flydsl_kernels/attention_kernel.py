"""Flash attention. It is imported only in the child process.

Both products are transposed: scores = K Q' and totals = V' weights. A lane then holds one row's
scores, just where the second MFMA wants its weights, and the softmax needs one exchange for a tile.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import flydsl.expr as fx

from jax_tenon_rocm.chips import WAVE
from jax_tenon_rocm.flydsl_kernels.attention import KEYS, PIECE, REACH, ROWS, THREADS, Plan
from jax_tenon_rocm.flydsl_kernels.tracing import (
    Value,
    buffer,
    intrinsic,
    loop,
    registers,
    shared,
    uniform,
    when,
)

_TYPES = {"bfloat16": fx.BFloat16, "float16": fx.Float16, "float32": fx.Float32}
_SIDE = 32  # of an MFMA's square of totals. Lanes l and l + 32 share a row, and hold 16 totals each
_HELD = 16
_RUN = 4  # neighbouring totals in a lane
_STEP = 2 * PIECE  # the depth that a piece from each half of the wave covers
_MFMA_DEPTH = {"gfx942": 8, "gfx950": 16}
_PARTS_OF_FLOAT32 = {"bfloat16": 3, "float16": 2}
_LOWEST = -3.4028234663852886e38  # finite, so that a tile of nothing but -inf gets no weight and no NaN


def write(plan: Plan, query: Value, key: Value, value: Value, result: Value) -> None:
    rows = _Rows(plan)
    tiles = _Tiles(plan, rows, key, value)
    softmax = _Softmax(plan)
    queries = rows.load(query)
    totals = _zeros(-(-plan.pattern.width // _SIDE))

    tiles.fetch(fx.Int32(0))
    with loop(0, rows.keys_of_group, KEYS) as first:
        tiles.publish()
        fx.barrier()
        with when(first + KEYS < rows.keys_of_group):
            tiles.fetch(first + KEYS)  # in flight while this tile is used
        with when(first < rows.keys_of_wave):
            scores = _zeros(KEYS // _SIDE)
            for step, piece in enumerate(queries):
                for block, total in enumerate(scores):
                    _multiply(plan, total, tiles.keys(block, step), piece)
            with when(first + KEYS > rows.keys_of_all_lanes):
                _hide(scores, rows.keys_of_lane - first - rows.half * _RUN)
            weights = softmax.weigh(scores, totals)
            for step in range(KEYS // _STEP):
                parts = list(softmax.parts(weights[step * PIECE : (step + 1) * PIECE]))
                for block, total in enumerate(totals):
                    piece = tiles.values(block, step)
                    for part in parts:
                        _multiply(plan, total, piece, part)
        fx.barrier()
    rows.store(result, totals, softmax.reciprocal())


def _zeros(count: int) -> list[Value]:
    blocks = [registers(_HELD, fx.Float32) for _ in range(count)]
    for block in blocks:
        block.fill(0)
    return blocks


def _holding(elements: list[Value], type: Value) -> Value:
    tensor = registers(len(elements), type)
    tensor.store(fx.Vector.from_elements(elements, type))
    return tensor


def _line(pointer: Value, count: int) -> Value:
    return fx.make_view(pointer, fx.make_layout(count, 1))


def _buffer_copy(type: Value, count: int) -> Value:
    return fx.make_copy_atom(fx.rocdl.BufferCopy(count * type.width), type)


def _shared_copy(type: Value, count: int) -> Value:
    return fx.make_copy_atom(fx.UniversalCopy(count * type.width), type)


def _unless_outside(inside: Value, offset: Value) -> Value:
    """Beyond a buffer, a load gives zero and a store does nothing."""
    return inside.select(fx.Int32(offset), fx.Int32(REACH))


def _place(held: int) -> int:
    """Where a lane's total is along the side of the square, in the lower half of the wave."""
    return held // _RUN * 2 * _RUN + held % _RUN


def _multiply(plan: Plan, total: Value, left: Value, right: Value) -> None:
    depth = _MFMA_DEPTH[plan.chip_name]
    atom = fx.make_mma_atom(fx.rocdl.MFMA(_SIDE, _SIDE, depth, left.dtype))
    left, right = (fx.logical_divide(x, fx.make_layout(depth // 2, 1)) for x in (left, right))
    for part in range(_STEP // depth):
        fx.gemm(atom, total, left[None, part], right[None, part], total)


def _hide(scores: list[Value], seen: Value) -> None:
    """Replaces what is masked, so not even a NaN in a hidden key gets through."""
    for block, tensor in enumerate(scores):
        old, hidden = tensor.load(), fx.Float32(-math.inf)
        kept = [(seen > block * _SIDE + _place(n)).select(old[n], hidden) for n in range(_HELD)]
        tensor.store(fx.Vector.from_elements(kept, fx.Float32))


class _Rows:
    """The rows of this group of threads, and the keys that they see."""

    def __init__(self, plan: Plan) -> None:
        self._plan, p = plan, plan.pattern
        self.thread, number = fx.Int32(fx.thread_idx.x), fx.Int32(fx.block_idx.x)
        self.line, self.half = self.thread % _SIDE, self.thread // _SIDE % 2
        self.key_head, self.batch = number % p.key_heads, number // p.key_heads % p.batch
        # The last rows see the most keys, so they start first.
        first = (plan.row_tiles - 1 - number // (p.key_heads * p.batch)) * ROWS
        first_of_wave = first + uniform(self.thread // WAVE) * _SIDE
        self._first_query, self._row = first // plan.group, first_of_wave + self.line
        self.keys_of_group = self._keys_of(first + (ROWS - 1))
        self.keys_of_wave = (first_of_wave < plan.rows).select(
            self._keys_of(first_of_wave + (_SIDE - 1)), fx.Int32(0)
        )
        self.keys_of_all_lanes, self.keys_of_lane = self._keys_of(first_of_wave), self._keys_of(self._row)

    def _keys_of(self, row: Value) -> Value:
        p = self._plan.pattern
        if p.causal_offset is None:
            return fx.Int32(p.keys)
        return fx.min(fx.min(row // self._plan.group, p.queries - 1) + (p.causal_offset + 1), p.keys)

    def _locate(self, array: Value, type: Value, width: int) -> tuple[Value, Value]:
        """A buffer from the group's first query on, and where the lane's row is in it."""
        p, group = self._plan.pattern, self._plan.group
        stride = p.heads * width
        start = (fx.Int64(self.batch) * p.queries + fx.Int64(self._first_query)) * stride
        count = fx.min(p.queries - self._first_query, ROWS) * stride
        head = self.key_head * group + self._row % group
        # Rows beyond the last belong to queries beyond the last, and so lie outside the buffer.
        offset = (self._row // group - self._first_query) * stride + head * width
        return buffer(array, type, start, count), offset

    def load(self, query: Value) -> list[Value]:
        type, width = _TYPES[self._plan.pattern.type], self._plan.stored_width
        base, offset = self._locate(query, type, width)
        pieces = []
        for start in range(0, width, _STEP):
            at = offset + self.half * PIECE + start
            if start + _STEP > width:
                at = _unless_outside(self.half == 0, at)
            pieces.append(registers(PIECE, type))
            fx.copy(_buffer_copy(type, PIECE), _line(base + at, PIECE), pieces[-1])
        return pieces

    def store(self, result: Value, totals: list[Value], factor: Value) -> None:
        type, width = _TYPES[self._plan.pattern.result_type], self._plan.pattern.width
        base, offset = self._locate(result, type, width)
        run = math.gcd(width, _RUN)
        for block, total in enumerate(totals):
            means = (total.load() * factor).to(type)
            for held in range(0, _HELD, run):
                column = block * _SIDE + _place(held)
                if column < width:
                    at = offset + self.half * _RUN + column
                    if column + _RUN >= width:
                        at = _unless_outside(self.half == 0, at)
                    elements = _holding([means[held + n] for n in range(run)], type)
                    fx.copy(_buffer_copy(type, run), elements, _line(base + at, run))


def _swizzled(pointer: Value, width: int, shape: Value, stride: Value) -> Value:
    """A view of rows of `width` in LDS, whose pieces trade places so that a column meets every bank."""
    piece_bits = (width // PIECE).bit_length() - 1
    swizzle = fx.static(fx.SwizzleType.get(min(piece_bits, 4), 3, max(piece_bits, 3)))
    return fx.make_view(pointer, fx.make_composed_layout(swizzle, fx.make_layout(shape, stride)))


class _Tiles:
    """Brings tiles of keys and values through registers to LDS. Those of values are transposed."""

    def __init__(self, plan: Plan, rows: _Rows, key: Value, value: Value) -> None:
        self._plan, self._rows, self._arrays = plan, rows, (key, value)
        self._type, width = _TYPES[plan.pattern.type], plan.tile_width
        self._keys, self._values = shared(self._type, KEYS * width), shared(self._type, KEYS * width)

        # Keys: threads go along a row, a piece each.
        self._across = width // PIECE
        threads = fx.make_layout((THREADS // self._across, self._across), (self._across, 1))
        pieces = fx.make_layout((1, PIECE), (PIECE, 1))
        self._key_copy = fx.make_tiled_copy_tv(_buffer_copy(self._type, PIECE), threads, pieces).get_slice(
            rows.thread
        )
        self._key_places = self._key_copy.partition_D(_swizzled(self._keys, width, (KEYS, width), (width, 1)))
        self._key_stage = fx.make_fragment_like(self._key_places)

        # Values: a thread has `_span` columns of a run of keys, in each of `_passes`.
        self._span = min(PIECE, width * KEYS // (_RUN * THREADS))
        self._pass_width = self._span * _RUN * THREADS // KEYS
        self._passes = width // self._pass_width
        self._value_stage = fx.make_rmem_tensor((self._span, _RUN, self._passes), self._type)

    def fetch(self, first: Value) -> None:
        """Keys beyond the last are zero, and so are columns of keys beyond the last."""
        plan, p, rows = self._plan, self._plan.pattern, self._rows
        width, stride = plan.stored_width, p.key_heads * plan.stored_width
        start = (fx.Int64(rows.batch) * p.keys + fx.Int64(first)) * stride + fx.Int64(rows.key_head * width)
        count = (fx.min(p.keys - first, KEYS) - 1) * stride + width
        keys, values = (buffer(array, self._type, start, count) for array in self._arrays)

        if width < plan.tile_width:
            keys = keys + _unless_outside(rows.thread % self._across < width // PIECE, 0)
        tile = fx.make_view(keys, fx.make_layout((KEYS, plan.tile_width), (stride, 1)))
        fx.copy(_buffer_copy(self._type, PIECE), self._key_copy.partition_S(tile), self._key_stage)

        runs = KEYS // _RUN
        by_thread = fx.make_layout(
            (self._span, _RUN, self._passes, (runs, THREADS // runs)),
            (1, stride, self._pass_width, (_RUN * stride, self._span)),
        )
        share = fx.make_view(values, by_thread)[None, None, None, rows.thread]
        fx.copy(_buffer_copy(self._type, self._span), share, self._value_stage)

    def publish(self) -> None:
        fx.copy(_shared_copy(self._type, PIECE), self._key_stage, self._key_places)
        # The middle two of each four runs trade places. Keys are then in the order of a lane's weights.
        places = _swizzled(
            self._values,
            KEYS,
            (_RUN, self._span, self._passes, (2, 2, KEYS // _STEP, THREADS * _RUN // KEYS)),
            (1, KEYS, self._pass_width * KEYS, (PIECE, _RUN, _STEP, self._span * KEYS)),
        )
        for part in range(self._passes):
            lines = [self._value_stage[None, key, part].load() for key in range(_RUN)]
            for column in range(self._span):
                run = _holding([line[column] for line in lines], self._type)
                fx.copy(_shared_copy(self._type, _RUN), run, places[None, column, part, self._rows.thread])

    def keys(self, block: int, step: int) -> Value:
        return self._piece(self._keys, self._plan.tile_width, block, step)

    def values(self, block: int, step: int) -> Value:
        return self._piece(self._values, KEYS, block, step)

    def _piece(self, tile: Value, width: int, block: int, step: int) -> Value:
        """A lane's part of an MFMA's left factor. The swizzle repeats with each block of rows."""
        shape, stride = (PIECE, _SIDE, 2, width // _STEP), (1, width, PIECE, _STEP)
        view = _swizzled(tile + block * _SIDE * width, width, shape, stride)
        piece = registers(PIECE, self._type)
        fx.copy(_shared_copy(self._type, PIECE), view[None, self._rows.line, self._rows.half, step], piece)
        return piece


class _Softmax:
    """A row's greatest score so far, and the sum of the lane's weights beside it."""

    def __init__(self, plan: Plan) -> None:
        self._type, self._rate = _TYPES[plan.pattern.type], plan.pattern.scale * math.log2(math.e)
        self._parts = _PARTS_OF_FLOAT32[plan.pattern.type] if plan.pattern.weight_type == "float32" else 1
        # No weight is above 1, so the parts of small ones can be kept from underflow in float16.
        self._lift = 2.0**14 if plan.pattern.type == "float16" and self._parts > 1 else 1.0
        self._peak, self._sum = (_holding([fx.Float32(x)], fx.Float32) for x in (_LOWEST, 0.0))

    def _weight(self, score: Value, peak: Value) -> Value:
        # Scaling first would round large scores, and could leave the greatest far above its peak.
        return intrinsic("llvm.amdgcn.exp2.f32", fx.Float32, (score - peak) * self._rate)

    def weigh(self, scores: list[Value], totals: list[Value]) -> list[Value]:
        """Brings the totals to the new peak, and returns the tile's weights."""
        elements = [vector[n] for vector in (block.load() for block in scores) for n in range(_HELD)]
        peak = self._peak[0]
        for score in elements:
            peak = fx.maxnumf(peak, score)
        peak = fx.maxnumf(peak, fx.shuffle_xor(peak, _SIDE, WAVE))
        decay = self._weight(self._peak[0], peak)
        weights = [self._weight(score, peak) for score in elements]
        self._peak[0], self._sum[0] = peak, sum(weights, self._sum[0] * decay)
        for total in totals:
            total.store(total.load() * decay)
        return weights

    def parts(self, weights: list[Value]) -> Iterator[Value]:
        """Pieces of the operands' type that add up to the weights."""
        rest = fx.Vector.from_elements(weights) * self._lift
        for _ in range(self._parts):
            rounded, part = rest.to(self._type), registers(PIECE, self._type)
            part.store(rounded)
            rest = rest - rounded.to(fx.Float32)
            yield part

    def reciprocal(self) -> Value:
        return fx.Float32(1 / self._lift) / (self._sum[0] + fx.shuffle_xor(self._sum[0], _SIDE, WAVE))
