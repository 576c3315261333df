"""tune_kernel from end to end. A planted clock makes every timing come out the same."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from jax_tenon import TenonError
from jax_tenon.choices import records
from jax_tenon.support.worker import Worker
from jax_tenon.tuning import tune_kernel

X = np.random.default_rng(0).standard_normal(96).astype(np.float32)


@pytest.fixture(autouse=True)
def _records(tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_TUNING_DIR", str(tmp_path / "records"))


def forbid_children(monkeypatch):
    jax.devices()  # until JAX has started, a child is asked for the name of the device
    monkeypatch.setattr(Worker, "call", lambda *_: pytest.fail("it starts a child process"))


def scaler(factor):
    def body(x, out):
        out[...] = x[...] * factor

    def scale(x, *, block=8):
        if block == 5:
            raise ValueError("no such block")
        spec = pl.BlockSpec((block,), lambda i: (i,))
        grid = (x.size // block,)
        return pl.pallas_call(body, x, grid=grid, in_specs=[spec], out_specs=spec, interpret=True)(x)

    return scale


def triple(x):
    """The reference runs first in each child, and makes a run there last a second for each block."""
    from jax_tenon.tools.autotune.kernels import task

    task._Entry.time = lambda self, runs: runs * 96 / json.loads(self.code)["block"]
    return 3 * np.asarray(x)


def test_the_fastest_right_block_wins_and_is_remembered(monkeypatch, capsys):
    arguments = scaler(3), triple, [jnp.asarray(X)], {"block": [5, 8, 48, 64]}
    tuned = tune_kernel(*arguments, budget=3600, timeout=600)

    assert tuned.parameters == {"block": 48}
    failures = {x.candidate["block"]: (x.failure, x.detail) for x in tuned.trials if x.failure}
    assert failures.keys() == {5, 64}
    assert failures[5] == ("build", "ValueError: no such block")
    assert failures[64][0] == "wrong" and "32 of the 96 elements" in failures[64][1]
    np.testing.assert_array_equal(jax.jit(tuned)(X), 3 * X)
    assert "12.0 s  2.00 s  6.00x  block 48; 2 failed" in str(tuned)
    assert str(tuned).endswith("These are not a device's times.") and str(tuned) in capsys.readouterr().err
    (stored,) = map(records.read_stored, records.record_files())
    assert stored.record.device == tuned.device and tuned.device.startswith("Pallas's interpreter on ")

    forbid_children(monkeypatch)
    later = tune_kernel(scaler(3), *arguments[1:])
    assert (later.parameters, later.trials, later.report.speed_up) == ({"block": 48}, (), pytest.approx(6))
    others = [
        lambda: tune_kernel(scaler(4), *arguments[1:]),
        lambda: tune_kernel(*arguments[:2], [X[:48]], arguments[3]),
        lambda: tune_kernel(*arguments[:3], {"block": [8, 48]}),
        lambda: tune_kernel(*arguments, tolerance=0.1),
        lambda: tune_kernel(*arguments, again=True),
    ]
    for search in others:
        with pytest.raises(pytest.fail.Exception, match="starts a child"):
            search()
    stored.record.write({"block": 7}, 1e-9)
    with pytest.raises(pytest.fail.Exception, match="starts a child"):
        tune_kernel(*arguments)

    stored.record.write({"block": 48}, 2)
    monkeypatch.setenv("TENON_TUNING", "off")
    untuned = tune_kernel(*arguments)
    assert (untuned.parameters, untuned.device) == ({"block": 8}, None) and "is off" in str(untuned)


def test_when_nothing_works_the_error_quotes_the_failures():
    def broken(x, *, mode):
        return x.reshape(mode)

    with pytest.raises(
        TenonError, match=r"(?s)No candidate for broken.*With mode 7 \(build\).*cannot reshape"
    ):
        tune_kernel(broken, np.negative, [jnp.asarray(X)], {"mode": [7]}, progress=False)
    assert [records.read_stored(path).choice for path in records.record_files()] == [None]


SCRIPT = """
import numpy as np
from jax_tenon.jax_bridge.starting import has_started
from jax_tenon.tuning import tune_kernel

OFFSETS = {1, 2, "unused"}

def shifted(x):
    return x + len(OFFSETS)

def kernel(x, *, sign):
    return shifted(x) if sign == "plus" else x.no_such_method()

tuned = tune_kernel(kernel, lambda x: x + 3, [np.arange(4)], {"sign": ["minus", "plus"]}, budget=3600)
print(tuned.parameters["sign"], len(tuned.trials), has_started(), *tuned(np.arange(2)))
"""


@pytest.mark.slow
def test_a_script_with_no_file_is_tuned_once_and_leaves_the_device_to_the_child():
    def run(seed):
        settings = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, env=settings).split()

    first, second = run("1"), run("2")
    assert first[0] == "plus" and int(first[1]) >= 2 and first[2:] == ["False", "3", "4"]
    assert second == ["plus", "0", "False", "3", "4"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": "scale"}, "kernel must be a function"),
        ({"reference": X}, "reference must be a function"),
        ({"inputs": X}, "list or tuple of arrays"),
        ({"inputs": []}, "not an empty one"),
        ({"inputs": [X, 2]}, "Input 1 is of type int"),
        ({"inputs": [np.array(["a"])]}, "not an array of numbers"),
        ({"space": [8]}, "must map parameters"),
        ({"space": {"blok": [8]}}, "no such parameter"),
        ({"space": {"block": 8}}, "list of one or more"),
        ({"space": {"block": []}}, "list of one or more"),
        ({"space": {"block": [(8, 8)]}}, "each part of a tuple"),
        ({"kernel": lambda x, *, block, depth: x}, "needs depth"),
        ({"budget": -1}, "budget"),
        ({"trials": 0}, "trials"),
        ({"timeout": float("inf")}, "timeout"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"proposer": print}, "must be a Proposer"),
        ({"run_generated_code": "no"}, "True or False"),
    ],
)
def test_bad_arguments_are_refused(change, message, monkeypatch):
    forbid_children(monkeypatch)
    arguments = {"kernel": scaler(3), "reference": triple, "inputs": [X], "space": {"block": [8]}}
    with pytest.raises(TenonError, match=message):
        tune_kernel(**arguments | change)
