import os
import time

import numpy as np
import pytest

from jax_tenon.support.worker import Worker, WorkerError
from jax_tenon.tools.conformance.case import Case, Tolerance, type_of
from jax_tenon.tools.conformance.cases import LEFT_OUT, MAKERS
from jax_tenon.tools.conformance.comparison import difference
from jax_tenon.tools.conformance.execution import known_ops


def rows(printed):
    return {words[0]: "".join(words[1:]) for words in map(str.split, printed.splitlines()) if words}


def test_a_sample_of_every_operation_passes(tenon):
    status, printed = tenon("tenon_cpu", "--sample", 0.02)
    assert status == 0, printed
    assert rows(printed)["launch.arguments"] == rows(printed)["stream.synchronous"] == "passed"
    assert all(set(rows(printed)[op]) == {"."} for op in known_ops().intersection(MAKERS))


@pytest.mark.slow
def test_the_whole_kit_passes(tenon):
    status, printed = tenon("tenon_cpu")
    assert status == 0, printed


def test_every_operation_has_cases_or_a_reason():
    assert known_ops() <= {*MAKERS, *" ".join(LEFT_OUT.values()).split()}


def test_each_planted_fault_gets_its_verdict(tenon, plant, tmp_path):
    plant(
        subtract="READERS['stablehlo.add']",
        imag="lambda *_: 1 / 0",
        complex="lambda *_: os.abort()",
    )
    saved = tmp_path / "saved"
    ops = "subtract,imag,complex"
    status, printed = tenon(
        "tenon_cpu", "--op", ops, "--type", "c64", "--sample", 0.5, "--seed", 1, "--save", saved
    )
    assert status == 1
    assert [rows(printed)[op] for op in ops.split(",")] == ["W", "R", "C"], printed
    assert "stablehlo.subtract" in next(saved.glob("subtract_c64_*.mlir")).read_text()


@pytest.mark.parametrize("options", [("--op", "add"), ("--fuzz", 1)])
def test_a_missing_platform_is_named(tenon, options):
    status, printed = tenon("tenon_absent", *options)
    assert status == 2
    assert "the platform 'tenon_absent' is not available" in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--op", "substract"), "The nearest are: subtract"),
        (("--type", "float32"), "no type 'float32'"),
        (("--op", "sine", "--type", "i8"), "none of those operations"),
        (("--sample", 2), "above 0 and up to 1"),
        (("--fuzz", "nan"), "not a positive number"),
        (("--fuzz", 1, "--op", "add"), "do not go with --fuzz"),
        (("--programs", 1), "needs --fuzz"),
        (("--accuracy",), "needs --fuzz"),
        (("--fuzz", 1, "--max-terms", 100), "needs --accuracy"),
        (("--fuzz", 1, "--accuracy", "--max-terms", 5), "not an integer from 32"),
        (("--save", os.devnull), "cannot save failures"),
        (("--report", os.devnull), "cannot write a report"),
        (("--only", "driver", "--sample", 0.5), "do not go with --only driver"),
    ],
)
def test_bad_options_are_explained(tenon, options, message):
    status, printed = tenon("tenon_cpu", *options)
    assert status == 2
    assert message in printed


@pytest.mark.parametrize(
    ("found", "wanted", "ulps", "agrees"),
    [
        (np.nan, np.nan, 0, True),
        (1.0, np.nan, 4, False),
        (np.nan, 1.0, 4, False),
        (-0.0, 0.0, 4, False),
        (3e38, np.inf, 4, False),
        (0.0, 1e-40, 0, True),
        (0.0, 1e-37, 4, False),
        (1 + 2**-23, 1.0, 0, False),
        (1 + 4 * 2**-23, 1.0, 4, True),
        (1 + 5 * 2**-23, 1.0, 4, False),
    ],
)
def test_floats_are_compared_strictly(found, wanted, ulps, agrees):
    found = np.float32([found])
    case = Case("", [], [type_of(found)], tolerance=Tolerance(ulps))
    assert (difference(case, [found], [np.array([wanted])]) is None) == agrees


def test_a_worker_that_hangs_is_ended():
    with Worker({}, patience=0.5) as worker, pytest.raises(WorkerError) as raised:
        worker.call(time.sleep, 1000)
    assert raised.value.kind == "hung"
