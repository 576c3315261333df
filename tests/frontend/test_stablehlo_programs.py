"""`tools/stablehlo-programs` passes a right program, and fails a wrong one or one that checks nothing."""

import subprocess
import sys
from pathlib import Path

TOOL = Path(__file__).parents[2] / "tools/stablehlo-programs"
CHECK = "stablehlo.custom_call @check.expect_close(%2, %1) : (T, T) -> ()"
PROGRAM = f"""
func.func public @main() -> T {{
  %0 = call @inputs() : () -> T
  %1 = call @expected() : () -> T
  %2 = stablehlo.negate %0 : T
  {CHECK}
  return %2 : T
}}
func.func private @inputs() -> T {{
  %0 = stablehlo.constant dense<[1.0, 2.0]> : T
  return %0 : T
}}
func.func private @expected() -> T {{
  %0 = stablehlo.constant dense<[-1.0, -2.0]> : T
  return %0 : T
}}
"""


def test_only_a_right_answer_passes(tmp_path):
    programs = {
        "right": PROGRAM,
        "wrong": PROGRAM.replace("-2.0", "-2.01"),
        "idle": PROGRAM.replace(CHECK, ""),
    }
    for name, text in programs.items():
        (tmp_path / f"{name}.mlir").write_text(text.replace("T", "tensor<2xf32>"))
    run = subprocess.run([sys.executable, TOOL, tmp_path], capture_output=True, text=True)
    idle, wrong, total = run.stdout.splitlines()
    assert idle == "idle.mlir: ValueError: it checks nothing"
    assert wrong.startswith("wrong.mlir: AssertionError")
    assert (total, run.returncode) == ("1 of 3 pass on tenon_cpu", 1)
