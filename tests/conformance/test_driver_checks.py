import json
import os
import platform
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from jax_tenon.tools.conformance.driver_checks import CHECKS
from jax_tenon.tools.conformance.driver_checks.runner import DriverChecker
from jax_tenon.tools.conformance.progress import with_progress
from jax_tenon.tools.conformance.publication import anonymous
from jax_tenon_cpu import CpuBackend

INCLUDE = Path(__file__).parents[2] / "core/include"
PLUGIN_TESTS = """
pytest_plugins = ["jax_tenon.pytest_plugin"]

def test_driver(tenon_driver_check):
    tenon_driver_check("tenon_cpu")

def test_operation(tenon_operation_check):
    tenon_operation_check("tenon_cpu", sample=0.02)
"""
# The CPU's driver, with pinned memory.
PINNING_DRIVER = """
#include <dlfcn.h>
#include <string.h>
static TenonDriver cpu, table;
static char* first;
static TenonStatus Allocate(TenonDevice* device, size_t size, void** memory) {
  TenonStatus status = cpu.allocate(device, size, memory);
  if (!first) first = *memory;
  return status;
}
static TenonStatus Pin(TenonDevice* device, size_t size, void** memory) {
  TenonStatus status = cpu.allocate(device, size + 64, memory);
  *memory = (char*)*memory + 64;
  return status;
}
static void Unpin(TenonDevice* device, void* memory, size_t size) {
  cpu.release(device, (void*)(((size_t)memory - 1) / 64 * 64), size + 64);
}
static void Trim(TenonDevice* device, uint64_t epoch, uint64_t keep_from) { if (0) *first = 0; }
static void Close(TenonDevice* device) { first = 0, cpu.device_close(device); }
const TenonDriver* TenonGetDriver(void) {
  table = cpu = *((TenonGetDriverFunction)dlsym(dlopen("CPU_DRIVER", RTLD_NOW), "TenonGetDriver"))();
  table.allocate = Allocate, table.device_close = Close, table.trim = Trim;
  table.allocate_pinned = Pin, table.release_pinned = Unpin;
  return &table;
}
"""


def results(folder):
    return {x["check"]: x["result"] for x in json.loads((folder / "conformance.json").read_text())["driver"]}


def compiled(folder, source):
    command = ["cc", "-shared", "-fPIC", "-I", INCLUDE, "-xc", "-", "-o", folder / "stub.so"]
    subprocess.run(command, input=f"#include <tenon/driver.h>\n{source}", text=True, check=True)
    return folder / "stub.so"


def stub(folder, members):
    source = f"""static TenonDriver table = {{.struct_size = sizeof table, {members}}};
        const TenonDriver* TenonGetDriver(void) {{ return &table; }}"""
    return compiled(folder, source)


def test_a_driver_is_checked_with_no_compiler_half(tenon, tmp_path):
    status, printed = tenon(CpuBackend().driver_library(), "--report", tmp_path)
    assert status == 0, printed
    found = results(tmp_path)
    assert set(found) == set(CHECKS)
    assert {found[x] for x in ("copies.on_device", "stream.wait", "memory.exhaustion")} == {"passed"}
    assert found["launch.result"] == found["launch.order"] == "skipped"
    assert str(CpuBackend().driver_library().parent) not in (tmp_path / "conformance.md").read_text()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (".abi_version = 77", "version 77 of the driver ABI, but this Tenon has version 1"),
        (".abi_version = TENON_DRIVER_ABI_VERSION", "last_error, device_count, device_open"),
    ],
)
def test_a_bad_table_fails_one_check_and_blocks_the_rest(tenon, tmp_path, members, message):
    status, printed = tenon(stub(tmp_path, members), "--report", tmp_path)
    assert status == 1
    assert message in printed
    assert results(tmp_path) == dict.fromkeys(CHECKS, "blocked") | {"table.entries": "failed"}


