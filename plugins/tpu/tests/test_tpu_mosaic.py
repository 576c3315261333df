"""Every kernel lowers to Mosaic for every chip, and is still what libtpu last compiled."""

import json
import re
from pathlib import Path

import jax
import pytest
from jax._src.pallas.mosaic import lowering
from jax.experimental.pallas import tpu as pltpu
from mosaic_cases import CASES
from mosaic_lowering import DIGESTS, lower

from jax_tenon_tpu.chips import CHIPS, IRONWOOD, V6E
from jax_tenon_tpu.rewriting.lowering import kernel_module

pytestmark = pytest.mark.standin
RECORDED = json.loads(DIGESTS.read_text())
REMEDY = (
    "Run `make test-libtpu`, which records new digests once libtpu has compiled the kernels. "
    "If only JAX or the cases changed, `python plugins/tpu/tests/mosaic_lowering.py` records them."
)
every_case = pytest.mark.parametrize("name", CASES)
every_chip = pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)


@every_chip
@every_case
def test_it_lowers_to_one_kernel(name, chip):
    shipped, by_tiles = lower(name, chip)
    kernels = [*shipped, *by_tiles.values()]
    assert len(shipped) == 1 and (len(by_tiles) > 1) == CASES[name].every_tile
    assert kernels[0].name == f"tenon_{CASES[name].kernel}_mlp"
    for kernel in kernels:
        (vmem,) = kernel.config["scoped_memory_configs"]
        assert "tpu.matmul" in kernel.mosaic and chip.vmem_bytes / 2 < vmem["size"] < chip.vmem_bytes


@pytest.mark.skipif(jax.__version__ != RECORDED["jax"], reason=f"the digests are of jax {RECORDED['jax']}")
@every_chip
@every_case
def test_it_emits_what_was_recorded(name, chip):
    recorded = RECORDED["digests"].get(name, {}).get(chip.name)
    assert lower(name, chip).digest() == recorded, f"The kernel's Mosaic module has changed. {REMEDY}"


def test_the_digests_are_of_the_jax_that_ci_has():
    """Otherwise a new JAX would skip the comparison for good."""
    lock = (Path(__file__).parents[3] / "tools/requirements.lock").read_text()
    assert RECORDED["jax"] in re.findall(r"^jax==(\S+)", lock, re.MULTILINE), REMEDY


@every_chip
@pytest.mark.parametrize("name", ["dense, fp8", "routed, fp8"])
def test_pallas_lowers_for_the_chip(name, chip, monkeypatch):
    seen, check = [], lowering._check_block_mappings

    def watched(*arguments, **options):
        info = pltpu.get_tpu_info()
        seen.append((str(info.chip_version), info.vmem_capacity_bytes))
        return check(*arguments, **options)

    monkeypatch.setattr(lowering, "_check_block_mappings", watched)
    jax.clear_caches()
    kernel_module.cache_clear()
    lower.__wrapped__(name, chip)
    assert seen == [(chip.name, chip.vmem_bytes)] * 2  # in the program, and in isolation


@pytest.mark.parametrize("name", ["dense, wider than VMEM", "grouped, Qwen", "routed, Qwen"])
def test_the_chip_decides_the_tiles(name):
    assert lower(name, IRONWOOD).by_tiles.keys() != lower(name, V6E).by_tiles.keys()
