"""`tenon tune` and `tune`, on the CPU. Where a test needs a winner, it makes the default poor."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPT = """
import sys
import jax
import numpy as np

a = np.arange(192 * 160, dtype=np.float32).reshape(192, 160) % 7
product = jax.jit(lambda a: a @ a.T)
for _ in range(3):
    assert np.array_equal(product(a), a @ a.T)
print("ran with", sys.argv[1:])
"""
LOOK = """
from jax_tenon.runtime import inspection
with inspection.record_runs() as runs:
    assert np.array_equal(product(a), a @ a.T)
print(hash(tuple(runs[-1].encoded_program)))
"""
INTERRUPT_THE_END_TO_END_CHECK = """
from jax_tenon.support.worker import Worker
call = Worker.call

def interrupted_once(worker, function, *arguments):
    if function.__name__ == "check_end_to_end":
        Worker.call = call
        worker.stop()
        raise KeyboardInterrupt
    return call(worker, function, *arguments)

Worker.call = interrupted_once
"""


def environment(folder, **settings):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("TENON_", "JAX_"))}
    places = {"TENON_CACHE_DIR": str(folder / "cache"), "TENON_TUNING_DIR": str(folder / "records")}
    return kept | places | {"JAX_PLATFORMS": "tenon_cpu"} | settings


def python(folder, *arguments, status=0, **settings):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, env=environment(folder, **settings), capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done


def tenon(folder, *arguments, **more):
    return python(folder, "-m", "jax_tenon.tools.cli.main", *arguments, **more)


def code_of(folder, **settings):
    """Tells one compiled form of the script's product from another."""
    return python(folder, "-c", SCRIPT + LOOK, **settings).stdout.split()[-1]


def plant(folder, choice, **key):
    """Makes `choice` the winner for the script's kernel."""
    (file,) = folder.glob("records/tenon_cpu/*.json")
    key = json.loads(file.read_text())["key"] | key
    file.unlink()
    python(folder, "-c", f"from jax_tenon.tuning import Record; Record(**{key}).write({choice}, 1.0)")


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searched")
    (folder / "script.py").write_text(SCRIPT)
    return folder, tenon(folder, "tune", "--budget", 0, "script.py", "--budget", "x")


@pytest.fixture
def folder(searched, tmp_path):
    """Has the script, and the record of a search that tried only the default."""
    shutil.copytree(searched[0], tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_it_shows_progress_and_ends_with_a_table_and_a_summary(searched):
    _, done = searched
    script, header, row, summary = done.stdout.splitlines()
    assert script == "ran with ['--budget', 'x']"
    assert header.split() == ["Kernel", "Time", "Trials", "Before", "After", "Gain"]
    assert row.startswith("dot_general 192 x 192 over 160")
    assert summary == "0 of 1 kernels got faster in 1 trial."
    assert "Kernel 1 of 1" in done.stderr


def test_a_winner_reaches_later_compiles_past_the_cache_unless_tuning_is_off(folder):
    untuned = code_of(folder)
    plant(folder, {"depth": 16, "register vectors": 1})
    tuned = code_of(folder)
    assert tuned != untuned == code_of(folder, TENON_TUNING="off")
    tenon(folder, "cache", "clear")
    assert code_of(folder) == tuned


@pytest.mark.parametrize("key", [{"device": "cpu stand-in"}, {"target": "isa=other"}])
def test_another_devices_winner_is_not_used(folder, key):
    untuned = code_of(folder)
    plant(folder, {"depth": 16}, **key)
    assert code_of(folder) == untuned


def plant_a_loser(folder):
    poor = {
        "depth": 8,
        "register vectors": 1,
        "register rows": 7,
        "rows": 7,
        "packs left": True,
        "columns": 8,
    }
    plant(folder, poor)
    # The timings are decided here, since a busy machine could upset any real one.
    (folder / "sitecustomize.py").write_text(
        "from jax_tenon.tools.autotune import evolution\n"
        "from jax_tenon.tools.autotune.programs import isolated_kernel, end_to_end\n"
        "evolution.Evolution.propose = lambda *_: None\n"
        "isolated_kernel._Built.time = lambda self, runs: runs * (1e-3 + 1e-3 * len(self._choices.applied))\n"
        "run = end_to_end._ProgramPair.run\n"
        "end_to_end._ProgramPair.run = lambda self, side: dict.fromkeys(run(self, side), 2 - side)\n"
    )


def test_tune_replaces_a_poor_winner_in_process_despite_ctrl_c_in_the_end_to_end_check(folder):
    plant_a_loser(folder)
    tuning = (
        INTERRUPT_THE_END_TO_END_CHECK
        + "from jax_tenon.tuning import tune\nprint(tune(product, a, budget=3600))\n"
    )
    done = python(folder, "-c", SCRIPT + LOOK + tuning + LOOK, PYTHONPATH=str(folder))
    _, before, _, row, summary, after = done.stdout.splitlines()
    assert "the default" in row
    assert summary.startswith("Interrupted. 1 of 1 kernels got faster")
    assert before != after == code_of(folder, TENON_TUNING="off")


def test_an_end_to_end_check_that_fails_drops_its_winners_and_says_why(folder):
    plant_a_loser(folder)
    with (folder / "sitecustomize.py").open("a") as file:
        file.write("end_to_end._ProgramPair.run = lambda *_: 1 / 0\n")
    printed = tenon(folder, "tune", "--budget", 3600, "script.py", PYTHONPATH=str(folder)).stdout
    assert "but its program then fails: ZeroDivisionError" in printed and "0 of 1 kernels" in printed


def test_ctrl_c_ends_the_search_and_keeps_its_trials(folder):
    (trials,) = folder.glob("records/*/*.trials")
    # A background job starts with the signal ignored.
    hearing = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    start = f"{hearing}; from jax_tenon.tools.cli.main import main; raise SystemExit(main())"
    command = [sys.executable, "-c", start, "tune", "--budget", "inf", "script.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment(folder), process_group=0, **pipes) as process:
        while len(trials.read_text().split("\n")) < 6 and process.poll() is None:
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        printed, complaints = process.communicate()
    assert (process.returncode, "Traceback" in complaints) == (130, False)
    assert printed.splitlines()[-1].startswith("Interrupted. ")
    kept = [json.loads(line) for line in trials.read_text().split("\n") if line]
    assert len(kept) >= 5
    assert not [trial for trial in kept if trial.get("failure") not in (None, "hung")]  # on a busy machine


@pytest.mark.parametrize(
    ("arguments", "settings", "cause"),
    [
        ([], {}, "needs either"),
        (["absent.py"], {}, "cannot read absent.py"),
        (["--budget", "-1", "script.py"], {}, "budget must be"),
        (["script.py"], {"TENON_TUNING": "off"}, "TENON_TUNING is off"),
        (["script.py"], {"TENON_TUNING_DIR": "script.py"}, "Set TENON_TUNING_DIR"),
        (["script.py"], {"JAX_PLATFORMS": "cpu"}, "ran nothing on a Tenon device"),
    ],
)
def test_refusals_name_their_cause(folder, arguments, settings, cause):
    assert cause in tenon(folder, "tune", *arguments, status=2, **settings).stderr


def test_a_failing_script_tunes_nothing(folder):
    Path(folder, "script.py").write_text("raise SystemExit(7)")
    assert "failed with status 7" in tenon(folder, "tune", "script.py", status=7).stderr
