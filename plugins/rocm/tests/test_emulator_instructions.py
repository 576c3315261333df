"""Instructions that Tenon's own kernels seldom use, against NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from standin_hip import Hip, assemble

pytestmark = pytest.mark.standin

LANE = np.arange(64)
FP8 = {
    ("gfx942", "fp8"): ml_dtypes.float8_e4m3fnuz,
    ("gfx942", "bf8"): ml_dtypes.float8_e5m2fnuz,
    ("gfx950", "fp8"): ml_dtypes.float8_e4m3fn,
    ("gfx950", "bf8"): ml_dtypes.float8_e5m2,
}


@pytest.fixture
def run(monkeypatch):
    def run(body, *registers, chip="gfx950"):
        """Puts 64 words each in v2, v3 and so on, and returns what the body leaves in v2."""
        monkeypatch.setenv("STANDIN_CHIP", chip)
        loads = [f"global_load_dword v{2 + at}, v1, s[4:5] offset:{256 * at}" for at in range(len(registers))]
        lines = [*loads, "s_waitcnt 0", body, "s_waitcnt 0", "global_store_dword v1, v2, s[4:5]"]
        with Hip() as hip:
            return hip.run(assemble(";".join(lines), chip), [each.view("u4") for each in registers])[0]

    return run


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("v_mov_b32_dpp v2, v0 quad_perm:[1,0,3,2]", LANE ^ 1),
        ("v_mov_b32_dpp v2, v0 row_shr:3", np.where(LANE % 16 >= 3, LANE - 3, 99)),
        ("v_mov_b32_dpp v2, v0 row_shl:3 bound_ctrl:1", np.where(LANE % 16 < 13, LANE + 3, 0)),
        ("v_mov_b32_dpp v2, v0 row_bcast:15 row_mask:0xa", np.repeat([99, 15, 99, 47], 16)),
        ("ds_swizzle_b32 v2, v0 offset:swizzle(SWAP,8)", LANE ^ 8),
        ("ds_swizzle_b32 v2, v0 offset:swizzle(BROADCAST,4,1)", LANE // 4 * 4 + 1),
        ("ds_bpermute_b32 v2, v1, v0 offset:4", (LANE + 1) % 64),
        ("ds_permute_b32 v2, v1, v0 offset:4", (LANE - 1) % 64),
        ("v_permlane32_swap_b32 v2, v0", np.where(LANE < 32, 99, LANE - 32)),
        ("v_permlane16_swap_b32 v0, v2", np.where(LANE & 16, 99, LANE + 16)),
        ("v_mbcnt_lo_u32_b32 v2, -1, 0; v_mbcnt_hi_u32_b32 v2, -1, v2", LANE),
        ("v_mov_b32_sdwa v2, v0 dst_sel:BYTE_2 dst_unused:UNUSED_PRESERVE", 99 + (LANE << 16)),
        ("v_bitop3_b32 v2, v0, v1, v2 bitop3:0x78", LANE ^ (LANE * 4 & 99)),
        ("v_pk_sub_u16 v2, v0, v2 op_sel_hi:[0,1] clamp", LANE << 16),
        ("s_set_gpr_idx_on 1, gpr_idx(SRC0); v_mov_b32 v2, v0; s_set_gpr_idx_off", LANE * 4),
    ],
)
def test_lanes_and_parts_of_registers(body, expected, run):
    np.testing.assert_array_equal(run(body, np.full(64, 99, "u4")), expected)


@pytest.mark.parametrize(("chip", "name"), FP8)
def test_eight_bit_floats_are_the_chips_own(chip, name, run):
    random = np.random.default_rng(0)
    x = (random.integers(-32, 32, 64) * 2.0 ** random.integers(-20, 14, 64)).astype("f4")
    body = f"v_cvt_pk_{name}_f32 v3, v2, v2; v_cvt_f32_{name} v2, v3"
    np.testing.assert_array_equal(run(body, x, chip=chip).view("f4"), x.astype(FP8[chip, name]).astype("f4"))


def test_four_bit_floats_are_scaled_and_rounded_to_even(run):
    x = (LANE.astype("f4") - 32) / 2
    body = "v_cvt_scalef32_pk_fp4_f32 v4, v2, v2, 2.0 op_sel:[0,0,1,0];"
    body += "v_cvt_scalef32_pk_f32_fp4 v[2:3], v4, 2.0 op_sel:[1,0,0]"
    np.testing.assert_array_equal(
        run(body, x).view("f4"), (x / 2).astype(ml_dtypes.float4_e2m1fn).astype("f4") * 2
    )


@pytest.mark.parametrize("seed", range(6))
def test_llvms_division_is_correctly_rounded_over_the_whole_range(seed, run):
    top, bottom = np.random.default_rng(seed).integers(0, 1 << 32, (2, 64), "u4").view("f4")
    top[:4], bottom[2:6] = 1e-40, 3e38
    body = """
        v_div_scale_f32 v4, s[6:7], v3, v3, v2; v_rcp_f32 v5, v4; v_div_scale_f32 v6, vcc, v2, v3, v2
        v_fma_f32 v7, -v4, v5, 1.0; v_fmac_f32 v5, v7, v5; v_mul_f32 v7, v6, v5
        v_fma_f32 v8, -v4, v7, v6; v_fmac_f32 v7, v8, v5; v_fma_f32 v4, -v4, v7, v6
        v_div_fmas_f32 v4, v4, v5, v7; v_div_fixup_f32 v2, v4, v3, v2"""
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run(body, top, bottom).view("f4"), top / bottom)


@pytest.mark.parametrize(
    ("name", "dtype", "total"),
    [("f32_16x16x4_f32", "f4", "f4"), ("i32_16x16x32_i8", "i1", "i4"), ("f32_16x16x16_f16", "f2", "f4")],
)
def test_matrix_products(name, dtype, total, run):
    depth = int(name.split("_")[1].split("x")[2])
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 16, depth)).astype(dtype)
    words = [*np.concatenate([np.vstack(np.hsplit(x, 4)).view("u4").T for x in (a, b)])]
    factors = "v2, v3" if len(words) == 2 else "v[2:3], v[4:5]"
    got = run(f"v_mfma_{name} a[0:3], {factors}, 0; v_accvgpr_read_b32 v2, a1", *words).view(total)
    np.testing.assert_array_equal(got, (a.astype(total) @ b.astype(total).T)[1::4].ravel())
