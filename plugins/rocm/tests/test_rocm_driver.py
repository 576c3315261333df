"""The HIP driver: alone on the stand-in, through JAX, and against AMD's own runtime and headers."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_tenon import TenonError
from jax_tenon.codegen import LibraryKernel
from jax_tenon.runtime.driver import Driver
from jax_tenon_rocm import RocmBackend
from jax_tenon_rocm.arguments import with_arguments
from jax_tenon_rocm.chips import MI300X, MI355X
from jax_tenon_rocm.target import compile_kernels

PLUGIN = Path(__file__).parents[1]
CHIP, OTHER_CHIP = (MI300X, MI355X) if os.environ.get("STANDIN_CHIP") == "gfx942" else (MI355X, MI300X)
SQUARES = """
import jax, numpy as np
print(jax.jit(lambda x: x * x + 1)(np.arange(4)).tolist())
"""
ADD_VALUE = """
define amdgpu_kernel void @add(i64 %value, ptr addrspace(1) %x) {
  %thread = call i32 @llvm.amdgcn.workitem.id.x()
  %at = getelementptr i64, ptr addrspace(1) %x, i32 %thread
  %old = load i64, ptr addrspace(1) %at
  %new = add i64 %old, %value
  store i64 %new, ptr addrspace(1) %at
  ret void
}"""
standin = pytest.mark.standin


def python(*arguments, **settings):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | settings, capture_output=True, text=True
    )


def adder(chip=CHIP, **changes):
    layout = {"kernel": "add", "template": (7).to_bytes(16, "little"), "pointers": {8: 0}} | changes
    return with_arguments(compile_kernels(chip, ADD_VALUE), symbol="seven", **layout)


def run(code):
    kernel, x = LibraryKernel(code, "seven", block=(64, 1, 1)), np.arange(64, dtype=np.int64)
    with Driver(RocmBackend().driver_library()).open(CHIP.target) as device, device.holding(x) as memory:
        device.run(kernel, device.kernel(device.load(kernel.code), kernel.symbol), [memory], times=2)
        device.read_into(x, memory)
    return x


@standin
def test_a_kernel_gets_values_beside_its_pointers():
    np.testing.assert_array_equal(run(adder()), np.arange(64) + 14)


BAD_OBJECTS = {
    "is not an ELF file": lambda: b"text",
    "code object is cut short": lambda: adder()[:-100],
    "layout is cut short": lambda: adder()[:20],
    "pointer lies outside": lambda: adder(pointers={12: 0}),
    "too few arguments": lambda: adder(pointers={8: 1}),
    "No code object has the kernel seven": lambda: compile_kernels(CHIP, ADD_VALUE),
    "compiled for another chip": lambda: adder(OTHER_CHIP),
}


@standin
@pytest.mark.parametrize("cause", BAD_OBJECTS)
def test_a_bad_object_is_an_error(cause):
    with pytest.raises(TenonError, match=cause):
        run(BAD_OBJECTS[cause]())


@standin
def test_each_device_runs_programs():
    x = np.arange(100, dtype=np.float32)
    first, second = jax.devices("tenon_rocm")
    y = jax.device_put(jax.device_put(x, first) * 2, second) + 1
    assert y.device == second
    np.testing.assert_array_equal(y, 2 * x + 1)


@standin
def test_work_goes_on_after_memory_runs_out():
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jnp.zeros(1 << 40, jnp.uint8).block_until_ready()
    assert jnp.arange(5).sum() == 10


@standin
def test_a_lost_device_is_an_error_and_the_process_still_ends_cleanly():
    again = "try: jax.numpy.arange(9).sum().item()\nexcept jax.errors.JaxRuntimeError as error: print(error)"
    done = python("-c", SQUARES + again, STANDIN_LOSE_AT_LAUNCH="2")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("[1, 2, 5, 10]\nUNAVAILABLE: The GPU was lost")


@pytest.mark.parametrize("missing", ["runtime", pytest.param("gpu", marks=standin)])
def test_without_a_gpu_jax_works_and_the_doctor_says_why(missing, tmp_path):
    if missing == "runtime":
        for version in (".7", ".6", ""):  # these hide any that the machine has
            (tmp_path / f"libamdhip64.so{version}").touch()
        libraries, cause = str(tmp_path), "The HIP runtime does not load"
    else:
        install = [PLUGIN.parents[1] / "tools/env/conda-package", "hip-runtime-amd=6.3"]
        real_runtime = subprocess.check_output(install, text=True).strip()
        libraries, cause = f"{real_runtime}/lib", "HIP finds no AMD GPU.*returned 100"
    settings = {"JAX_PLATFORMS": "", "LD_LIBRARY_PATH": libraries, "ROCM_PATH": str(tmp_path)}
    done = python("-c", SQUARES + "print(jax.default_backend())", **settings)
    assert (done.stdout, done.stderr) == ("[1, 2, 5, 10]\ncpu\n", "")

    doctor = python(Path(sys.executable).with_name("tenon"), "doctor", **settings)
    assert re.search(rf"tenon_rocm .*\n +no device: {cause}", doctor.stdout)
    assert doctor.returncode == 0


@standin
def test_only_a_copy_of_pageable_memory_waits_for_the_stream():
    with Driver(RocmBackend().driver_library()).open(CHIP.target) as device:
        memory, pinned = device.put(np.full(4, 7, np.uint8)), device.pinned(4)
        pinned[:] = 0
        assert not device.read(memory, pinned).any()
        assert device.read(memory, np.zeros(4, np.uint8)).all()
        assert pinned.all()


# Prints the folder, in the environment, of each of ROCm's libraries that a driver loads.
LOADED_FROM = """
import re, sys
from pathlib import Path
from jax_tenon.runtime.driver import Device, Driver
with Device(Driver(Path(sys.argv[1]))) as device:
    device.driver.table.collective_library(device.handle)
