"""The installed driver: its description of the machine, its settings, and its life in a process."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cpu_driver import Driver, DriverError, library_path

PLUGIN = Path(__file__).parents[1]
SHOW_TARGET = "print(Driver().info.target.decode())"


def in_child(code, **settings):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TENON_CPU")}
    return subprocess.run(
        [sys.executable, "-c", f"import os\nfrom cpu_driver import *\n{code}"],
        cwd=PLUGIN / "tests",
        env=environment | settings,
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_one_symbol_is_exported():
    listing = subprocess.check_output(["nm", "-D", "--defined-only", "-j", library_path()], text=True)
    assert listing.split() == ["TenonGetDriver"]


def test_llvm_agrees_with_the_features():
    import llvmlite.binding as llvm

    driver = Driver()
    assert list(driver.target) == ["arch", "isa", "features", "vendor", "threads", "l1", "l2", "l3"]
    assert driver.target["arch"] == os.uname().machine
    assert driver.info.flags == 3
    features = {feature.removeprefix("+") for feature in driver.target["features"].split(",")}
    if driver.target["arch"] == "x86_64":
        host = llvm.get_host_cpu_features()
        assert all(host[feature] for feature in features)
        if "TENON_CPU_ISA" not in os.environ:
            assert all(host[name] == (name in features) for name in ("avx2", "avx512vl", "avx512bf16"))
    else:
        assert "neon" in features


def test_settings_change_the_target():
    target = in_child(SHOW_TARGET, TENON_CPU_ISA="baseline", TENON_CPU_THREADS="5").stdout
    assert ";isa=baseline;" in target
    assert ";threads=5;" in target
    assert "avx" not in target


def test_threads_follow_the_affinity_mask():
    pin = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    assert ";threads=1;" in in_child(pin + SHOW_TARGET).stdout


@pytest.mark.parametrize(
    ("name", "value"),
    [("TENON_CPU_ISA", "sse9"), *(("TENON_CPU_THREADS", value) for value in ("0", "-2", "2x", "99999"))],
)
def test_bad_settings_are_named(name, value):
    assert f"status 3: {name} is '{value}'" in in_child(SHOW_TARGET, **{name: value}).stderr


def test_device_count():
    driver, count = Driver(), ctypes.c_int32()
    for wanted, expected in [(0, 1), (8, 8)]:
        driver.call("device_count", wanted, ctypes.byref(count))
        assert count.value == expected
    with pytest.raises(DriverError, match="-1 CPU devices"):
        driver.call("device_count", -1, ctypes.byref(count))


def test_too_much_memory_is_an_error():
    driver = Driver()
    for size in (driver.info.memory_bytes + 1, 2**64 - 1):
        with pytest.raises(DriverError, match="status 8: Out of memory"):
            driver.create("allocate", driver.device, ctypes.c_size_t(size))


@pytest.mark.parametrize("size", [0, 100, 5_000_003])
def test_copy(size):
    driver = Driver()
    source = np.random.default_rng(0).integers(1, 256, size + 1, np.uint8)
    target = np.zeros_like(source)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (target, source))
    driver.call("copy", driver.stream, 2, *pointers, ctypes.c_size_t(size))
    np.testing.assert_array_equal(target, np.append(source[:size], 0))


def test_a_forked_child_gets_its_own_workers_and_both_exit():
    code = """
driver = Driver()
body = "%to = getelementptr i64, ptr %out, i64 %task\\nstore i64 %task, ptr %to"
objects = [compile_object(kernel("k", ["out"], body), driver.target["arch"])]
def check():
    threads = len(os.listdir("/proc/self/task"))
    (out,) = driver.run(objects, "k", [np.zeros(1000, np.int64)], tasks=1000, workers=4)
    assert out.tolist() == list(range(1000))
    assert len(os.listdir("/proc/self/task")) == threads + 3
check()
if os.fork() == 0:
    check()
else:
    assert os.wait()[1] == 0
    print("done")
"""
    result = in_child(code, TENON_CPU_THREADS="4")
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
