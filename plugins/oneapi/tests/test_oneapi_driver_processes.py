"""What only a whole process shows: the faults that the stand-in catches, the cache, and no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
ROOT = TESTS.parents[2]
DRIVER = """
import ctypes as c, numpy as np
from oneapi_driver import *
driver, x = Gpu(), np.zeros(16, np.int32)
"""
SQUARES = """
import jax, numpy as np
print(jax.jit(lambda x: x * x + 1)(np.arange(4)).tolist())
"""


def python(*arguments, emulate=False, **settings):
    """With `emulate`, faults go to a `tools/emulate` of its own, and not to the one around the tests."""
    wrapper = [ROOT / "tools/emulate", "--no-build", "oneapi"] if emulate else []
    environment = os.environ | {"PYTHONPATH": str(TESTS)} | settings
    return subprocess.run(
        [*wrapper, sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("missing", ["loader", pytest.param("gpu", marks=pytest.mark.standin)])
def test_without_a_gpu_jax_works_and_the_doctor_says_why(missing, tmp_path):
    settings = {"JAX_PLATFORMS": "", "STANDIN_DEVICES": "0", "ZEL_ENABLE_BASIC_LEAK_CHECKER": "0"}
    if missing == "loader":
        (tmp_path / "libze_loader.so.1").touch()  # hides any that the machine has
        settings["LD_LIBRARY_PATH"] = str(tmp_path)
    done = python("-c", SQUARES + "print(jax.default_backend())", **settings)
    assert (done.stdout, done.stderr) == ("[1, 2, 5, 10]\ncpu\n", "")

    doctor = python(Path(sys.executable).with_name("tenon"), "doctor", **settings)
    cause = {"loader": "The Level Zero loader is missing", "gpu": "Level Zero finds no Intel GPU"}[missing]
    assert re.search(rf"tenon_oneapi .*\n +no device: {cause}", doctor.stdout)
    assert doctor.returncode == 0


FAULTS = {
    "host reads": ("c.string_at(driver.allocate(64), 1)", 139, ""),
    "kernel overruns": (
        "driver.start(driver.load(adder()), 'add', [at := driver.put(x)], groups=2); driver.get(at, x)",
        139,
        "",
    ),
    "copy overruns": ("driver.get(driver.allocate(32), x)", 1, "a copy runs past an allocation"),
    "host pointer": (
        "driver.start(driver.load(adder()), 'add', [x.ctypes.data])",
        1,
        "not in device memory",
    ),
    "leak": ("driver.driver.create('allocate', driver.handle, 64)", 1, "zeMemFree.*LEAK = 1"),
    "invalid call": (
        "c.CDLL('libze_loader.so.1').zeContextDestroy(None)",
        1,
        r"INVALID_NULL_HANDLE\) in zeContextDestroy",
    ),
}


@pytest.mark.standin
@pytest.mark.parametrize("fault", FAULTS)
def test_the_stand_in_catches(fault):
    code, status, message = FAULTS[fault]
    done = python("-c", f"{DRIVER}with driver: {code}", emulate=True)
    assert done.returncode == status, done.stderr
    assert re.search(message, done.stderr.partition("the stand-in saw faults")[2])


@pytest.mark.standin
def test_a_lost_device_is_an_error_and_the_process_still_ends_cleanly():
    code = f"""{SQUARES}
for attempt in range(2):
    try:
        print(jax.jit(lambda x: x + attempt + 1)(np.arange(4)).tolist())
    except jax.errors.JaxRuntimeError as error:
        print(error)
"""
    done = python("-c", code, emulate=True, STANDIN_LOSE_AT_LAUNCH="2")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("[1, 2, 5, 10]\n")
    assert done.stdout.count("UNAVAILABLE: The GPU was lost") == 2


@pytest.mark.standin
def test_native_binaries_are_cached_and_fall_back_to_spirv():
    def works(**settings):
        done = python("-c", SQUARES, TENON_CACHE="on", **settings)
        assert done.stdout == "[1, 2, 5, 10]\n" or "lacks a library, such as its compiler" in done.stderr
        return done.returncode == 0

    assert works()
    assert works(STANDIN_COMPILER="0")
    assert not works(STANDIN_COMPILER="0", STANDIN_VERSION="2")
    # The same version rejects its binary, which is then replaced.
    assert works(STANDIN_BINARY_FORMAT="2")
    assert works(STANDIN_BINARY_FORMAT="2", STANDIN_COMPILER="0")


@pytest.mark.standin
@pytest.mark.parametrize("listed", [{"STANDIN_DEVICES": "0"}, {"STANDIN_CHIP": "iris_xe"}, {}])
def test_a_card_that_an_old_driver_leaves_out_is_named(listed, tmp_path):
    """The command sees a folder of our own in place of the PCI bus."""
    (card := tmp_path / "0000:03:00.0").mkdir()
    (card / "vendor").write_text("0x8086\n")
    (card / "device").write_text("0xe223\n")
    mount = 'mount --bind "$0" /sys/bus/pci/devices && exec "$@"'
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", mount, tmp_path, sys.executable, "-c", "import jax; jax.devices()"],
        env=os.environ | {"JAX_PLATFORMS": "tenon_oneapi", "ZEL_ENABLE_BASIC_LEAK_CHECKER": "0"} | listed,
        capture_output=True,
        text=True,
    )
    assert bool(done.returncode) == ("STANDIN_DEVICES" in listed), done.stderr
    assert bool(re.search(r"B70.* at 0000:03:00.0.* 25\.27", done.stderr)) == bool(listed)
