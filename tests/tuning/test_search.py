"""The search loop, on subjects with planted faults and synthetic times."""

import random
import signal
import statistics

import ml_dtypes
import numpy as np
import pytest
from landscapes import FLOOR, SPACE, Landscape, bowl, flat

from jax_tenon import TenonError
from jax_tenon.support.worker import Worker
from jax_tenon.tools.autotune import measurement
from jax_tenon.tools.autotune.agreement import disagreement
from jax_tenon.tools.autotune.evolution import Evolution
from jax_tenon.tools.autotune.paired_timing import FINAL, time_pair
from jax_tenon.tuning import Record, Trial, search

RECORD = Record("landscape", {}, "Card", "")
FAILURES = {
    "wrong": ("wrong", "at [2] it has 3.00"),
    "wrong at times": ("wrong", "1 of the 3 elements"),
    "crash": ("crashed", "Segmentation fault"),
    "hang": ("hung", "no answer in"),
    "raise": ("error", "the device is lost"),
    "build": ("build", "no such tile"),
}


@pytest.fixture(autouse=True)
def _records(tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_TUNING_DIR", str(tmp_path / "records"))
    monkeypatch.delenv("TENON_TUNING", raising=False)


class Listed:
    def __init__(self, *candidates):
        self._candidates = iter(candidates)

    def propose(self, _space, trials):
        self.seen = list(trials)
        return next(self._candidates, None)


def test_faulty_candidates_neither_win_nor_stop_the_search_and_are_never_tried_again(tmp_path):
    planted = [{"fault": fault} for fault in FAILURES]
    proposer = Listed(*planted, FLOOR)
    outcome = search(Landscape(), SPACE, budget=600, proposer=proposer, record=RECORD, timeout=5)
    assert outcome.best == RECORD.read() == FLOOR
    assert outcome.seconds_before / outcome.seconds == pytest.approx(bowl({}))
    for trial, (failure, words) in zip(proposer.seen[1:-1], FAILURES.values(), strict=True):
        assert (trial.failure, trial.seconds) == (failure, None)
        assert words in trial.detail

    log = tmp_path / "built"
    again = search(
        Landscape(log=log), SPACE, budget=600, first=planted, proposer=Listed(*planted), record=RECORD
    )
    assert again.best == FLOOR
    assert set(log.read_text().split("\n")) == {"None", ""}


def test_a_search_in_which_nothing_works_has_no_winner():
    outcome = search(Landscape(), {"fault": ["build", "wrong"]}, budget=600, first=(), record=RECORD)
    assert (outcome.best, RECORD.read(), len(RECORD.trials())) == (None, None, 2)


def test_a_winner_that_now_fails_is_withdrawn():
    RECORD.write({"fault": "wrong"}, 1e-4)
    search(Landscape(), SPACE, budget=600, first=(), proposer=Listed(), record=RECORD)
    assert (RECORD.read(), [trial.failure for trial in RECORD.trials()]) == (None, ["wrong"])


@pytest.fixture
def _hears_ctrl_c():
    """A background job starts with the signal ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def test_ctrl_c_in_the_last_race_keeps_the_winner(monkeypatch):
    call = Worker.call

    def interrupted_once(worker, function, *arguments):
        if function is measurement.remeasure and arguments[-1] == FINAL:
            monkeypatch.setattr(Worker, "call", call)
            worker.stop()
            raise KeyboardInterrupt
        return call(worker, function, *arguments)

    monkeypatch.setattr(Worker, "call", interrupted_once)
    outcome = search(Landscape(), SPACE, budget=600, proposer=Listed(FLOOR), record=RECORD)
    assert outcome.interrupted and RECORD.read() == FLOOR


@pytest.mark.usefixtures("_hears_ctrl_c")
def test_ctrl_c_keeps_the_trials_and_the_winner_and_blames_no_candidate():
    proposer = Listed(FLOOR, {"fault": "interrupt"}, {"a": 1})
    outcome = search(Landscape(), SPACE, budget=600, proposer=proposer, record=RECORD)
    assert outcome.interrupted
    assert RECORD.read() == FLOOR
    assert [trial.candidate for trial in RECORD.trials()] == [{}, FLOOR]


def test_a_search_takes_up_one_that_was_killed():
    for candidate in ({}, {"a": 1}, FLOOR):
        RECORD.add(Trial(candidate, 0.002 * bowl(candidate)))
    outcome = search(Landscape(), SPACE, budget=600, proposer=Listed(), record=RECORD)
    assert outcome.best == FLOOR
    assert outcome.seconds == pytest.approx(0.001)


def test_noise_alone_wins_nothing():
    outcome = search(Landscape(flat, noise=0.5), SPACE, budget=600, trials=300)
    assert min(trial.seconds for trial in outcome.trials) < outcome.trials[0].seconds
    assert outcome.best == {}


def test_a_real_gain_is_found_through_noise():
    outcome = search(Landscape(noise=0.2), SPACE, budget=600, trials=200)
    assert bowl(outcome.best) <= 1.2


def test_a_race_cancels_a_change_of_pace():
    pace = iter(np.linspace(1, 3, 500))
    timed = time_pair(lambda runs: runs * next(pace), lambda runs: 0.9 * runs * next(pace), FINAL)
    assert timed.ratio == pytest.approx(0.9, abs=0.005)
    assert timed.is_faster(0.05, 0.01)
    assert not timed.is_faster(0.15, 0.01)


def explore(propose, height, count):
    trials = [Trial({}, height({}))]
    while len(trials) < count and (candidate := propose(trials)) is not None:
        trials.append(Trial(candidate, height(candidate)))
    return trials


def test_evolution_beats_chance():
    def best(propose):
        return min(trial.seconds for trial in explore(propose, bowl, 120))

    def by_chance(seed):
        generator = random.Random(seed)
        return best(lambda _: {name: generator.choice(options) for name, options in SPACE.items()})

    def evolved(seed):
        evolution = Evolution(seed)
        return best(lambda trials: evolution.propose(SPACE, trials))

    assert statistics.mean(map(evolved, range(10))) < 1.15 < 1.3 < statistics.mean(map(by_chance, range(10)))


@pytest.mark.parametrize("seed", range(5))
def test_a_stalled_search_restarts_and_so_leaves_a_trap(seed):
    def trap(candidate):
        """The start is a pit, which only a change of four names at once leaves."""
        changed = sum(candidate.get(name, 0) != 0 for name in SPACE)
        return {0: 2, 1: 4, 2: 5, 3: 6}.get(changed, bowl(candidate) + 0.4)

    evolution = Evolution(seed)
    assert min(x.seconds for x in explore(lambda trials: evolution.propose(SPACE, trials), trap, 250)) < 2


def test_a_small_space_is_tried_whole_and_once():
    evolution, space = Evolution(), {"a": [1, 2, 3], "b": [True, False]}
    trials = explore(lambda trials: evolution.propose(space, trials), bowl, 100)
    tried = [tuple(sorted(trial.candidate.items())) for trial in trials]
    assert len(tried) == len(set(tried)) < 100
    assert sum(len(x) == 2 for x in tried) == 6


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16, np.float16, np.complex64])
def test_rounding_passes_the_check_and_nothing_else_does(dtype):
    expected = np.array([1, -2, np.inf, np.nan, 0], dtype)
    rounded = expected.copy()
    rounded[0] += dtype(ml_dtypes.finfo(dtype).eps)
    assert disagreement([rounded], [expected]) is None
    for position, value in [(0, 1.1), (1, np.nan), (2, -np.inf), (2, 100), (3, 0), (4, 0.01)]:
        spoilt = expected.copy()
        spoilt[position] = value
        assert f"at [{position}]" in disagreement([spoilt], [expected])
    assert "not" in disagreement([expected[:4]], [expected])
    assert disagreement([np.int64([2**60])], [np.int64([2**60 + 1])])


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min])
def test_a_masks_fill_excuses_no_error_beside_it(fill):
    expected = np.float32([fill, fill, 2, 0])
    assert "at [2]" in disagreement([np.float32([fill, fill, 2.01, 0])], [expected])
    assert disagreement([np.float32([fill * (1 - 1e-6), fill, 2, 1e-6])], [expected]) is None


def test_bad_arguments_are_named():
    with pytest.raises(TenonError, match="budget"):
        search(Landscape(), SPACE, budget=float("nan"))
    with pytest.raises(TenonError, match="A candidate maps names"):
        search(Landscape(), SPACE, budget=600, proposer=Listed({"a": [1]}))
