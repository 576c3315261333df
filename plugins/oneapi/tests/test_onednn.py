"""oneDNN on the stand-in, where a shim puts its real CPU engine behind the Level Zero functions."""

import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from oneapi_driver import Gpu

from jax_tenon.codegen import Convolution, MatrixProduct
from jax_tenon.runtime.driver import DriverError
from jax_tenon_oneapi.onednn_descriptor import encode

pytestmark = pytest.mark.standin
SHIM = os.environ.get("STANDIN_ONEDNN", "")


def run(*arguments, **settings):
    script = Path(__file__).with_name("onednn_scenarios.py")
    environment = os.environ | {"TENON_ONEDNN": SHIM} | settings
    return subprocess.run(
        [sys.executable, script, *arguments], env=environment, capture_output=True, text=True, timeout=600
    )


def succeeds(*arguments, **settings):
    done = run(*arguments, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_results_agree_with_stock_and_what_cannot_be_done_falls_back():
    scenarios = "products,convolutions,among_generated_kernels"
    log = succeeds(
        scenarios,
        TENON_ONEAPI_GEMM="onednn",
        ONEDNN_DEFAULT_FPMATH_MODE="bf16",
        ONEDNN_VERBOSE="profile_exec",
    )
    # Few processors would narrow float32 if allowed to, so oneDNN's own log is the evidence.
    runs = [line for line in log.splitlines() if "primitive,exec,cpu,matmul" in line and "src:f32" in line]
    assert runs and not any("fpmath:bf16" in line for line in runs)


def test_the_default_choice_and_a_saved_executable_where_onednn_is_absent(tmp_path):
    succeeds(f"default_choice,save={tmp_path / 'saved'},wrong_launches")
    succeeds(f"load={tmp_path / 'saved'},absent", TENON_ONEDNN="")


def test_a_build_for_another_runtime_is_declined():
    real = Path(SHIM).parents[1] / "onednn/lib"
    succeeds("other_runtime", TENON_ONEDNN="", LD_LIBRARY_PATH=f"{os.environ['LD_LIBRARY_PATH']}:{real}")


def damaged(descriptor):
    yield from (descriptor[:length] for length in range(8, len(descriptor)))
    yield descriptor + b"x"
    for start in range(8, len(descriptor) - 8, 8):
        for word in -1, -(2**63), 2**31:
            if (start, word) != (24, 2**31):  # which is a valid size of scratch memory
                yield descriptor[:start] + struct.pack("<q", word) + descriptor[start + 8 :]


def test_damaged_descriptors_are_refused():
    types = ["float32"] * 3
    product = encode(MatrixProduct(2, 3, 4, 5, *types), "k", 0)
    convolution = encode(
        Convolution((1, 5, 4), (2, 2, 6), (1, 4, 6), *types, (1,), ((0, 0),), (1,), (1,), 2), "k", 0
    )
    repeated_axis = product[:48] + struct.pack("<q", 1) + product[56:]
    too_large = encode(MatrixProduct(2**16, 2**16, 1, 1, *types), "k", 0)
    with Gpu() as driver:
        for descriptor in (*damaged(product), *damaged(convolution), repeated_axis, too_large):
            with pytest.raises(DriverError, match="A oneDNN descriptor has a wrong"):
                driver.load(descriptor)


def test_the_compiler_asks_onednn_on_a_gpu_of_its_own():
    script = """
import jax, numpy as np
jax.config.update("jax_oneapi_visible_devices", "1")
jax.jit(lambda x: x @ x)(np.ones((64, 64), np.float32)).block_until_ready()
"""
    settings = {"TENON_ONEDNN": SHIM, "TENON_ONEAPI_GEMM": "onednn", "ONEDNN_VERBOSE": "error"}
    log = subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings, text=True)
    assert set(re.findall(r"engine,gpu:(\d)", log)) == {"1"}
