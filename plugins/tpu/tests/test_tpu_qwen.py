"""libtpu compiles the kernels for experts ahead of time, and the roofline command starts. No TPU runs them.

libtpu is only loaded in a child under `with-libtpu`, which runs this file as a script.
"""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jax_tenon_tpu import hardware
from jax_tenon_tpu.chips import IRONWOOD, chip_of
from jax_tenon_tpu.kernels.grouped import grouped_mlp
from jax_tenon_tpu.kernels.grouped_routed import routed_mlp
from jax_tenon_tpu.kernels.mlp import Mlp, Weight

pytestmark = pytest.mark.standin
TOOLS = Path(__file__).parents[1] / "tools"
TOKENS = [16, 256, 4096]
KERNELS = [  # topology, kernel, rows, hidden, width, weights
    ("tpu7x:2x2x1", "grouped", 2048, 6144, 2560, "bfloat16"),
    ("tpu7x:2x2x1", "grouped", 512, 2048, 1856, "bfloat16"),  # XLA keeps `up` by column
    ("tpu7x:2x2x1", "routed", 300, 200, 700, "float8_e4m3fn"),
    *(
        (topology, *form)
        for topology in ("v6e:2x2", "v5e:2x2")
        for form in [
            ("grouped", 75, 200, 700, "float8_e4m3fn"),
            ("routed", 7, 200, 700, "float8_e4m3fn"),
            ("routed", 200, 256, 1024, "bfloat16"),
        ]
    ),
]


def compile_kernel(report, topology, kernel, rows, hidden, width, weights):
    mesh = report.mesh_of(topology)
    chip = chip_of(mesh.devices[0].device_kind)

    def array(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    def weight(depth, columns):
        return Weight(array(weights, 4, depth, columns), *[array("float32", 4, columns)] * 2)

    def combine(up, gate):
        return jax.nn.gelu(gate) * up

    def run(x, mlp, sizes, *routing):
        if kernel == "grouped":
            return grouped_mlp(x, mlp, combine, sizes, chip=chip, out_dtype=x.dtype)
        return routed_mlp(x, mlp, combine, *routing, chip=chip)

    mlp = Mlp(weight(hidden, width), weight(width, hidden), weight(hidden, width))
    routing = array("int32", 4), array("int32", rows, 2), array("float32", rows, 2)
    sharded = jax.shard_map(run, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    return report.static_figures(sharded, array("bfloat16", rows, hidden), mlp, *routing)


def compile_everything():
    report = importlib.import_module("qwen_report")
    mesh = report.mesh_of("tpu7x:2x2x1")

    def layer(name, tokens):
        operands = report.operand_shapes(mesh, report.QWEN, tokens)
        return report.static_figures(report.LAYERS[name](mesh), *operands)

    return {
        "devices": mesh.size,
        "tenon": {tokens: layer("tenon", tokens) for tokens in TOKENS},
        "ragged_dot": layer("ragged_dot", 16),
        "kernels": [compile_kernel(report, *form) for form in KERNELS],
    }


@pytest.fixture(scope="module")
def compiled():
    command = [TOOLS / "with-libtpu", "python", __file__]
    environment = os.environ | {"STANDIN_TPU": "", "PYTHONPATH": str(TOOLS)}
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-4000:]
    return json.loads(child.stdout.splitlines()[-1])


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.libtpu
def test_a_layer_is_one_kernel_and_one_all_reduce(compiled, tokens):
    figures = compiled["tenon"][str(tokens)]
    assert compiled["devices"] == 8
    assert (figures["kernels"], figures["all-reduces"], figures["all-to-alls"]) == (1, 1, 0)
    assert 0 < figures["kernel VMEM"] <= IRONWOOD.vmem_bytes


@pytest.mark.libtpu
def test_a_decoding_layer_needs_less_scratch_than_ragged_dot(compiled):
    assert compiled["tenon"]["16"]["HBM scratch"] < compiled["ragged_dot"]["HBM scratch"]


@pytest.mark.parametrize("tokens", TOKENS[1:])
@pytest.mark.libtpu
def test_a_large_layer_needs_less_scratch_than_the_rows_that_ragged_dot_takes(compiled, tokens):
    """That is a stricter bound than the scratch of the whole `ragged_dot` layer, which is slow to compile."""
    assert compiled["tenon"][str(tokens)]["HBM scratch"] < tokens * 8 * 6144 * 2


@pytest.mark.libtpu
def test_the_kernels_compile_for_every_chip(compiled):
    assert [figures["kernels"] for figures in compiled["kernels"]] == [1] * len(KERNELS)


@pytest.mark.libtpu
def test_the_grouped_kernel_keeps_no_intermediate_or_weight_in_hbm(compiled):
    assert max(figures["HBM scratch"] for figures in compiled["kernels"][:2]) < 2**20


@pytest.fixture
def roofline(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["roofline.py"])
    return importlib.import_module("roofline")


def test_roofline_checks_results_and_times_nothing_on_the_standin(roofline, capsys):
    roofline.main()
    printed = capsys.readouterr().out
    assert printed.count("results agree") == 2
    assert "of the roofline" not in printed


def test_roofline_refuses_a_wrong_result(roofline, monkeypatch):
    monkeypatch.setattr(roofline, "dense_mlp", lambda x, *_, **__: x)
    with pytest.raises(SystemExit, match="differ by"):
        roofline.main()


def test_roofline_says_when_there_is_no_tpu(roofline, monkeypatch, tmp_path):
    monkeypatch.setenv("STANDIN_TPU", "")
    monkeypatch.setattr(hardware, "PCI_DEVICES", tmp_path)
    with pytest.raises(SystemExit, match="this needs a TPU"):
        roofline.main()


def test_the_roofline_is_memory_for_few_rows_and_arithmetic_for_many(roofline):
    few, many = (
        roofline.roofline_seconds(IRONWOOD, roofline.QWEN, tokens=rows, rows=rows, experts=1)
        for rows in (16, 1024)
    )
    assert (few, many) == pytest.approx((25.6e-6, 83.7e-6), rel=0.01)


if __name__ == "__main__":
    print(json.dumps(compile_everything()))
