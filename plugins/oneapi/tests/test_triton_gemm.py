"""Triton's products, on the stand-in and under Intel's GPU compiler.

No size that runs here allows 2D block loads: the stand-in takes a minute to build one such kernel.
"""

import json
import shlex
import subprocess
import sys
from dataclasses import asdict, replace

import gpu_compiler
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mistaken_bench import MistakenBench
from oneapi_driver import Gpu

from jax_tenon import TenonError
from jax_tenon.codegen import Declined, MatrixProduct
from jax_tenon.tuning import Record, Worker, search
from jax_tenon_oneapi.libraries import cache_key, libraries
from jax_tenon_oneapi.triton_gemm import library, selection
from jax_tenon_oneapi.triton_gemm.candidates import Candidate, allows_block_loads, generate_candidates
from jax_tenon_oneapi.triton_gemm.chip import parse_chip
from jax_tenon_oneapi.triton_gemm.compilation import TritonBench
from jax_tenon_oneapi.triton_gemm.offline import compile_with_triton

pytestmark = pytest.mark.standin

RAGGED = MatrixProduct(2, 45, 70, 51, "float16", "float16", "float16")
SMALL = Candidate(16, 32, 16, warps=2, stages=1, block_loads=False, large_registers=False)


@pytest.fixture(scope="module", autouse=True)
def triton_extra():
    installer = [gpu_compiler.TOOLS / "install-triton", sys.executable]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, subprocess.check_output(installer, text=True).strip()])
        yield


@pytest.fixture(scope="module")
def triton(triton_extra):
    with Worker() as worker:
        yield worker


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_ONEAPI_GEMM", "triton")
    monkeypatch.setenv("TENON_TUNING", "on")
    monkeypatch.setenv("TENON_TUNING_SECONDS", "0")
    monkeypatch.setenv("TENON_TUNING_DIR", str(tmp_path / "records"))
    return tmp_path / "records"


@pytest.fixture(scope="module")
def target():
    with Gpu() as driver:
        return driver.target


def runs_triton_and_is_right(multiply, dtype, *shapes):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(dtype) for shape in shapes)
    a.flat[0], b.flat[-1] = np.nan, np.inf
    # A new function each time, which JAX must compile afresh.
    compiled = jax.jit(lambda a, b: multiply(jnp, a, b)).lower(a, b).compile()
    expected = multiply(np, a.astype(np.float64), b.astype(np.float64))
    actual = np.asarray(compiled(a, b), np.float64)
    np.testing.assert_allclose(actual, expected, rtol=float(jnp.finfo(dtype).eps), atol=1e-4)
    return "triton_" in compiled.as_text()


def test_a_plain_dot_is_searched_for_once_and_remembered(records, monkeypatch):
    dot = (lambda xp, a, b: xp.dot(a, b)), jnp.bfloat16, (45, 51), (51, 70)
    assert runs_triton_and_is_right(*dot)
    (record,) = records.glob("*/*.json")
    assert "stand-in" in json.loads(record.read_text())["key"]["device"]

    monkeypatch.setattr(library, "select_fastest", lambda *_: pytest.fail("It searched again."))
    assert runs_triton_and_is_right(*dot)
    monkeypatch.setenv("TENON_TUNING", "off")
    assert not runs_triton_and_is_right(*dot)


def test_a_batch_of_transposed_factors():
    assert runs_triton_and_is_right(
        lambda xp, a, b: xp.einsum("bkm,bnk->bmn", a, b), jnp.float16, (3, 37, 83), (3, 21, 37)
    )


def test_the_first_candidates_hold_dpas_and_do_not_spill(triton, target, tmp_path):
    products = [
        MatrixProduct(1, 4096, 4096, 4096, "bfloat16", "bfloat16", "bfloat16"),
        MatrixProduct(3, 1000, 1000, 1000, "float16", "float16", "float32", True, True),
        MatrixProduct(1, 1531, 1531, 1531, "float16", "float16", "float16", False, True),
    ]
    firsts = [generate_candidates(product, parse_chip(target))[0] for product in products]
    assert [first.block_loads for first in firsts] == [True, True, False]
    for product, first in zip(products, firsts):
        (tmp_path / f"{product.rows}.spv").write_bytes(triton.call(compile_with_triton, product, first).code)
    kernels = gpu_compiler.compiled_kernels(tmp_path)
    assert [(k["has_dpas"], k["spill_bytes"], k["registers"]) for k in kernels] == [(True, 0, 256)] * 3


def test_candidates_that_spill_or_do_not_compile_are_dropped(target, monkeypatch):
    monkeypatch.setenv("STANDIN_SPILL_COMMAND", shlex.join([sys.executable, gpu_compiler.__file__]))
    candidates = [replace(SMALL, tile_rows=32, warps=1), replace(SMALL, tile_rows=24), SMALL]
    record = Record("test", {}, "a device", target)
    winner, how = selection.select_fastest(candidates, TritonBench(RAGGED, target), record, 0)
    spilling, invalid, _ = record.trials()
    assert spilling.detail.startswith("it spills")
    assert "power of 2" in invalid.detail
    assert winner == record.read() == asdict(SMALL)
    assert how == "the fastest of 1 on a device, with 2 dropped"


def test_wrong_candidates_are_dropped(target):
    product = replace(RAGGED, batch=1, result_type="float32")
    changes = [{"left_transposed": True}, {"rows": 46}, {}]
    outcome = search(MistakenBench(product, target), {}, budget=0, first=changes)
    assert outcome.best == {}
    assert "elements are wrong" in outcome.trials[0].detail
    assert "writes past the end" in outcome.trials[1].detail


def test_with_no_survivor_the_user_is_warned_and_the_failure_is_not_repeated(target, records, monkeypatch):
    monkeypatch.setattr(library, "generate_candidates", lambda *_: [replace(SMALL, warps=3)])
    for _ in range(2):
        with pytest.warns(UserWarning, match="every candidate was dropped.*power of 2"):
            assert libraries(target)[0].claim(RAGGED).temporary
    (record,) = records.glob("*/*.json")
    assert json.loads(record.read_text())["choice"] is None
    assert len(record.with_suffix(".trials").read_text().strip().splitlines()) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"left_type": "float32", "right_type": "float32"},
        {"right_type": "bfloat16"},
        {"result_type": "float64"},
        {"rows": 1},
        {"rows": 1 << 16, "depth": 1 << 15},
    ],
)
def test_what_does_not_suit_it_is_declined(change, target):
    assert isinstance(libraries(target)[0].claim(replace(RAGGED, **change)), Declined)


def test_block_loads_keep_to_the_hardwares_rules():
    product = MatrixProduct(1, 33, 64, 40, "float16", "float16", "float16")
    assert allows_block_loads(product)
    for change in ({"depth": 44}, {"depth": 24}, {"columns": 68}, {"left_transposed": True}, {"batch": 2}):
        assert not allows_block_loads(replace(product, **change)), change


def test_the_setting_is_checked_and_enters_the_cache_key(target, monkeypatch):
    with_triton = cache_key()
    monkeypatch.setattr(sys, "path", sys.path[:-1])
    with pytest.raises(TenonError, match=r"jax-tenon-oneapi\[triton\]"):
        libraries(target)
    monkeypatch.setenv("TENON_ONEAPI_GEMM", "fastest")
    with pytest.raises(TenonError, match="must be one of"):
        libraries(target)
    monkeypatch.delenv("TENON_ONEAPI_GEMM")
    assert cache_key() != with_triton
