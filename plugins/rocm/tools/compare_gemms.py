"""Prints static figures of the inner loops of Tenon's GEMMs and AITER's. It needs no GPU, and times nothing.

    TENON_AITER=FOLDER python plugins/rocm/tools/compare_gemms.py

It needs `llvm-objdump` 22 or later.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from jax_tenon.codegen import Declined, MatrixProduct, ScaledProduct
from jax_tenon_rocm import code_object
from jax_tenon_rocm.aiter.installation import find_installation
from jax_tenon_rocm.aiter.kernel_list import listed_binaries
from jax_tenon_rocm.aiter.products import BF16_KERNELS, FP4_KERNELS
from jax_tenon_rocm.chips import MI300X, MI355X, WAVE, Chip
from jax_tenon_rocm.flydsl_kernels import plan
from jax_tenon_rocm.flydsl_kernels.library import build_product, problem_of

SIDE = 4096
SIMDS, MAX_WAVES, REGISTERS, REGISTER_UNIT = 4, 8, 512, 8  # a compute unit's SIMDs, and what each has
HEADINGS = ("Chip", "Type", "Kernel", "Loop", "MFMA", "Share", "Registers", "LDS KiB", "Waves per SIMD")

BF16 = MatrixProduct(1, SIDE, SIDE, SIDE, "bfloat16", "bfloat16", "float32", right_transposed=True)
FP4 = ScaledProduct(1, SIDE, SIDE, SIDE, "bfloat16")
# For each maker, its largest tile and one that both have.
COMPARISONS = (
    (MI300X, "bf16", BF16, ("256x256", "64x64"), BF16_KERNELS, ("96x64", "64x64")),
    (MI355X, "bf16", BF16, ("256x256", "64x64"), BF16_KERNELS, ("256x256", "64x64")),
    (MI355X, "MXFP4", FP4, ("256x256", "128x128"), FP4_KERNELS, ("256x256", "128x128")),
)


def inner_loop(code: bytes, chip: Chip) -> list[str]:
    """The opcodes of the loop that has the most MFMAs."""
    objdump = shutil.which("llvm-objdump-22") or shutil.which("llvm-objdump")
    if objdump is None:
        sys.exit("llvm-objdump is not on PATH. On Debian it is in llvm-22.")
    text = subprocess.check_output(
        [objdump, "--disassemble", f"--mcpu={chip.name}", "-"], input=code
    ).decode()
    lines = re.findall(r"^\s+(\w+).*// ([0-9A-F]+): ([0-9A-F]{8})", text, re.MULTILINE)
    opcodes = {int(address, 16): opcode for opcode, address, _ in lines}
    loops = []
    for opcode, address, word in lines:
        jump = int.from_bytes(bytes.fromhex(word[4:]), signed=True)
        if "branch" in opcode and jump < 0:
            end = int(address, 16)
            loops.append([name for at, name in opcodes.items() if end + 4 + 4 * jump <= at <= end])
    return max(loops, key=count_mfmas)


def count_mfmas(opcodes: list[str]) -> int:
    return sum(opcode.startswith("v_mfma") for opcode in opcodes)


def figures(code: bytes, chip: Chip) -> tuple[str, ...]:
    (facts,) = code_object.kernels(code).values()
    loop = inner_loop(code, chip)
    waves = facts.threads // WAVE
    by_registers = min(REGISTERS // plan.round_up(facts.registers, REGISTER_UNIT), MAX_WAVES)
    groups = min(by_registers * SIMDS // waves, chip.shared_bytes // facts.shared_bytes)
    mfmas = count_mfmas(loop)
    share = f"{100 * mfmas / len(loop):.0f} %"
    sizes = (facts.registers, facts.shared_bytes / 1024, groups * waves / SIMDS)
    return str(len(loop)), str(mfmas), share, *(f"{size:g}" for size in sizes)


def rows(binaries: Path) -> Iterator[tuple[str, ...]]:
    for chip, type, product, our_sizes, kernels, their_sizes in COMPARISONS:
        problem = problem_of(product)
        listed = listed_binaries(kernels, binaries / chip.name)
        if isinstance(listed, Declined):
            sys.exit(listed.reason)
        paths = {f"{binary.rows}x{binary.columns}": binary.path for binary in listed}
        for ours, theirs in zip(our_sizes, their_sizes, strict=True):
            tile = next(t for t in plan.candidates(problem, chip) if f"{t.rows}x{t.columns}" == ours)
            kernel = build_product(problem, tile, chip)
            if isinstance(kernel, Declined):
                sys.exit(f"No kernel in {tile} for {chip.name}: {kernel.reason}")
            yield chip.name, type, f"Tenon {ours}", *figures(kernel.code, chip)
            if theirs in paths:
                yield chip.name, type, f"AITER {theirs}", *figures(paths[theirs].read_bytes(), chip)


def main() -> None:
    installation = find_installation()
    if installation is None or sys.argv[1:]:
        sys.exit(__doc__)
    for row in (HEADINGS, ["---"] * len(HEADINGS), *rows(installation.binaries)):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
