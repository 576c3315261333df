"""Drivers that the core must refuse, one from the first release, and a simulator in an extension module."""

import os
import subprocess
from pathlib import Path

import pytest
from wrapped_driver import wrap_driver

from jax_tenon.runtime.driver import Driver, DriverTable
from jax_tenon.tools.cli.main import main
from jax_tenon_template import TemplateBackend

INCLUDE = Path(__file__).parents[2] / "core/include"

# As C, which also shows that the header is C. Each name is a backend, with the start of its table.
TABLES = {
    "older": "sizeof(TenonDriver), TENON_DRIVER_ABI_VERSION - 1",
    "newer": "sizeof(TenonDriver), TENON_DRIVER_ABI_VERSION + 1",
    "sizeless": "0, TENON_DRIVER_ABI_VERSION",
    "unfinished": "sizeof(TenonDriver), TENON_DRIVER_ABI_VERSION, last_error",
}
DRIVER = """
#include <tenon/driver.h>
static const char* last_error(void) { return ""; }
static const TenonDriver table = {%s};
const TenonDriver* TenonGetDriver(void) { return &table; }
"""
BACKEND = """
import jax_tenon
class Backend(jax_tenon.Backend):
    name = __name__
    def code_generator(self, target): raise NotImplementedError
"""
RELEASED_BACKEND = """
import pathlib, jax_tenon_template
class Backend(jax_tenon_template.TemplateBackend):
    name = "released"
    def driver_library(self): return pathlib.Path(__file__).with_suffix(".driver")
"""


def declare(folder, names):
    metadata = folder / "backends-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: backends\nVersion: 1\n")
    entries = "".join(f"{name} = {name}:Backend\n" for name in names)
    (metadata / "entry_points.txt").write_text(f"[jax_tenon.backends]\n{entries}")


@pytest.fixture
def unfit_backends(tmp_path):
    for name, table in TABLES.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(BACKEND)
        options = ["-std=c99", "-pedantic-errors", "-shared", "-fPIC", "-I", INCLUDE, "-x", "c", "-"]
        library = tmp_path / name / f"libtenon_{name}_driver.so"
        subprocess.run(["cc", *options, "-o", library], input=DRIVER % table, text=True, check=True)
    declare(tmp_path, TABLES)


@pytest.fixture
def released_driver(tmp_path, monkeypatch):
    """Installs the backend `released`: the template, with a table that ends where the first release's did."""
    (tmp_path / "released.py").write_text(RELEASED_BACKEND)
    declare(tmp_path, ["released"])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return wrap_driver(TemplateBackend().driver_library(), tmp_path / "released.driver")


def test_unfit_drivers_are_refused_and_harm_no_other(run_python, unfit_backends):
    done = run_python(
        """
        import sys
        assert jax.devices() == jax.devices("tenon_cpu") and jnp.arange(4).sum() == 6
        for name in sys.argv[1:]:
            try:
                jax.devices(f"tenon_{name}")
            except RuntimeError as error:
                print(error)
        """,
        *TABLES,
    )
    older, newer, sizeless, unfinished = done.stdout.splitlines()
    assert "built for ABI version 0" in older and "has ABI version 1. Upgrade the backend" in older
    assert "built for ABI version 2" in newer and "has ABI version 1. Upgrade jax-tenon" in newer
    assert "struct_size of 0" in sizeless
    assert "lacks required functions: device_count, device_open," in unfinished


def test_the_core_runs_a_driver_from_the_first_release(run_python, released_driver):
    script = """
        from jax_tenon._core import tick_idle_memory
        for size in (4, 1 << 14, 1 << 22):
            x = np.arange(size, dtype=np.float32)
            np.testing.assert_array_equal(jax.jit(lambda x: x + 1)(x), x + 1)
            np.testing.assert_array_equal(jax.device_put(x), x)
        assert jax.jit(lambda x: jax.pure_callback(np.negative, x, x))(np.float32(2)) == -2
        while tick_idle_memory():
            pass
    """
    assert "opened device 0" in run_python(script, JAX_PLATFORMS="tenon_released").stderr


def test_the_binding_finds_no_later_entry_in_a_driver_from_the_first_release(released_driver):
    driver = Driver(released_driver)
    names = [name for name, *_ in DriverTable._fields_]
    later = names[names.index("communicator_destroy") + 1 :]
    assert later and not any(map(driver.has, later))
    assert driver.has("launch")


def test_the_kit_passes_a_driver_from_the_first_release(released_driver, capsys):
    assert main(["conformance", "tenon_released", "--only", "driver"]) == 0, capsys.readouterr().out


def test_a_simulator_starts_only_by_name(run_python):
    run_python("""
        import sys, pytest
        assert jax.devices() == jax.devices("tenon_cpu")
        assert "jax_tenon_template._driver" not in sys.modules

        (device,) = jax.devices("tenon_template")
        assert jax.devices("tenon_template") == [device] and jax.devices() == jax.devices("tenon_cpu")
        x = jax.device_put(np.arange(1024, dtype="f"), device)
        assert (x + 1).device == device and np.asarray(x + 1)[-1] == 1024

        # Python and the core share one copy of the driver.
        from jax_tenon_template import _driver
        assert _driver.bytes_in_use() >= x.nbytes and _driver.kernels_run() >= 2
        with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
            jax.jit(lambda x: jnp.full(1 << 29, x[0]))(x).block_until_ready()

        import jax.extend
        jax.extend.backend.clear_backends()
        assert jax.devices("tenon_template") != [device]
    """)


def test_a_simulator_can_be_the_first_that_is_asked_for(run_python):
    run_python('assert jax.devices("tenon_template") != jax.devices()')


def test_a_simulator_is_the_default_if_it_is_listed(run_python):
    run_python('assert jnp.ones(3).device.platform == "tenon_template"', JAX_PLATFORMS="tenon_template")
