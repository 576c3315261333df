"""The kit must name each bug that is planted in a copy of the template, and blame nothing else."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jax_tenon.tools.conformance.driver_checks.runner import DriverChecker

pytestmark = pytest.mark.slow

TEMPLATE = Path(__file__).parents[2] / "plugins/template"
COPY = "return Guard([&] { stream->Submit([=] { std::memcpy(to, from, size); }); });"

# For each bug: the text that it replaces, its own text, the checks that must fail, and what they must say.
DRIVER_BUGS = {
    "a copy drops its tail": (
        "std::memcpy(to, from, size)",
        "std::memcpy(to, from, size > 64 ? size / 8 * 8 : size)",
        "copies.to_device copies.to_host copies.on_device",
        "1 of 65 bytes are wrong, all at the end",
    ),
    "an event completes early": (
        "stream->Submit([reached] { reached->set_value(); });",
        "reached->set_value();",
        "events.wait",
        "The event completes too early",
    ),
    "small copies jump the queue": (
        COPY,
        "if (size <= 64) return std::memcpy(to, from, size), TENON_OK;" + COPY,
        "stream.order",
        "ran out of order",
    ),
    "stream_wait does not wait": (
        "reached.wait();",
        "",
        "stream.wait",
        "read memory before the other had written it",
    ),
    "out of memory has the wrong status": (
        "Fail(TENON_RESOURCE_EXHAUSTED",
        "Fail(TENON_INTERNAL",
        "memory.too_large",
        "It returned TENON_INTERNAL for an allocation",
    ),
    "released memory stays counted": (
        "bytes_in_use -= size;",
        "if (size < (32 << 20)) bytes_in_use -= size;",
        "memory.exhaustion",
        "once those had been released",
    ),
    "a launch keeps its caller's arguments": (
        "const std::vector arguments(launch->arguments, launch->arguments + launch->argument_count);",
        "struct { void* const* at; auto data() const { return at; } } arguments{launch->arguments};",
        "launch.arguments",
        "overwritten after launch returned",
    ),
    "threads share the last error": (
        "thread_local std::string last_error",
        "std::string last_error",
        "errors.per_thread",
        "A failure on another thread changed",
    ),
    "bad code crashes the loader": (
        "throw std::invalid_argument(dlerror());",
        "std::abort();",
        "modules.bad_code",
        "The driver crashed: Aborted. The last entry called was module_load.",
    ),
}


@pytest.fixture
def plant(tmp_path):
    """Installs a patched copy of the template as `tenon_planted`, and returns its driver."""

    def plant(old, new):
        files = [*(TEMPLATE / "native").glob("*.*"), *(TEMPLATE / "src/jax_tenon_template").glob("*.py")]
        texts = {file.name: file.read_text() for file in files}
        assert sum(text.count(old) for text in texts.values()) == 1, f"The template must have one {old!r}."
        (package := tmp_path / "jax_tenon_planted").mkdir()
        for name, text in texts.items():
            (package / name).write_text(text.replace(old, new).replace("template", "planted"))

        # The bindings are slow to compile and no part of the driver, so a line of Python stands for them.
        library = package / "driver.so"
        flags = ["-std=c++20", "-shared", "-fPIC", "-pthread", "-I", TEMPLATE / "native/include"]
        subprocess.run(["c++", *flags, package / "driver.cc", "-o", library], check=True)
        (package / "_driver.py").write_text(f"__file__ = {str(library)!r}")
        (record := tmp_path / "jax_tenon_planted-1.dist-info").mkdir()
        (record / "METADATA").write_text("Name: jax-tenon-planted\nVersion: 1")
        (record / "entry_points.txt").write_text(
            "[jax_tenon.backends]\nplanted = jax_tenon_planted:TemplateBackend"
        )
        return library

    return plant


def failing_report(folder, *options):
    command = [
        sys.executable,
        "-m",
        "jax_tenon.tools.cli.main",
        "conformance",
        "tenon_planted",
        "--report",
        folder,
    ]
    settings = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run([*command, *options], env=settings, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    report = json.loads((folder / "conformance.json").read_text())
    assert report["passed"] is False
    return report, done.stdout


@pytest.mark.parametrize("bug", DRIVER_BUGS)
def test_a_bug_in_the_driver_is_named(bug, plant, tmp_path):
    old, new, checks, words = DRIVER_BUGS[bug]
    plant(old, new)
    report, printed = failing_report(tmp_path, "--only", "driver")
    failed = {x["check"]: x["detail"] for x in report["driver"] if x["result"] == "failed"}
    assert set(failed) == set(checks.split()), printed
    assert all(words in detail for detail in failed.values()), printed
    assert words in printed
    assert words in (tmp_path / "conformance.md").read_text()


def test_operations_are_not_blamed_for_a_broken_driver(plant, tmp_path):
    plant(*DRIVER_BUGS["an event completes early"][:2])
    report, printed = failing_report(tmp_path, "--sample", "0.01")
    assert (report["operations"], report["whole"], report["simulated"]) == ({}, False, True)
    assert "The operations were not run" in printed


def test_a_wrong_library_kernel_is_named(plant, tmp_path):
    plant("k = start; k <", "k = start + 1; k <")
    report, printed = failing_report(tmp_path, "--op", "dot_general,add,reduce", "--type", "f32,i32")
    assert {(x["operation"], x["type"]) for x in report["failures"]} == {("dot_general", "f32")}, printed
    assert all("a kernel of the library 'planted products'" in x["detail"] for x in report["failures"])


def test_a_wrong_kernel_for_whole_tiles_of_a_linear_layer_is_caught(plant, tmp_path):
    # It takes only transposed factors that tiles cover, and reads them as if they were not transposed.
    plant(
        "pattern.left_transposed or pattern.right_transposed",
        "not pattern.right_transposed or pattern.rows % 16 or pattern.columns % 16",
    )
    report, printed = failing_report(tmp_path, "--op", "dot_general", "--type", "f32")
    assert ["'planted products'" in x["detail"] for x in report["failures"]] == [True], printed


def test_a_compiler_that_reorders_floats_is_caught_in_floats_alone(plant, tmp_path):
    plant('"-O1",', '"-O1", "-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math",')
    report, printed = failing_report(tmp_path, "--op", "exponential,transpose,add", "--type", "f32,i32")
    blamed = {(x["operation"], x["type"], x["result"]) for x in report["failures"]}
    assert blamed == {("exponential", "f32", "wrong")}, printed


def test_a_hang_costs_one_check_and_is_named(plant):
    library = plant("throw std::invalid_argument(dlerror());", "for (;;) pause();")
    with DriverChecker(library) as checker:
        assert checker.result("device.description").standing == "passed"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(checker._worker, "patience", 5)
            hung = checker.result("modules.bad_code")
        assert hung.detail.startswith(
            "The driver hung: no answer in 5 seconds. The last entry called was module_load"
        )
        assert checker.result("memory.alignment").standing == "passed"
