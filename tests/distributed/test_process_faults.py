"""What the others say when one process goes wrong. Status 1 is Python's own exit, and no abort."""

import re
import signal
import socket

import pytest

HOST = socket.gethostname()
IMPATIENT = {"TENON_PEER_TIMEOUT": "4"}


def signalled(job, index, number):
    for each in range(len(job.processes)):
        job.wait_for(each, "in mid-step")
    job.processes[index].send_signal(number)
    return job


def test_a_process_that_is_killed_in_mid_step_is_named(start):
    job = signalled(start("sum_much_for_ever"), 1, signal.SIGKILL)
    assert re.search(f"UNAVAILABLE: Process 1 on {HOST} (has died|was cut off)", job.finish(0, status=1))


@pytest.mark.parametrize("stopped", [0, 1])
def test_a_process_that_is_stopped_is_named(start, stopped):
    job = signalled(start("sum_for_ever", (1, 1), [IMPATIENT] * 2), stopped, signal.SIGSTOP)
    assert f"UNAVAILABLE: Process {stopped} on {HOST} has not" in job.finish(1 - stopped, status=1)


def test_the_process_that_hangs_is_named_and_not_one_that_it_holds_up(start):
    job = start("hang_in_last", (1, 1, 1), [IMPATIENT, {}, {}])
    for index in (1, 0):
        assert f"Process 2 on {HOST} has not reached a collective after 4 s" in job.finish(index, status=1)


def test_a_callbacks_exception_reaches_the_others(start):
    job = start("raise_in_second")
    first, later = job.finish(0, status=1).split("can no longer exchange data")
    assert f"first: UNAVAILABLE: Process 1 on {HOST} failed" in first
    assert "ValueError: a bad batch" in first
    assert "ValueError: a bad batch" in later
    assert "first: INTERNAL" in job.finish(1, status=1)


def test_ctrl_c_ends_a_wait(start):
    job = start("hang_in_second", (1, 1))
    signalled(job, 0, signal.SIGINT)
    assert "KeyboardInterrupt" in job.finish(0, status=-signal.SIGINT)


def test_what_an_interrupted_kernel_leaves_is_not_sent(start):
    assert f"Process 1 on {HOST} was interrupted" in start("interrupt_second").finish(0, status=1)


def test_a_process_that_exits_early_is_named(start):
    job = start("exit_in_second", (1, 1))
    assert f"Process 1 on {HOST} has exited" in job.finish(0, status=1)
    job.finish(1)


def test_processes_that_run_different_programs_get_an_error(start):
    job = start("differ", (1, 1))
    assert all("reached different collectives" in job.finish(index, status=1) for index in (0, 1))
