"""Records that `tenon tune` made in release 03beafb still name today's kernels, and their winners apply."""

import json
import platform
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_tenon.choices.options import Tuning
from jax_tenon.choices.winners import LOADED
from jax_tenon.compiler.compilation import compile_program
from jax_tenon.runtime.installed import load_backend
from jax_tenon.runtime.winners import winners_for
from jax_tenon.tools.autotune.exchange import export_records, import_records
from jax_tenon.tuning import Record

EXPORT = Path(__file__).with_name("records_03beafb.json")
STORED = {x["key"]["problem"]["kernel"]: x for x in json.loads(EXPORT.read_text())["records"]}

MATMUL, ROW_SUM, SOFTMAX = (
    "6d36c1105b73a801391ace3d6d738956",
    "c553185440e39f6624d89c0d7dc63723",
    "795386cf8bcbb4c2a7fd0c72f5361cc0",
)
SQUARE, ROW = np.zeros((256, 256), np.float32), np.zeros(256, np.float32)
PROGRAMS = {
    MATMUL: (lambda x, w, b: jnp.maximum(x @ w + b, 0), (SQUARE, SQUARE, ROW)),
    ROW_SUM: (lambda x: (x * x).sum(1), (SQUARE,)),
    SOFTMAX: (jax.nn.softmax, (SQUARE,)),
}

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the records' target is x86-64")


@pytest.fixture(autouse=True)
def _imported(tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_TUNING_DIR", str(tmp_path / "records"))
    monkeypatch.delenv("TENON_TUNING", raising=False)
    import_records(EXPORT)


@pytest.fixture
def compile_tuned(monkeypatch):
    """Compiles a kernel's program for its record's target. Gives the executable and the settings taken."""
    backend, chooser_of, choosers = load_backend("cpu"), Tuning.chooser, {}

    def chooser(self, kernel, builder):
        choosers[kernel] = chooser_of(self, kernel, builder)
        return choosers[kernel]

    def run(kernel):
        function, arguments = PROGRAMS[kernel]
        target = STORED[kernel]["key"]["target"]
        LOADED.pop(backend, None)
        winners_for(backend, target)
        code = jax.jit(function).lower(*arguments).as_text().encode()
        executable = compile_program(backend, code, target)
        assert kernel in choosers, "the kernel's name has changed, so users' records are orphaned"
        return executable, choosers[kernel].choices.applied if choosers[kernel] else {}

    monkeypatch.setattr(Tuning, "chooser", chooser)
    monkeypatch.setitem(LOADED, backend, {})  # restores this process's own winners afterwards
    return run


def test_the_records_open_whole(tmp_path):
    export_records(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(EXPORT.read_text())


@on_x86
@pytest.mark.parametrize("kernel", PROGRAMS, ids=["matmul", "row_sum", "softmax"])
def test_a_kernel_keeps_its_name_and_its_winner(compile_tuned, kernel):
    assert compile_tuned(kernel)[1] == (STORED[kernel]["choice"] or {})


@on_x86
def test_a_setting_that_is_no_longer_offered_is_kept_and_ignored(compile_tuned):
    untuned, _ = compile_tuned(MATMUL)
    record = Record(**STORED[MATMUL]["key"])
    winner = {"epilogue: loop order": "10", "epilogue: axis 0 lanes": 4, "packing right: axis 2 lanes": 32}
    record.write(winner, 1e-4)
    assert compile_tuned(MATMUL) == (untuned, {})
    assert record.read() == winner
