"""The arguments of AITER 0.1.20's bf16 kernels, which pip cannot install, on kernels that only echo them."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest

from jax_tenon.codegen import Declined, MatrixProduct
from jax_tenon.runtime.driver import Driver
from jax_tenon_rocm import RocmBackend, aiter
from jax_tenon_rocm.chips import MI355X

pytestmark = pytest.mark.standin

PRODUCT = MatrixProduct(1, 32, 128, 256, "bfloat16", "bfloat16", "float32", right_transposed=True)
STRIDES = [f"stride{matrix}{axis}" for matrix in "DCAB" for axis in (0, 1)]
NAMES = ["D", "C", "A", "B", "alpha", "beta", *STRIDES, "Mdim", "Ndim", "Kdim", "splitk"]
NAMES += ["is_out_b16", "Bias", "add_bias", "ptr_semaphore"]
POINTERS = {"D", "C", "A", "B", "Bias", "ptr_semaphore"}
ROUNDS_TO_EVEN = "v_cvt_pk_bf16_f32 v3, v0, v0"

# Copies the first word of each argument to D.
SOURCE = """
.text
.globl echo
.p2align 8
.type echo,@function
echo:
  s_load_dwordx2 s[4:5], s[0:1], 0
  v_mov_b32 v1, 0
  {conversion}
  .set n, 0
  .rept {count}
    s_load_dword s6, s[0:1], 16 * n
    s_waitcnt lgkmcnt(0)
    v_mov_b32 v2, s6
    global_store_dword v1, v2, s[4:5] offset:4 * n
    .set n, n + 1
  .endr
  s_endpgm
.rodata
.p2align 6
.amdhsa_kernel echo
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_next_free_vgpr 4
  .amdhsa_accum_offset 4
  .amdhsa_next_free_sgpr 8
  .amdhsa_float_denorm_mode_32 3
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - {{.name: echo, .symbol: echo.kd, .args: [{arguments}], .kernarg_segment_size: {size},
     .kernarg_segment_align: 8, .group_segment_fixed_size: 0, .private_segment_fixed_size: 0,
     .wavefront_size: 64, .sgpr_count: 8, .vgpr_count: 4, .max_flat_workgroup_size: 256}}
.end_amdgpu_metadata
"""


@pytest.fixture
def claim(tmp_path, monkeypatch):
    """Offers a product to an AITER that has one kernel for each tile height that is given."""
    folder = tmp_path / "hsa/gfx950/bf16gemm"
    folder.mkdir(parents=True)
    (tmp_path / "aiter/ops").mkdir(parents=True)
    monkeypatch.setenv("TENON_AITER", str(tmp_path))

    def claim(result_type, kernels, conversion=""):
        lines = ["knl_name,co_name,tn,tileM,tileN,pf,bPreshuffle,splitK,subK,bias"]
        for rows, names in kernels.items():
            sizes = {name: 8 if name in POINTERS else 4 for name in names}
            arguments = ", ".join(
                f"{{.name: {name}, .offset: {16 * n}, .size: {size}, .value_kind: by_value}}"
                for n, (name, size) in enumerate(sizes.items())
            )
            count = len(names)
            source = SOURCE.format(conversion=conversion, count=count, arguments=arguments, size=16 * count)
            assembler = ["llvm-mc-22", "-triple=amdgcn-amd-amdhsa", "-mcpu=gfx950", "-filetype=obj"]
            subprocess.run([*assembler, "-o", tmp_path / "echo.o"], input=source, text=True, check=True)
            linker = ["ld.lld-22", "-shared", tmp_path / "echo.o", "-o", folder / f"height{rows}.co"]
            subprocess.run(linker, check=True)
            lines.append(f"echo,height{rows}.co,1,{rows},64,3,0,0,64,1")
        (folder / "renamed.csv").write_text("\n".join(lines))
        return aiter.libraries(MI355X)[0].claim(replace(PRODUCT, result_type=result_type))

    return claim


@pytest.mark.parametrize(("result_type", "count"), [("float32", 21), ("float32", 22), ("bfloat16", 22)])
def test_each_argument_reaches_its_place(result_type, count, claim):
    kernel = claim(result_type, {32: NAMES[:count]}, ROUNDS_TO_EVEN)
    assert (kernel.grid, kernel.block) == ((2, 1, 1), (256, 1, 1))
    words = np.full(count, 99, np.uint32)
    with (
        Driver(RocmBackend().driver_library()).open(MI355X.target) as device,
        device.holding(words) as result,
    ):
        factors = [result + 16, result + 32]
        device.run(
            kernel, device.kernel(device.load(kernel.code), kernel.symbol), [*factors, result], times=1
        )
        device.read_into(words, result)
    is_bf16 = result_type == "bfloat16"
    expected = dict(zip("ABD", (address % 2**32 for address in (*factors, result)), strict=True))
    expected |= dict.fromkeys(["strideD0", "strideC0"], 128 * (2 if is_bf16 else 4))
    expected |= {"strideA0": 512, "strideB0": 512, "Mdim": 32, "Ndim": 128, "Kdim": 256, "splitk": 1}
    expected |= {"alpha": np.float32(1).view(np.uint32), "is_out_b16": is_bf16}
    assert words.tolist() == [expected.get(name, 0) for name in NAMES[:count]]


@pytest.mark.parametrize(
    ("result_type", "names", "reason"),
    [
        ("float32", [*NAMES, "activation"], "would pass: activation"),
        ("float32", [*NAMES[:14], "Ndim", "Mdim", *NAMES[16:]], "would pass: Ndim, Mdim"),
        ("float32", NAMES[:19], "would pass: Bias, add_bias"),
        ("bfloat16", NAMES[:18], "would pass: is_out_b16"),
        ("bfloat16", NAMES, "does not round ties to even"),
    ],
)
def test_a_kernel_that_is_not_understood_is_declined(result_type, names, reason, claim):
    answer = claim(result_type, {32: names})
    assert isinstance(answer, Declined) and reason in answer.reason and not answer.temporary


def test_one_such_kernel_does_not_switch_off_the_others(claim):
    assert "height32" in claim("float32", {32: NAMES, 48: NAMES}).reason
    assert "height48" in claim("float32", {32: [*NAMES, "activation"], 48: NAMES}).reason
