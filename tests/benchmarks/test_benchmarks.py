"""The benchmark harness, on tiny programs with planted faults."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
WORKLOADS = """
import os
import numpy as np

ON_TENON = os.environ["JAX_PLATFORMS"] == "tenon_cpu"
X = np.arange(8, dtype=np.float32)
WORKLOADS = {
    "tiny/wrong": lambda k: (lambda x: x * (2.01 if ON_TENON else 2), (X,)),
    "tiny/dies": lambda k: os._exit(3) if ON_TENON else (lambda x: x, (X,)),
    "tiny/right": lambda k: (lambda x: x * 2, (X,)),
}


def reseed():
    pass
"""


def bench(*arguments):
    command = [sys.executable, ROOT / "benchmarks/run.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    (folder / "planted.py").write_text(WORKLOADS)
    results = folder / "results.json"
    first = bench("programs", "--workloads", folder / "planted.py", "--results", results)
    second = bench("torch", "--torch-python", folder / "absent", "--results", results)
    return first, second, json.loads(results.read_text())


def test_faults_are_reported_and_the_run_goes_on(outcome):
    process, _, results = outcome
    wrong, dies, right = results["programs"]["rows"]
    assert process.returncode == 1
    assert "FAILED programs, tiny/wrong: Tenon: wrong answer" in process.stdout
    assert "tenon" not in wrong
    assert "died with status 3" in dies["failed"]
    assert min(right[figure] for figure in ("stock", "tenon", "stock_compile", "tenon_compile")) > 0
    assert "1 of 3" in process.stdout


def test_no_program_is_empty_however_small_its_size():
    # In a process of its own, since other tests have a module named `programs` too.
    check = """
import jax, numpy as np
from programs import WORKLOADS

for name, make in WORKLOADS.items():
    leaves = jax.tree.leaves(make(1e-6)[1], is_leaf=lambda x: isinstance(x, list) and not x)
    assert all(np.size(leaf) for leaf in leaves), name
"""
    subprocess.run([sys.executable, "-c", check], cwd=ROOT / "benchmarks", check=True)


def test_a_missing_pytorch_is_said_and_other_results_are_kept(outcome):
    _, process, results = outcome
    assert process.returncode == 1
    assert "PyTorch is missing" in process.stdout
    assert list(results) == ["programs", "torch"]


def test_only_the_marked_parts_of_the_page_are_rewritten(outcome):
    from run import fill_in, sections_of

    path = ROOT.resolve() / "docs/performance.md"
    page, sections, blank = path.read_text("utf-8"), sections_of(outcome[2])[path], sections_of({})[path]
    filled = fill_in(page, sections)
    assert "| tiny/wrong | **failed**" in filled
    assert "**Not measured**: PyTorch is missing" in filled
    assert fill_in(filled, sections) == filled
    assert fill_in(filled, blank) == fill_in(page, blank)
    assert re.findall("^#.*", filled, re.MULTILINE) == re.findall("^#.*", page, re.MULTILINE)


def test_the_published_figures_are_the_stored_ones():
    from run import RESULTS, fill_in, sections_of

    for path, sections in sections_of(json.loads(RESULTS.read_text())).items():
        page = path.read_text("utf-8")
        assert fill_in(page, sections) == page, "run benchmarks/run.py --redraw"


def test_a_headline_counts_the_rows_that_failed(outcome):
    from headlines import report

    (table,) = report(outcome[2])
    assert "| 3 small programs of our own, over stock (**2 failed**) |" in table


def test_the_summary_favours_the_quicker_side_and_marks_losses():
    from suites import programs

    def row(name, stock, scratch):
        figures = {"stock_compile": 1, "tenon_compile": 2, "stock_scratch": 2**20, "tenon_scratch": scratch}
        return {"name": name, "core": True, "stock": stock, "tenon": 1, **figures}

    text = programs.report({"size": 1, "threads": 2, "rows": [row("a/x", 8, 0), row("b/y", 0.5, 2**22)]})
    assert "| Speed-up, all | 2.00x |" in text
    assert "| Speed-up, worst | **0.50x** (b/y) |" in text
    assert "| Cold compile speed-up | **0.50x** |" in text
    assert "| 4.0 / 2.0 MiB |" in text
    assert "| 1.50 MiB (b/y) |" in text


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([np.float32([1, np.nan])], [np.float32([1, 2])]),
        ([np.int32([100_000])], [np.int32([100_001])]),
        ([np.complex64([1j])], [np.complex64([-1j])]),
        ([np.float64([1])], [np.float32([1])]),
        ([np.float32([1])], [np.float32([1, 1])]),
        ([], [np.float32([1])]),
    ],
)
def test_each_kind_of_wrong_answer_is_caught(actual, expected):
    import answers

    answers.check("side", expected, expected)
    with pytest.raises(answers.Failure, match="wrong answer"):
        answers.check("side", actual, expected)


@pytest.fixture
def on_hardware(monkeypatch, tmp_path):
    """The CPU plays the card, and stock JAX the vendor's plugin."""
    import on_hardware

    (tmp_path / "planted.py").write_text(WORKLOADS)
    monkeypatch.setenv("TENON_TUNING", "off")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(on_hardware, "WORKLOAD_MODULES", [tmp_path / "planted.py"])
    monkeypatch.setitem(on_hardware.PEERS, "cpu", on_hardware.Peer("Vendor", "cpu", (), "Mend it."))
    return on_hardware


@pytest.mark.slow
def test_a_backend_is_checked_and_raced_against_its_vendors_plugin(on_hardware, capfd):
    status = on_hardware.main(["cpu", "--sample", "0.002", "--peer-python", sys.executable])
    printed = capfd.readouterr().out
    assert status == 1
    assert re.search(r"\| tiny/right \| [\d.]+ \| [\d.]+ \| \**[\d.]+x", printed)
    assert "| tiny/wrong | **failed**: Tenon: wrong answer" in printed
    assert "Conformance passed. 1 of 3 programs were right." in printed


def test_a_vendors_plugin_that_does_not_start_is_explained(on_hardware, tmp_path, capsys):
    assert on_hardware.start_peer("cpu", str(tmp_path / "absent")) is None
    assert "Vendor does not start, so Tenon is timed alone. Mend it." in capsys.readouterr().out
