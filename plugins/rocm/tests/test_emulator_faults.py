"""The stand-in rejects what it says it rejects, and accepts the same kernel once it is mended."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from standin_hip import TO_DEVICE, TO_HOST, Hip, HipError, assemble

pytestmark = pytest.mark.standin

LOAD = "global_load_dword v2, v1, s[4:5]"
FIRST_WAVE_TO_LDS = (
    "s_mov_b32 m0, 0; v_and_b32 v4, 255, v1; v_cmp_gt_u32 vcc, 64, v0; s_mov_b64 exec, vcc;"
    "global_load_lds_dword v1, s[4:5]; s_mov_b64 exec, -1"
)

# Each has a kernel with a gap, what breaks it, what mends it, and the complaint.
KERNELS = {
    "opcode": ("{} v2, v0, v0, v0", "v_cubeid_f32", "v_fma_f32", "unknown opcode v_cubeid_f32"),
    "encoding": (".long {}", "0xffffffff", "0xbf800000", "no instruction of gfx950"),
    "modifier": ("v_mad_u32_u24 v2, v0, v0, v0 {}", "clamp", "", "unknown modifier clamp"),
    "left over": ("v_mfma_f32_16x16x4_f32 a[0:3], v0, v0, 0 {}", "blgp:1", "", "unknown modifier blgp"),
    "past the end": (LOAD + " offset:{}", 1, 0, "out-of-bounds global .* has 512 bytes"),
    "before the start": ("global_store_dword v1, v0, s[4:5] offset:{}", -4, 0, "out-of-bounds global"),
    "scalar": ("s_load_dword s6, s[4:5], {}", 512, 508, "out-of-bounds global"),
    "buffer": (
        "s_mov_b32 s6, {}; s_mov_b32 s7, 0x20000; buffer_load_dword v2, v1, s[4:7], 0 offen offset:4",
        *(516, 512, "out-of-bounds global"),
    ),
    "arguments": ("global_store_dword v1, v0, {}", "s[0:1]", "s[4:5]", "read-only"),
    "lds": ("ds_read_b32 v2, v1 offset:{}", 516, 512, "out-of-bounds LDS"),
    "scratch": ("scratch_store_dword off, v0, off offset:{}", 16, 12, "out-of-bounds scratch"),
    "vector register": ("v_mov_b32 {}, 0", "v32", "v31", "beyond the 32 registers"),
    "accumulator": ("v_accvgpr_write_b32 {}, 0", "a16", "a15", "beyond the 16 registers"),
    "scalar register": ("s_mov_b32 {}, 0", "s32", "s23", "beyond the 32 registers"),
    "vmcnt": (LOAD + "; s_waitcnt {}(0); v_mov_b32 v3, v2", "lgkmcnt", "vmcnt", "v2 is used before .* vmcnt"),
    "vmcnt too high": (
        LOAD + "; global_store_dword v1, v0, s[4:5]; s_waitcnt vmcnt({}); v_mov_b32 v3, v2",
        *(2, 1, "v2 is used before .* vmcnt"),
    ),
    "overwritten": (LOAD + "; v_mov_b32 {}, 0", "v2", "v3", "v2 is used before"),
    "lgkmcnt": (
        "ds_read_b32 a2, v1; s_waitcnt lgkmcnt({}); v_accvgpr_read_b32 v3, a2",
        *(1, 0, "a2 is used before .* lgkmcnt"),
    ),
    "scalar loads pass each other": (
        "s_load_dword s6, s[4:5], 0; s_load_dword s7, s[4:5], 4; s_waitcnt lgkmcnt({}); s_mov_b32 s8, s6",
        *(1, 0, "s6 is used before .* lgkmcnt"),
    ),
    "load into lds": (
        FIRST_WAVE_TO_LDS + "; {}; s_barrier; ds_read_b32 v2, v4",
        *("s_waitcnt lgkmcnt(0)", "s_waitcnt vmcnt(0)", "LDS at 0x0 is used before .* vmcnt"),
    ),
    "wait after the barrier": (
        FIRST_WAVE_TO_LDS + "; {}; ds_read_b32 v2, v4",
        *("s_barrier; s_waitcnt vmcnt(0)", "s_waitcnt vmcnt(0); s_barrier", "LDS race"),
    ),
    "read after write": (
        "v_and_b32 v3, 255, v1; ds_write_b32 v1, v0; {}; ds_read_b32 v2, v3",
        *("", "s_barrier", "LDS race .* wave 0 wrote"),
    ),
    "write after read": (
        "v_xor_b32 v3, 256, v1; ds_read_b32 v2, v3; {};"
        "v_cmp_le_u32 vcc, 64, v0; s_mov_b64 exec, vcc; ds_write_b32 v1, v0",
        *("", "s_barrier", "LDS race .* wave 0 read"),
    ),
}


def in_child(program, reports, **settings):
    """Runs a program whose faults do not count against this run."""
    prelude = "from standin_hip import *\n"
    environment = os.environ | {"STANDIN_REPORTS": str(reports), "STANDIN_CHIP": "gfx950"} | settings
    command = [sys.executable, "-c", prelude + program]
    done = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    return done, (reports / "faults").read_text() if (reports / "faults").exists() else ""


@pytest.fixture
def hip(monkeypatch):
    monkeypatch.setenv("STANDIN_CHIP", "gfx950")
    with Hip() as opened:
        yield opened


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    bodies = [body.format(broken) for body, broken, _, _ in KERNELS.values()]
    program = f"""
