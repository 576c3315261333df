"""LLVM turns an atomic that it doubts into a loop, in silence. So these read the machine code."""

import subprocess

import jax
import numpy as np
import pytest

from jax_tenon.compiler.compilation import build_program
from jax_tenon.compiler.frontend.module import read_program
from jax_tenon_rocm import RocmBackend
from jax_tenon_rocm.chips import MI300X, MI355X

pytestmark = pytest.mark.standin


@pytest.mark.parametrize("chip", [MI300X, MI355X], ids=lambda chip: chip.name)
@pytest.mark.parametrize("bits", [32, 64])
def test_a_float_scatter_add_is_the_chips_own_atomic(chip, bits, tmp_path):
    with jax.enable_x64():
        x, updates = np.ones(100, f"float{bits}"), np.ones(5000, f"float{bits}")
        lowered = jax.jit(lambda x, at, v: x.at[at].add(v)).lower(x, np.zeros(5000, np.int32), updates)
    program = build_program(
        read_program(lowered.as_text().encode()), RocmBackend().code_generator(chip.target)
    )
    (tmp_path / "kernels.co").write_bytes(program.objects[0])
    listing = subprocess.check_output(["llvm-objdump-22", "-d", tmp_path / "kernels.co"], text=True)
    assert f"global_atomic_add_f{bits}" in listing
    assert "cmpswap" not in listing
