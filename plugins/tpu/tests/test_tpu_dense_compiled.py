"""libtpu compiles the dense kernel ahead of time. Nothing here runs on a TPU.

libtpu is only loaded in a child under `with-libtpu`, which runs this file as a script.
"""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import jax
import pytest
from jax.experimental import topologies

from jax_tenon_tpu.chips import CHIPS, IRONWOOD
from jax_tenon_tpu.kernels.dense import dense_mlp
from jax_tenon_tpu.kernels.mlp import Mlp, Weight
from jax_tenon_tpu.kernels.tiles import Tiles, candidates

pytestmark = pytest.mark.standin
TOOLS = Path(__file__).parents[1] / "tools"
TOPOLOGIES = {"7x": "tpu7x:2x2x1", "v6e": "v6e:2x2", "v5e": "v5e:2x2"}


class Case(NamedTuple):
    sizes: tuple[int, int, int, int]  # tokens, hidden, inner, out
    weights: str = "bfloat16"
    dtype: str = "bfloat16"
    vectors: bool = False
    gated: bool = True
    tiles: Tiles | None = None


CASES = {
    "one of each": Case((1, 1, 1, 1), vectors=True),
    "fp8": Case((7, 100, 300, 391), "float8_e4m3fn", vectors=True),
    "edges everywhere": Case((50, 385, 257, 129), vectors=True, tiles=Tiles(16, 128, 128, 128)),
    "float32": Case((17, 300, 520, 3), "float32", "float32", gated=False),
    "weights kept by column": Case((8, 1024, 2000, 1024), "float8_e4m3fn"),
    "an expert": Case((128, 6144, 2560, 6144)),
    "two tiles of tokens": Case((32, 256, 8192, 256), tiles=Tiles(16, 256, 256, 1024)),
    "wider than VMEM": Case((16, 16384, 53248, 16384), gated=False),
}


def compile_case(chip, case):
    devices = topologies.get_topology_desc(TOPOLOGIES[chip.name], "tpu").devices
    mesh = jax.sharding.Mesh(devices[:1], ("device",))
    array = functools.partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(mesh, jax.P()))

    def weight(depth, width):
        vectors = (array((width,), "float32"), array((width,), case.dtype)) if case.vectors else ()
        return Weight(array((depth, width), case.weights), *vectors)

    def combine(up, gate=1.0):
        return jax.nn.gelu(up) * gate

    tokens, hidden, inner, out = case.sizes
    mlp = Mlp(weight(hidden, inner), weight(inner, out), weight(hidden, inner) if case.gated else None)
    fused = functools.partial(dense_mlp, combine=combine, chip=chip, out_dtype=case.dtype, tiles=case.tiles)
    with jax.set_mesh(mesh):
        compiled = jax.jit(fused).lower(array((tokens, hidden), case.dtype), mlp).compile()
    text = compiled.as_text()
    return {
        "kernels": text.count('custom_call_target="tpu_custom_call"'),
        "scratch": compiled.memory_analysis().temp_size_in_bytes,
        "copies": len(re.findall(r" (?:copy|pad|transpose)\(", text)),
    }


def isolated(*arguments):
    command = [TOOLS / "with-libtpu", "python", *arguments]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr[-4000:]
    return json.loads(child.stdout)


@pytest.fixture(scope="module")
def compiled():
    return isolated(__file__)


@pytest.mark.parametrize("chip", TOPOLOGIES)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.libtpu
def test_one_kernel_that_fits_vmem(compiled, chip, case):
    assert compiled[chip][case].get("kernels") == 1, compiled[chip][case]


@pytest.mark.libtpu
def test_tiles_that_nearly_fill_vmem(compiled):
    assert compiled["full"] == {"kernels": 1, "scratch": 0, "copies": 0}


@pytest.mark.parametrize("chip", TOPOLOGIES)
@pytest.mark.parametrize("case", ["an expert", "wider than VMEM", "weights kept by column"])
@pytest.mark.libtpu
def test_no_scratch_and_no_copy_in_hbm(compiled, chip, case):
    assert compiled[chip][case] == {"kernels": 1, "scratch": 0, "copies": 0}


@pytest.mark.libtpu
def test_the_main_loop_fills_the_matrix_slots():
    (figures,) = isolated(TOOLS / "bundle_report.py", "--kernel-only", "--json")
    assert min(figures["cycles"], figures["final"], figures["worst"]) >= 0.85
    # The slots hold useful work only. The code has one step of each phase,
    # and a 256 x 256 unit takes two rows in a slot.
    array = functools.partial(jax.ShapeDtypeStruct, dtype="bfloat16")
    up, down = Weight(array((6144, 2560))), Weight(array((2560, 6144)))
    x, mlp = array((1024, 6144)), Mlp(up, down, up)
    tiles = next(candidates(x, mlp, chip=IRONWOOD, out_dtype="bfloat16"))
    step = tiles.tokens * (2 * 6144 * tiles.inner + 2560 * tiles.out)
    assert figures["busy_slots"] == step // (2 * 256 * 256)


@pytest.mark.libtpu
def test_the_wrapper_leaves_the_network_behind():
    script = "import json, os; print(json.dumps(os.readlink('/proc/self/ns/net')))"
    assert isolated("-c", script) != os.readlink("/proc/self/ns/net")


def test_the_wrapper_runs_nothing_without_isolation(tmp_path):
    (tmp_path / "unshare").symlink_to(shutil.which("false"))
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [TOOLS / "with-libtpu", "touch", tmp_path / "ran"]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert child.returncode == 2
    assert "never run with a network" in child.stderr
    assert not (tmp_path / "ran").exists()


if __name__ == "__main__":

    def outcome(chip, case):
        try:
            return compile_case(chip, case)
        except jax.errors.JaxRuntimeError as error:
            return {"error": str(error)[:1000]}

    results = {chip.name: {name: outcome(chip, CASES[name]) for name in CASES} for chip in CHIPS}
    print(json.dumps(results | {"full": outcome(IRONWOOD, Case((2048, 4096, 14336, 4096)))}))