loaded = re.findall(r"([^/]+)/lib/lib(amdhip64|rccl)", Path("/proc/self/maps").read_text())
print(*sorted({f"{name}:{folder}" for folder, name in loaded}))
"""


@standin
@pytest.mark.parametrize("client", ["jax", "other", "jax with ROCM_PATH"])
def test_rocm_from_pip_is_found(client, tmp_path):
    folders = os.environ["LD_LIBRARY_PATH"].split(":")
    emulator = next(x for folder in folders for x in Path(folder).glob("libamdhip64.so.7"))
    site = tmp_path / "lib/python3.12/site-packages"
    family, other_family = ("gfx94X", "gfx950") if CHIP is MI300X else ("gfx950", "gfx94X")
    driver = tmp_path / "copied" if client == "other" else site / "jax_tenon_rocm"
    driver /= "libtenon_rocm_driver.so"
    files = {
        driver: RocmBackend().driver_library(),
        site / "_rocm_sdk_core/lib/libamdhip64.so.7": emulator,
        site / f"_rocm_sdk_libraries_{family}_dcgpu/lib/librccl.so.1": emulator,
        site / f"_rocm_sdk_libraries_{other_family}_dcgpu/lib/librccl.so.1": emulator,
        tmp_path / "chosen/lib/libamdhip64.so.7": emulator,
        tmp_path / "chosen/lib/librccl.so.1": emulator,
    }
    for path, source in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, path)
    if client == "other":
        driver.with_name("libtenon_rocm_pjrt.so.conf").write_text(f"python={tmp_path}/bin/python\n")

    chosen = "ROCM_PATH" in client
    without_rocm = ":".join(x for x in folders if x != str(emulator.parent) and not x.endswith("rccl"))
    root = str(tmp_path / "chosen") if chosen else ""
    done = python("-c", LOADED_FROM, driver, LD_LIBRARY_PATH=without_rocm, ROCM_PATH=root)
    from_pip = f"amdhip64:_rocm_sdk_core rccl:_rocm_sdk_libraries_{family}_dcgpu\n"
    assert done.stdout == ("amdhip64:chosen rccl:chosen\n" if chosen else from_pip), done.stderr


@standin
def test_the_declarations_are_hips(tmp_path):
    packages = subprocess.check_output([PLUGIN / "tools/install-aiter", sys.executable], text=True).strip()
    flags = ["-std=c++20", "-D__HIP_PLATFORM_AMD__", "-isystem", f"{packages}/triton/backends/amd/include"]
    flags += ["-I", PLUGIN / "native/include"]
    subprocess.run(["c++", *flags, PLUGIN / "tests/hip_abi_check.cc", "-o", tmp_path / "check"], check=True)
    assert subprocess.run([tmp_path / "check"]).returncode == 0


@standin
def test_a_float16_product_keeps_the_sign_of_zero():
    zeros = np.array([0.0, -0.0, -0.0], np.float16)
    product = jax.jit(jnp.multiply)(zeros, np.array([-1, 1, -1], np.float16))
    assert np.signbit(product).tolist() == [True, True, False]