for body in {bodies}:
    with Hip() as hip:
        try:
            hip.run(assemble(body, "gfx950"), np.zeros(128, "u4"), threads=128)
            print("accepted")
        except HipError as error:
            print(error)
"""
    done, faults = in_child(program, tmp_path_factory.mktemp("reports"))
    assert dict(zip(KERNELS, done.stdout.split(), strict=True)) == dict.fromkeys(
        KERNELS, "hipErrorLaunchFailure"
    )
    return dict(zip(KERNELS, faults.splitlines(), strict=True))


@pytest.mark.parametrize("name", KERNELS)
def test_a_broken_kernel_is_rejected_and_a_mended_one_runs(name, complaints, hip):
    body, _, mended, complaint = KERNELS[name]
    place = r"kernel probe at 0x\w+ \(.+\), workgroup \(0, 0, 0\), wave \d"
    assert re.search(f"{place}: .*{complaint}", complaints[name])
    hip.run(assemble(body.format(mended), "gfx950"), np.zeros(128, "u4"), threads=128)


@pytest.mark.parametrize(
    ("chip", "link", "error"), [("gfx942", True, "NoBinaryForGpu"), ("gfx950", False, "InvalidImage")]
)
def test_an_unfit_code_object_is_refused(chip, link, error, hip):
    with pytest.raises(HipError, match=error):
        hip.run(assemble("", chip, link=link), [0])


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        ("Hip().allocate(8)", "LEAK: 1 of kind allocation"),
        ("with Hip() as hip: hip.copy(hip.allocate(8), np.zeros(2), TO_DEVICE)", "out-of-bounds copy"),
        ("with Hip() as hip: hip.run(assemble('', 'gfx950'), [0], threads=192)", "too many threads"),
        ("with Hip() as hip: hip.run(assemble('', 'gfx950'), [0], lds=160 << 10)", "more LDS"),
    ],
)
def test_misuse_of_hip_is_reported(program, fault, tmp_path):
    assert fault in in_child(program, tmp_path)[1]


def test_the_host_cannot_read_device_memory(tmp_path):
    program = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    done, faults = in_child(program + "ctypes.string_at(Hip().allocate(8), 1)", tmp_path)
    assert done.returncode == -signal.SIGSEGV
    assert "the host touched device memory" in faults


def test_work_happens_only_at_a_wait(hip):
    buffer, back = hip.allocate(4), hip.pinned(4)
    hip.copy(buffer, sent := np.array([7], "u4"), TO_DEVICE)
    hip.copy(buffer, back, TO_HOST)
    assert back == 0
    hip.wait()
    assert back == sent


@pytest.mark.parametrize("load", ["", "ds_read_b32 v2, v1", "scratch_load_dword v2, off, off"])
def test_fresh_registers_lds_and_scratch_hold_nans(load, hip):
    body = f"{load}; s_waitcnt 0; global_store_dword v1, v2, s[4:5]"
    assert np.isnan(hip.run(assemble(body, "gfx950"), np.zeros(64, "f4"))).all()


def test_fresh_memory_holds_nans(hip):
    hip.copy(hip.allocate(64), seen := np.zeros(16, "f4"), TO_HOST)
    hip.wait()
    assert np.isnan(seen).all()
