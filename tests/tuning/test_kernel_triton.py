"""Triton kernels: compiled and launched under `tools/emulate rocm`, and otherwise in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
IS_COMPILED = os.environ.get("STANDIN_BACKEND") == "rocm"

SCRIPT = """
import json, numpy as np, triton, triton.language as tl
from jax_tenon.tuning import Proposer, tune_kernel

@triton.jit
def scaled(values, factor):
    return values * factor

@triton.jit
def centre(x, length, out, factor, stride, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at = tl.program_id(0) * stride + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < length
    values = tl.load(x + at, inside, 0.0)
    tl.store(out + at, scaled(values, factor) - tl.sum(values), inside | (FAULT == 1))
    if FAULT == 2:
        tl.store(x + at, 0.0, inside)

def launch(x, out, *, BLOCK=32, FAULT=0, num_warps=1):
    grid = lambda meta: (x.shape[0],)
    centre[grid](x, x.size(1), out, 1.5, x.stride(0), BLOCK, FAULT=FAULT, num_warps=num_warps)

def reference(x):
    return 1.5 * x - x.sum(1, keepdims=True)

class Listed(Proposer):
    def __init__(self, *candidates):
        self.left = iter(candidates)

    def propose(self, space, trials):
        return next(self.left, None)

def show(kernel, space, *candidates):
    x = np.random.default_rng(0).standard_normal((3, 20), np.float32)
    options = dict(budget=3600, timeout=600, proposer=Listed(*candidates), run_generated_code=True)
    tuned = tune_kernel(kernel, reference, [x], space, **options)
    print(json.dumps([tuned.device, [(trial.failure, trial.detail) for trial in tuned.trials]]))

space = {"BLOCK": [20, 32, 128], "FAULT": [0, 1, 2], "num_warps": [1, 2]}
show(launch, space, {"BLOCK": 128, "num_warps": 2}, {"BLOCK": 20}, {"FAULT": 1}, {"FAULT": 2})
port = open(__file__).read().partition("def reference")[0] + "kernel = launch"
show(reference, {}, {"source": port})
"""


@pytest.fixture(scope="module")
def searches(tmp_path_factory):
    installer = Path(__file__).parents[2] / "plugins/rocm/tools/install-aiter"
    triton = subprocess.check_output([installer, sys.executable], text=True).strip()
    folder = tmp_path_factory.mktemp("triton")
    (folder / "script.py").write_text(SCRIPT)
    settings = {
        "PYTHONPATH": triton,
        "TENON_TUNING_DIR": str(folder),
        "TRITON_INTERPRET": "01"[not IS_COMPILED],
    }
    output = subprocess.check_output(
        [sys.executable, folder / "script.py"], text=True, env=os.environ | settings
    )
    return list(map(json.loads, output.splitlines()))


def test_right_kernels_are_timed_and_planted_faults_are_found(searches):
    device, trials = searches[0]
    assert ("stand-in" if IS_COMPILED else "Triton's interpreter") in device
    assert [failure for failure, _ in trials] == [None, None, "build", "wrong", "wrong"]
    assert "power of 2" in trials[2][1]
    assert [detail for _, detail in trials[3:]] == ["it writes outside result 0", "it changes input 0"]


def test_a_port_from_jax_races_only_on_the_same_device(searches):
    _, (start, port) = searches[1]
    refusal = ["build", "it runs in Triton's interpreter, whose times are not the device's"]
    assert (start, port) == ([None, ""], [None, ""] if IS_COMPILED else refusal)
