"""Xe2's matrix instruction, DPAS, as the cl_intel_subgroup_matrix_multiply_accumulate extension has it."""

from __future__ import annotations

from jax_tenon.codegen import MatrixInstruction

_OPERAND_TYPES = {"float16": "f16", "bfloat16": "bf16"}

INSTRUCTIONS = tuple(
    MatrixInstruction(
        f"tenon.dpas.{short}",
        name,
        rows=8,
        columns=16,
        depth=16,
        left=lambda lane, i: (i, lane),
        right=lambda lane, i: (i, lane),
        totals=lambda lane, i: (i, lane),
    )
    for name, short in _OPERAND_TYPES.items()
)


def _definition(short: str) -> str:
    name = f"intel_sub_group_{short}_{short}_matrix_mad_k16"
    builtin = f"spir_func <8 x float> @_Z{len(name)}{name}Dv8_sDv8_iDv8_f"
    return f"""
declare {builtin}(<8 x i16>, <8 x i32>, <8 x float>) convergent
define internal <8 x float> @tenon.dpas.{short}(<8 x i16> %a, <16 x i16> %b, <8 x float> %c) alwaysinline {{
  %pairs = bitcast <16 x i16> %b to <8 x i32>
  %sums = call {builtin}(<8 x i16> %a, <8 x i32> %pairs, <8 x float> %c)
  ret <8 x float> %sums
}}"""


PRELUDE = "".join(map(_definition, _OPERAND_TYPES.values()))
