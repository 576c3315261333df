"""The installed driver: its description of the machine, its settings, and its life in a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from cpu_driver import Cpu, library_path

from jax_tenon.runtime.driver import DriverError

PLUGIN = Path(__file__).parents[1]
SHOW_TARGET = "print(Cpu().target)"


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

    driver = Cpu()
    assert list(driver.facts) == ["arch", "isa", "features", "vendor", "threads", "l1", "l2", "l3"]
    assert driver.facts["arch"] == os.uname().machine
    assert driver.info.flags == 3
    features = {feature.removeprefix("+") for feature in driver.facts["features"].split(",")}
    if driver.facts["arch"] == "x86_64":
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
    assert f"{name} is '{value}'" in in_child(SHOW_TARGET, **{name: value}).stderr


def test_device_count():
    driver = Cpu().driver
    assert [driver.device_count(wanted) for wanted in (0, 8)] == [1, 8]
    with pytest.raises(DriverError, match="-1 CPU devices"):
        driver.device_count(-1)


def test_it_promises_no_more_memory_than_the_machine_has():
    with Cpu() as cpu, pytest.raises(DriverError, match="Out of memory"):
        cpu.allocate(cpu.info.memory_bytes + 1)


def test_a_forked_child_gets_its_own_workers_and_both_exit():
    code = """
driver = Cpu()
body = "%to = getelementptr i64, ptr %out, i64 %task\\nstore i64 %task, ptr %to"
objects = [compile_object(kernel("k", ["out"], body), driver.facts["arch"])]
def check():
    threads = len(os.listdir("/proc/self/task"))
    (out,) = driver.call(objects, "k", [np.zeros(1000, np.int64)], tasks=1000, workers=4)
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