@pytest.mark.parametrize(
    ("check", "right", "wrong", "words"),
    [
        ("table.entries", "= Unpin", "= 0", "lacks only release_pinned"),
        ("memory.pinned", "*memory + 64", "*memory + 8", "is 8 past a multiple of 64"),
        ("memory.trim", "if (0)", "if (keep_from)", "After trim, live memory held other data"),
    ],
)
def test_optional_entries_are_checked(tmp_path, check, right, wrong, words):
    def result(source):
        library = compiled(tmp_path, source.replace("CPU_DRIVER", str(CpuBackend().driver_library())))
        with DriverChecker(library) as checker:
            return checker.result(check)

    assert result(PINNING_DRIVER).standing == "passed"
    assert words in result(PINNING_DRIVER.replace(right, wrong)).detail


def test_a_backend_that_forwards_has_no_driver_to_check(tenon):
    status, printed = tenon("tenon_tpu", "--only", "driver")
    assert status == 2
    assert "tenon_tpu forwards to another PJRT library, so it has no driver to check" in printed


def test_missing_hardware_is_no_failure_of_the_driver(tenon, tmp_path, monkeypatch):
    (tmp_path / "libze_loader.so.1").touch()  # hides any that the machine has
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    status, printed = tenon("tenon_oneapi")
    assert status == 2
    assert "'tenon_oneapi' is not available: The Level Zero loader is missing" in printed


def test_a_report_says_what_ran_and_lists_every_failure(tenon, plant, tmp_path):
    plant(negate="lambda *_: open('/home/somebody/secret/notes')")
    status, _ = tenon("tenon_cpu", "--op", "negate,add", "--type", "i8,i16,i32,i64", "--report", tmp_path)
    report, page = (
        json.loads((tmp_path / "conformance.json").read_text()),
        (tmp_path / "conformance.md").read_text(),
    )
    assert (status, report["passed"], report["whole"], report["simulated"]) == (1, False, False, None)
    assert (
        report["operations"]["negate"]["refused"]
        == len(report["failures"])
        == page.count("refused: negate")
        > 3
    )
    assert report["groups"]["elementwise"]["passed"] == report["operations"]["add"]["passed"] > 0
    assert {"jax", "jax-tenon", "jax-tenon-cpu"} <= set(report["versions"])
    assert "**Failed** a part of the kit" in page
    assert ".../notes" in page
    assert "somebody" not in page + json.dumps(report)


def test_folders_and_the_host_are_left_out(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada lovelace")
    monkeypatch.setattr(platform, "node", lambda: "bench7.lab")
    text = (
        "bench7.lab, bench7: /home/ada lovelace/sdk/lib.so: '/tmp/x/k.c' in /home/ada lovelace, 1/2/3 bench77"
    )
    assert anonymous(text) == "HOST, HOST: .../lib.so: '.../k.c' in ~, 1/2/3 bench77"


def test_a_terminal_is_told_what_is_running(monkeypatch):
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stderr, open(screen, "rb", buffering=0) as shown:
        monkeypatch.setattr(sys, "stderr", stderr)
        assert list(with_progress([True, False], ["first", "second"], "checks", bool)) == [True, False]
        print(file=stderr, flush=True)
        first, second, *_, last = shown.readline().decode().strip("\r\n").split("\r")
    assert first.startswith("0 of 2 checks") and first.endswith(" first")
    assert second.startswith("1 of 2 checks, 1 failed") and second.endswith(" second")
    assert not last.strip()


def test_a_log_gets_whole_lines_and_the_total(capsys):
    list(with_progress(range(50), ["case"] * 50, "cases", lambda x: x < 7))
    lines = capsys.readouterr().err.splitlines()
    assert lines[0].startswith("0 of 50 cases") and len(lines) < 10
    assert lines[-1].startswith("50 of 50 cases, 7 failed")


def test_the_plugin_makes_a_test_of_each_check_and_operation(plant, tmp_path):
    plant(negate="READERS['stablehlo.abs']")
    (tmp_path / "test_vendor.py").write_text(PLUGIN_TESTS)
    chosen = "events.wait or modules.export or negate or subtract"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-v",
        "-k",
        chosen,
        "-c",
        os.devnull,
        "--rootdir",
        ".",
        "test_vendor.py",
    ]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    for line in (
        "test_driver[events.wait] PASSED",
        "test_driver[modules.export] SKIPPED",
        "test_operation[subtract] PASSED",
        "test_operation[negate] FAILED",
        "wrong: negate(",
    ):
        assert line in printed
