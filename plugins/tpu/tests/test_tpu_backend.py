"""When the backend starts, whom it shares the chip with, and what works through it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_tenon import TenonError
from jax_tenon_tpu import hardware
from jax_tenon_tpu.chips import IRONWOOD, V5E, V6E, chip_of, standin_chip

PLUGIN = Path(__file__).parents[1]
TENON = Path(sys.executable).with_name("tenon")


def python(*arguments, wrapper=(), **settings):
    kept = {name: value for name, value in os.environ.items() if name not in ("JAX_PLATFORMS", "STANDIN_TPU")}
    command = [*wrapper, "python" if wrapper else sys.executable, *arguments]
    done = subprocess.run(command, env=kept | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def bus_with(folder, vendor, device):
    (slot := folder / "bus/0000:00:04.0").mkdir(parents=True)
    (slot / "vendor").write_text(f"{vendor:#06x}\n")
    (slot / "device").write_text(f"{device:#06x}\n")
    return slot.parent


@pytest.mark.parametrize(
    ("vendor", "device", "is_tpu"),
    [(0x1AE0, 0x76, True), (0x1AE0, 0x63, True), (0x1AE0, 0x42, False), (0x8086, 0x76, False)],
)
def test_libtpu_is_looked_for_only_beside_a_tpu(vendor, device, is_tpu, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "PCI_DEVICES", bus_with(tmp_path, vendor, device))
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    (tmp_path / "libtpu").mkdir()
    (tmp_path / "libtpu/__init__.py").write_text("raise SystemExit('it must not be imported')")
    monkeypatch.syspath_prepend(tmp_path)
    if is_tpu:
        assert hardware.libtpu() == tmp_path / "libtpu/libtpu.so"
    else:
        with pytest.raises(TenonError, match="The PCI bus has no TPU"):
            hardware.libtpu()


@pytest.mark.slow
def test_without_a_tpu_jax_works_and_the_doctor_says_why():
    done = python("-c", "import jax; print(jax.numpy.arange(4).sum(), jax.default_backend())")
    assert (done.stdout, done.stderr) == ("6 cpu\n", "")
    assert re.search(r"tenon_tpu .*\n +no device: The PCI bus has no TPU", python(TENON, "doctor").stdout)


@pytest.mark.parametrize(
    ("chip", "kinds"),
    [
        (IRONWOOD, ["TPU7x", "TPU7"]),
        (V6E, ["TPU v6 lite", "TPU v6e"]),
        (V5E, ["TPU v5 lite", "TPU v5e"]),
        (None, ["TPU v5", "TPU8i", "cpu"]),
    ],
)
def test_every_device_kind_that_jax_has_for_a_chip(chip, kinds):
    assert {chip_of(kind) for kind in kinds} == {chip}


def test_a_chip_that_the_stand_in_lacks_is_an_error(monkeypatch):
    monkeypatch.setenv("STANDIN_TPU", "v2")
    with pytest.raises(TenonError, match="one of 7x, v6e, v5e, not 'v2'"):
        standin_chip()


SHARING = """
import os, pathlib, re, jax
from jax.extend.backend import backends
from jax_tenon_tpu import hardware
hardware.PCI_DEVICES = pathlib.Path(os.environ["BUS"])
chip = [client for name, client in backends().items() if "tpu" in name]
assert all(client is chip[0] for client in chip) and jax.devices()[0].client is chip[0]
print(len(chip), re.search("tenon_[ct]pu", chip[0].platform_version)[0])
"""


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        pytest.param({}, "2 tenon_tpu", marks=pytest.mark.slow),
        ({"JAX_FORCE_TPU_INIT": "1"}, "2 tenon_tpu"),  # JAX then asks for `tpu,cpu`, as it does on a TPU
        pytest.param({"JAX_PLATFORMS": "tenon_tpu"}, "1 tenon_tpu", marks=pytest.mark.slow),
        pytest.param({"JAX_PLATFORMS": "tpu,tenon_tpu"}, "2 tenon_tpu", marks=pytest.mark.slow),
        pytest.param(
            {"JAX_PLATFORMS": "tpu,cpu", "JAX_FORCE_TPU_INIT": "1"}, "1 tenon_cpu", marks=pytest.mark.slow
        ),
    ],
)
def test_the_chip_gets_one_client(settings, expected, tmp_path):
    """Tenon's CPU library takes libtpu's place, so its own version shows where nothing forwards."""
    library = python(TENON, "library", "tenon_cpu", "--output", tmp_path).stdout.strip()
    bus = bus_with(tmp_path, 0x1AE0, 0x76)
    assert python("-c", SHARING, BUS=str(bus), TPU_LIBRARY_PATH=library, **settings).stdout == f"{expected}\n"


@pytest.mark.standin
def test_callbacks_linear_algebra_and_donation_work_through_it():
    assert jax.devices()[0].client.platform_version.startswith("tenon_tpu")
    matrix = np.random.default_rng(0).standard_normal((40, 40)).astype(np.float32)
    symmetric, seen = matrix + matrix.T, []

    def spectrum(x):
        jax.debug.callback(seen.append, x[0, 0])
        return jax.pure_callback(np.flip, jax.ShapeDtypeStruct((40,), x.dtype), jnp.linalg.eigvalsh(x)), 2 * x

    donated = jnp.array(symmetric)
    values, _ = jax.jit(spectrum, donate_argnums=0)(donated)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(symmetric)[::-1], atol=1e-4)
    assert (seen, donated.is_deleted()) == ([symmetric[0, 0]], True)


THROUGH_LIBTPU = """
import os, jax, jax.numpy as jnp, libtpu
from jax.experimental.topologies import get_topology_desc

os.environ["TPU_LIBRARY_PATH"] = libtpu.get_library_path()
programs = (lambda x, up, down: jax.nn.relu(x @ up) @ down, lambda x, up, down: x @ up)
for topology in ("tpu7x:2x2x1", "v6e:2x2", "v5e:2x2"):
    device = get_topology_desc(topology, "tenon_tpu").devices[0]
    placed, shapes = jax.sharding.SingleDeviceSharding(device), [(512, 512), (512, 2048), (2048, 512)]
    arguments = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=placed) for shape in shapes]
    fused = ["tpu_custom_call" in jax.jit(f).lower(*arguments).compile().as_text() for f in programs]
    print(device.platform, device.client.platform_version.split()[0], fused)
"""


@pytest.mark.standin
@pytest.mark.libtpu
def test_the_real_libtpu_compiles_what_is_forwarded_to_it():
    done = python("-c", THROUGH_LIBTPU, wrapper=[PLUGIN / "tools/with-libtpu"])
    assert done.stdout == "tpu tenon_tpu [True, False]\n" * 3, done.stderr
