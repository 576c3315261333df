"""Collectives on four stand-in GPUs: by the stand-in RCCL, and through the host."""

import ctypes
import os
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jax_tenon.runtime.driver import Device, Driver
from jax_tenon_rocm import RocmBackend

pytestmark = pytest.mark.standin

CHECKS = Path(__file__).parents[3] / "tests/sharding/on_gpus.py"
SUMS = "[[8], [8], [8], [8]]\n[[2], [2], [2], [2]]\n"


@pytest.fixture
def run(tmp_path):
    """Gives the finished process, and how often each of RCCL's calls was made."""

    def run(*checks, status=0, **settings):
        log = tmp_path / f"calls{settings.get('JOB', '')[-1:]}"
        log.write_text("")
        environment = os.environ | {"STANDIN_DEVICES": "4", "STANDIN_RCCL_LOG": str(log)} | settings
        done = subprocess.run(
            [sys.executable, CHECKS, *checks], env=environment, capture_output=True, text=True, timeout=600
        )
        assert status is None or done.returncode == status, done.stderr
        return done, Counter(line.partition(" of ")[0] for line in log.read_text().splitlines())

    return run


@pytest.fixture
def address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def run_job(run, address):
    def run_job(*checks, second=()):
        def member(index):
            own = dict(second if index else ())
            return run(*checks, JOB=f"{address} {index}", STANDIN_DEVICES="2", **own)

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(member, range(2)))

    return run_job


def test_every_collective_is_rccls_and_each_group_joins_once(run):
    _, calls = run("every_kind")
    # Each of four devices, in each of three groups.
    each = 4 * 3
    assert calls == {
        "join": each,
        "all-reduce": each,
        "reduce-scatter": each,
        "all-gather": 2 * each,
        "send and receive": 2 * each,
    }


def test_types_loops_threads_and_a_training_step(run):
    done, calls = run("every_type", "bystanders", "ragged", "loops", "threads", "parting", "training")
    never, different = done.stdout.splitlines()
    assert "the others of their group never reach" in never
    assert "reached different collectives" in different
    assert calls["all-reduce"] > 500
    assert "abort" not in calls


def test_with_no_interface_named_the_host_does_the_same_and_says_so_once(run):
    done, calls = run("every_kind", "ragged", "loops", NCCL_SOCKET_IFNAME="")
    assert (calls, done.stderr.count("name an interface in NCCL_SOCKET_IFNAME")) == ({}, 1)


def test_without_rccl_nothing_is_said(run, tmp_path):
    folders = [x for x in os.environ["LD_LIBRARY_PATH"].split(":") if not Path(x, "librccl.so.1").exists()]
    done, calls = run("twice", LD_LIBRARY_PATH=":".join(folders), ROCM_PATH=str(tmp_path))
    assert (done.stdout, done.stderr, calls) == (SUMS, "", {})


@pytest.mark.parametrize(("fault", "cause"), [("FAIL", "system error"), ("HANG", "remote error")])
def test_a_failure_in_one_member_ends_the_run_and_the_next_joins_anew(run, fault, cause):
    done, calls = run("twice", **{f"STANDIN_RCCL_{fault}_AT": "3"})
    failed, after = done.stdout.splitlines()
    assert failed.startswith("UNAVAILABLE: RCCL failed")
    assert cause in failed
    assert after == "[[2], [2], [2], [2]]"
    # One pair may fail before the other has joined. All that had are aborted, and all four join again.
    assert 2 <= calls["abort"] <= 4
    assert calls["join"] == calls["abort"] + 4


@pytest.mark.parametrize("remedy", ["", "1"])
def test_on_old_firmware_rccl_needs_a_setting_which_the_notice_names(run, remedy):
    done, calls = run("twice", STANDIN_RCCL_OLD_FIRMWARE="1", HSA_NO_SCRATCH_RECLAIM=remedy)
    assert done.stdout == SUMS
    assert (done.stderr.count("HSA_NO_SCRATCH_RECLAIM=1"), calls["join"]) == ((0, 4) if remedy else (1, 0))


def test_groups_that_fail_to_join_try_once_and_go_through_the_host(run):
    done, calls = run("twice", STANDIN_RCCL_FAIL_AT="0")
    assert (done.stdout, calls) == (SUMS, {"join": 4, "abort": 4})
    assert done.stderr.count("go through the host. RCCL failed (ncclCommGetAsyncError: system error") == 1


def test_both_processes_fall_back_and_say_why_if_one_cannot_join(run_job):
    for done, calls in run_job("across", second={"STANDIN_RCCL_FAIL_AT": "0"}):
        assert (done.stdout, calls) == ("[[4], [4]]\n", {"join": 2, "abort": 2})
        assert "system error" in done.stderr


def test_a_join_outlives_its_caller_who_may_start_another():
    """The core's threads leave a call unfinished when they are interrupted, or when another run fails."""
    driver, group = Driver(RocmBackend().driver_library()), ctypes.create_string_buffer(128)
    with Device(driver, 0) as first, Device(driver, 1) as second:
        driver.call("group_id", first.handle, group)

        def join(device, member):
            return driver.create("communicator_join", device.handle, group, 2, member)

        with ThreadPoolExecutor(1) as caller:
            communicators = list(caller.map(join, (first, second), range(2)))
        for communicator in communicators:
            busy = ctypes.c_int32(1)
            driver.call("communicator_query", communicator, ctypes.byref(busy))
            driver.table.communicator_destroy(communicator)
            assert busy.value == 0


def test_two_processes_share_communicators(run_job):
    for _, calls in run_job("every_kind"):
        assert (calls["join"], calls["all-reduce"]) == (2 * 3, 2 * 3)


def test_a_group_goes_through_the_host_unless_all_have_rccl(run_job):
    for done, calls in run_job("across", second={"TENON_RCCL": "off"}):
        assert (done.stdout, calls) == ("[[4], [4]]\n", {})


def test_a_collective_that_never_ends_names_the_other_process(run, address):
    # Only one is impatient, since the first to give up tells the other.
    hang = {"STANDIN_RCCL_HANG_AT": "2", "STANDIN_RCCL_SILENT": "1", "TENON_PEER_TIMEOUT": "10"}
    patient = os.environ | {"JOB": f"{address} 0", "STANDIN_DEVICES": "2"}
    with subprocess.Popen([sys.executable, CHECKS, "across"], env=patient) as first:
        try:
            done, calls = run("across", status=None, JOB=f"{address} 1", STANDIN_DEVICES="2", **hang)
        finally:
            first.kill()  # if its own part ended, it would wait minutes to hear that the other has gone
    assert "did not end within TENON_PEER_TIMEOUT. It was waiting for: Process 0" in done.stdout
    assert calls["abort"] == 2
