"""The inner loop of every product: one barrier for each tile, with loads two tiles ahead."""

from __future__ import annotations

import itertools

import flydsl.expr as fx
from flydsl._mlir import ir

from jax_tenon_rocm.flydsl_kernels.plan import ATOM, FP4, STAGES, Problem, Tile
from jax_tenon_rocm.flydsl_kernels.scales import Scales
from jax_tenon_rocm.flydsl_kernels.staging import STEP, Staging
from jax_tenon_rocm.flydsl_kernels.tracing import Value, loop, registers

_TYPES = {
    "bfloat16": fx.BFloat16,
    "float16": fx.Float16,
    "float8_e4m3fn": fx.Float8E4M3FN,
    "float8_e5m2": fx.Float8E5M2,
    "float8_e4m3fnuz": fx.Float8E4M3FNUZ,
    FP4: fx.Float4E2M1FN,
}
_UNIT_SCALES = 0x7F7F7F7F


class Multiplier:
    """The right factor is the MFMA's first operand, so that a lane's four totals lie in one row."""

    def __init__(
        self,
        problem: Problem,
        tile: Tile,
        chip_name: str,
        sides: tuple[Staging, Staging],
        scales: tuple[Scales, ...],
    ) -> None:
        self._problem, self._sides, self._scales = problem, sides, scales
        self._words = 2 if chip_name == "gfx942" else 8 if problem.left.bits == 8 else 4  # of an operand
        self._steps = max(self._words // 4, 1)  # that are read together, as a round
        self._rounds = tile.depth_bytes // STEP // self._steps
        self._operands = [[registers(4 * self._steps, fx.Int32) for _ in range(s.fragments)] for s in sides]
        left, right = sides
        self.totals = [
            [registers(4, fx.Float32) for _ in range(right.fragments)] for _ in range(left.fragments)
        ]

    def run(self, depth_tiles: int) -> None:
        for totals in itertools.chain(*self.totals):
            totals.fill(0)
        self._fetch(fx.Int32(0), 0)
        self._advance(fx.Int32(0), 0)
        self._keep(self._read(0, 0))
        # With both stages in the body, LDS addresses are constants and no register is copied.
        with loop(0, depth_tiles - depth_tiles % STAGES, STAGES) as index:
            for stage in range(STAGES):
                self._multiply_tile(index + stage, stage)
        if depth_tiles % STAGES:
            self._multiply_tile(fx.Int32(depth_tiles - 1), 0)
        fx.rocdl.s_waitcnt(vmcnt=0)  # no load may reach LDS once another group has it

    def _multiply_tile(self, depth_tile: Value, stage: int) -> None:
        """Each round multiplies what the round before has read."""
        for scales in self._scales:
            scales.use()
        for round in range(self._rounds):
            last = round == self._rounds - 1
            if last:
                self._advance(depth_tile + 1, 1 - stage)
            following = self._read(1 - stage, 0) if last else self._read(stage, round + 1)
            count = self._multiply(round)
            self._keep(following)
            self._interleave(count, last)

    def _fetch(self, depth_tile: Value, stage: int) -> None:
        for side in self._sides:
            side.fetch(depth_tile, stage)
        for scales in self._scales:
            scales.fetch(depth_tile)

    def _advance(self, depth_tile: Value, stage: int) -> None:
        """Makes a tile readable. By then all waves have read the one before, so its stage is refilled."""
        for side in self._sides:
            side.commit(stage)
        if self._sides[0].direct:
            fx.rocdl.s_waitcnt(vmcnt=0, lgkmcnt=0)
        fx.barrier()
        for scales in self._scales:
            scales.commit()
        self._fetch(depth_tile + 1, 1 - stage)

    def _read(self, stage: int, round: int) -> list[list[Value]]:
        def joined(parts: tuple[Value, ...]) -> Value:
            return parts[0].shuffle(parts[1], list(range(8))) if len(parts) == 2 else parts[0]

        steps = range(round * self._steps, (round + 1) * self._steps)
        return [
            [joined(parts) for parts in zip(*(side.read(stage, step) for step in steps), strict=True)]
            for side in self._sides
        ]

    def _keep(self, operands: list[list[Value]]) -> None:
        for held, words in zip(itertools.chain(*self._operands), itertools.chain(*operands), strict=True):
            held.store(words)

    def _multiply(self, round: int) -> int:
        """Returns how many MFMAs it wrote."""
        parts = 4 * self._steps // self._words
        for part in range(parts):
            left, right = ([self._part(held, part) for held in side] for side in self._operands)
            for (row, a), (column, b) in itertools.product(enumerate(left), enumerate(right)):
                totals = self.totals[row][column]
                fx.gemm(self._atom(round, row, column), totals, b, a, totals)
        return parts * len(self.totals) * len(self.totals[0])

    def _part(self, held: Value, part: int) -> Value:
        words, operand = held.load(), registers(self._words, fx.Int32)
        operand.store(words.shuffle(words, [part * self._words + word for word in range(self._words)]))
        return operand

    def _atom(self, round: int, row: int, column: int) -> Value:
        problem = self._problem
        first, second = _element(problem.right.type), _element(problem.left.type)
        depth = self._words * 128 // problem.left.bits
        if depth < 128:
            mfma = fx.rocdl.MmaOpCDNA3_MFMAType.get(ATOM, ATOM, depth, first, second, fx.Float32.ir_type)
            return fx.make_mma_atom(mfma)
        (left, left_byte), (right, right_byte) = (
            (self._scales[0].of(row, round), self._scales[1].of(column, round))
            if self._scales
            else ((fx.Int32(_UNIT_SCALES), 0),) * 2
        )
        mfma = fx.rocdl.cdna4.MFMA_Scale(
            ATOM, ATOM, depth, first, second, opsel_a=right_byte, opsel_b=left_byte
        )
        return fx.make_mma_atom(mfma).set_value({"scale_a": right, "scale_b": left})

    def _interleave(self, multiplications: int, fetches: bool) -> None:
        """Spreads a round's loads among its MFMAs, where LLVM would put them all first."""
        loads = [fx.rocdl.sched_dsrd] * sum(side.reads * self._steps for side in self._sides)
        if fetches:
            count = sum(side.copies for side in self._sides) + sum(scales.copies for scales in self._scales)
            writes = sum(side.copies for side in self._sides if not side.direct)
            loads = [fx.rocdl.sched_dswr] * writes + [_schedule_memory] * count + loads
        spread = multiplications * 7 // 8  # the last reads need time to arrive
        for index, schedule in enumerate(loads):
            schedule(1)
            if gap := (index + 1) * spread // len(loads) - index * spread // len(loads):
                fx.rocdl.sched_mfma(gap)
        fx.rocdl.sched_barrier(0)


def _schedule_memory(count: int) -> None:
    fx.rocdl.sched_group_barrier(0x10, count, 0)  # a load into LDS does not count as a read


def _element(name: str) -> Value:
    return _TYPES[name].ir_type if name in _TYPES else ir.Float8E5M2FNUZType.get()
