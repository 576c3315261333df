"""The matrix instruction, MFMA, for the core's products: 16 by 16 totals from each wave."""

from __future__ import annotations

from jax_tenon.codegen import MatrixInstruction
from jax_tenon_rocm.chips import Chip

# For each operand type, the intrinsic and its element.
_INTRINSICS = {
    "gfx942": {"float16": ("16x16x16f16", "half"), "bfloat16": ("16x16x16bf16.1k", "i16")},
    "gfx950": {"float16": ("16x16x32.f16", "half"), "bfloat16": ("16x16x32.bf16", "bfloat")},
}
_DEPTH_OF_LANE = {"gfx942": 4, "gfx950": 8}


def instructions(chip: Chip) -> tuple[MatrixInstruction, ...]:
    share = _DEPTH_OF_LANE[chip.name]
    return tuple(
        MatrixInstruction(
            f"tenon.mfma.{type}",
            type,
            rows=16,
            columns=16,
            depth=4 * share,
            left=lambda lane, i: (lane % 16, lane // 16 * share + i),
            right=lambda lane, i: (lane // 16 * share + i, lane % 16),
            totals=lambda lane, i: (lane // 16 * 4 + i, lane % 16),
        )
        for type in _INTRINSICS[chip.name]
    )


def prelude(chip: Chip) -> str:
    share = _DEPTH_OF_LANE[chip.name]
    return "".join(
        _definition(f"tenon.mfma.{type}", name, f"<{share} x i16>", f"<{share} x {element}>")
        for type, (name, element) in _INTRINSICS[chip.name].items()
    )


def _definition(function: str, name: str, bits: str, operand: str) -> str:
    intrinsic = f"<4 x float> @llvm.amdgcn.mfma.f32.{name}"
    return f"""
define internal <4 x float> @{function}({bits} %a, {bits} %b, <4 x float> %c) alwaysinline convergent {{
  %left = bitcast {bits} %a to {operand}
  %right = bitcast {bits} %b to {operand}
  %sums = call {intrinsic}({operand} %left, {operand} %right, <4 x float> %c, i32 0, i32 0, i32 0)
  ret <4 x float> %sums
}}"""
