"""Collectives on four stand-in GPUs: by the stand-in RCCL, and through the host."""

import os
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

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
    done, calls = run("every_type", "ragged", "loops", "threads", "parting", "training")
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
