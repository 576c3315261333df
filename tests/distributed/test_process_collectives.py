"""Programs that span processes, against NumPy and against one device."""

import re
import subprocess
import sys

import pytest
from jobs import ADDRESSES, Job, linked_namespaces

from jax_tenon.api.errors import TenonError
from jax_tenon.jax_bridge import interfaces, processes

KINDS = ["all_gather", "all_reduce", "maximum", "reduce_scatter", "all_to_all", "loop"]
GROUPS = ["of all", "of much", "in pairs", "within processes"]
OTHERS = ["devices", "multihost_utils", "permute", "long message", "ragged_all_to_all", "same bits"]


@pytest.fixture(scope="module")
def outputs():
    job = Job("collectives")
    try:
        return job.finish_all()
    finally:
        job.close()


@pytest.mark.parametrize("case", [f"{kind} {groups}" for kind in KINDS for groups in GROUPS] + OTHERS)
def test_two_processes_with_two_devices_each(outputs, case):
    assert all(f"passed {case}\n" in output for output in outputs)


def test_a_job_with_a_loopback_coordinator_listens_only_there(outputs):
    assert all("listens on ['127.0.0.1']" in output for output in outputs)


def test_processes_may_differ_in_their_devices_and_instructions(start):
    job = start("uneven", devices=(1, 2, 1), settings=[{}, {"TENON_CPU_ISA": "baseline"}, {}])
    assert all("passed same bits" in output for output in job.finish_all())


def test_training_in_two_network_namespaces_gives_the_loss_of_one_device(start):
    with linked_namespaces() as prefixes:
        settings = [{}, {"TENON_PEER_INTERFACE": "cable"}]
        outputs = start(
            "training", settings=settings, coordinator=ADDRESSES[0], prefixes=prefixes
        ).finish_all()
    assert len({re.search(r"passed training in (\S+)", output)[1] for output in outputs}) == 2
    for address, output in zip(ADDRESSES, outputs, strict=True):
        assert f"listens on ['{address}']" in output


def test_an_address_that_mpi_would_not_take_is_refused():
    script = "from jax_tenon.jax_bridge import interfaces; interfaces.choose('10.76.0.1:1234')"
    with linked_namespaces() as (_, prefix):
        said = subprocess.run([*prefix, sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "reached from 10.76.0.2, where MPI cannot listen" in said
    assert "cable (10.77.0.2)" in said


def test_if_one_process_lacks_mpi_all_use_the_stock_cpu(start):
    for output in start("lack_mpi_in_second").finish_all():
        assert "stock with 4 devices" in output
        assert output.count("pip install 'jax-tenon[mpi]'") == 1


@pytest.mark.parametrize("setting", ["", "lo", "127.0.0.1"])
def test_the_interface_is_given_by_name_or_address(monkeypatch, setting):
    monkeypatch.setenv("TENON_PEER_INTERFACE", setting)
    assert interfaces.choose("localhost:1234") == ("lo", True)


@pytest.mark.parametrize("setting", ["0.0.0.0", "::", "absent0"])
def test_a_wildcard_or_an_unknown_interface_is_refused(monkeypatch, setting):
    monkeypatch.setenv("TENON_PEER_INTERFACE", setting)
    with pytest.raises(TenonError, match=r"TENON_PEER_INTERFACE is .* lo \(127.0.0.1\)"):
        interfaces.choose("localhost:1234")


@pytest.mark.parametrize("setting", ["soon", "0", "-5", "nan", "inf"])
def test_a_bad_timeout_is_refused(monkeypatch, setting):
    monkeypatch.setenv("TENON_PEER_TIMEOUT", setting)
    with pytest.raises(TenonError, match="must be a number of seconds"):
        processes._timeout()
