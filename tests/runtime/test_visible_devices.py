"""A process opens only the GPUs that JAX's options, or its launcher, give it.

Under `tools/emulate` these use that backend's driver, and otherwise the CPU's in its place.
"""

import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from wrapped_driver import wrap_driver

from jax_tenon.choices.records import Stored, write_stored
from jax_tenon.choices.winners import kernel_record
from jax_tenon.runtime.installed import load_backend

EMULATED = os.environ.get("STANDIN_BACKEND")
NAMES = [EMULATED] if EMULATED else ["oneapi", "rocm"]
PRELUDE = """
import os, pathlib, sys, jax, numpy as np
from jax_tenon.runtime.installed import load_backend
name = os.environ["BACKEND"]
kind, platform, option = type(load_backend(name)), f"tenon_{name}", f"jax_{name}_visible_devices"
kind.driver_library = lambda self: pathlib.Path(os.environ["DRIVER"])
if "STANDIN_BACKEND" not in os.environ:
    kind.cache_key = lambda self: ""
    kind.code_generator = lambda self, target: load_backend("cpu").code_generator(target)
"""
SUM_OF_IDS = """
assert jax.default_backend() == platform
mesh = jax.sharding.Mesh(jax.devices(), "i")
ids = np.array([device.id for device in jax.devices()], np.float32)
x = jax.make_array_from_callback(ids.shape, jax.NamedSharding(mesh, jax.P("i")), ids.__getitem__)
total = jax.shard_map(lambda x: jax.lax.psum(x + 1, "i"), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
print("has", [device.id for device in jax.local_devices()], "sum", jax.jit(total)(x).addressable_data(0)[0])
"""
JOIN = """
address, ids = sys.argv[1], eval(sys.argv[2])
jax.distributed.initialize(
    address, local_device_ids=ids, cluster_detection_method="slurm", coordinator_bind_address=address
)
"""


@pytest.fixture(autouse=True)
def _runs_on_tenon():
    """Only the child processes start JAX."""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    inner = load_backend(EMULATED or "cpu").driver_library()
    driver = wrap_driver(inner, tmp_path_factory.mktemp("driver") / "four.so", devices=4)

    def run(script, *arguments, name=NAMES[0], **settings):
        fixed = {
            "BACKEND": name,
            "DRIVER": str(driver),
            "STANDIN_DEVICES": "4",
            "JAX_PLATFORMS": f"tenon_{name}",
        }
        inherited = {key: value for key, value in os.environ.items() if "_proxy" not in key.lower()}
        command = [sys.executable, "-c", PRELUDE + script, *arguments]
        return subprocess.run(
            command, env=inherited | fixed | settings, capture_output=True, text=True, timeout=300
        )

    return run


@pytest.fixture
def srun(run):
    """Runs a process for each item of `ids`, its `local_device_ids`, with the variables that Slurm sets."""

    def srun(ids, name=NAMES[0]):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"

        def start(rank):
            job = {
                "JOB_ID": 1,
                "STEP_NODELIST": "localhost",
                "NTASKS": len(ids),
                "PROCID": rank,
                "LOCALID": rank,
            }
            settings = {f"SLURM_{key}": str(value) for key, value in job.items()}
            return run(JOIN + SUM_OF_IDS, address, repr(ids[rank]), name=name, **settings)

        with ThreadPoolExecutor(len(ids)) as pool:
            return list(pool.map(start, range(len(ids))))

    return srun


def opened(done):
    assert done.returncode == 0, done.stderr
    return sorted(set(map(int, re.findall(r"opened device (\d+)", done.stderr))))


@pytest.mark.parametrize("name", NAMES)
def test_only_the_listed_devices_are_opened(run, name, tmp_path, monkeypatch):
    # Tuning records and topologies each need a look at the devices.
    monkeypatch.setenv("TENON_TUNING_DIR", str(tmp_path))
    write_stored(Stored(kernel_record(f"tenon_{name}", "kernel", "a GPU", "chip=any"), {"tile": 1}))
    topology = "from jax.experimental.topologies import get_topology_desc\n"
    topology += "print(len(get_topology_desc('', platform).devices))"
    done = run("jax.config.update(option, '3,1')" + SUM_OF_IDS + topology, name=name)
    assert opened(done) == [1, 3]
    assert done.stdout == "has [0, 1] sum 3.0\n2\n"


def test_a_librarys_search_times_its_kernels_on_a_visible_device(run):
    done = run("""
from jax_tenon.codegen import MatrixProduct
from jax_tenon.runtime.installed import report_backends
from jax_tenon.tuning import Bench
jax.config.update(option, "2")
jax.devices()
(report,) = (x for x in report_backends() if x.name == name)
class Search(Bench):
    def kernel(self, candidate): ...
search = Search(report.driver_library, report.devices[0].target, MatrixProduct(1, 4, 4, 4, *["float32"] * 3))
jax.config.update(option, "all")  # as in the child process that the search sends it to
search.expected()
""")
    assert opened(done) == [2]


@pytest.mark.slow
def test_another_vendors_option_changes_nothing(run):
    done = run("jax.config.update('jax_cuda_visible_devices', '1')" + SUM_OF_IDS)
    assert opened(done) == [0, 1, 2, 3]


@pytest.mark.parametrize("name", NAMES)
def test_under_slurm_a_process_takes_the_device_of_its_local_rank(srun, name):
    assert [opened(done) for done in srun([None], name)] == [[0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ids", "devices", "printed"),
    [
        ([None, None], [[0], [1]], ["has [0] sum 3.0", "has [1] sum 3.0"]),
        ([[2], [1, 3]], [[2], [1, 3]], ["has [0] sum 6.0", "has [1, 2] sum 6.0"]),
    ],
)
def test_a_job_numbers_the_visible_devices_and_sums_over_them(srun, ids, devices, printed):
    processes = srun(ids)
    assert [opened(done) for done in processes] == devices
    assert [done.stdout.strip() for done in processes] == printed


@pytest.mark.slow
def test_every_process_learns_that_one_names_no_device(srun):
    for done in srun([0, 4]):
        assert "names device 4, but this process sees only devices 0 to 3" in done.stderr


def test_a_bad_list_is_an_error_that_opens_nothing(run):
    done = run("""
for listed in ("1,4", "-1", "0;1", ""):
    jax.config.update(option, listed)
    try:
        jax.devices()
    except RuntimeError as error:
        print(error)
""")
    assert opened(done) == []
    beyond, negative, malformed, empty = done.stdout.splitlines()
    assert "_visible_devices names device 4, but this process sees only devices 0 to 3" in beyond
    assert "names device -1" in negative
    assert all("must be 'all' or ids joined by commas" in line for line in (malformed, empty))


@pytest.mark.slow
def test_jax_does_not_turn_to_the_cpu_in_silence(run):
    """Nor does the option matter to a backend that has no hardware here."""
    script = "for each in ('oneapi', 'rocm'): jax.config.update(f'jax_{each}_visible_devices', '99')\n"
    done = run(script + "print(jax.default_backend())", JAX_PLATFORMS="")
    assert done.stdout == "cpu\n"
    assert re.findall(r"JAX carries on without (\w+): .* device 99", done.stderr) == [f"tenon_{NAMES[0]}"]
