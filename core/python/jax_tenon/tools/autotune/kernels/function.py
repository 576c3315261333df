"""Tunes a user's kernel from Python."""

from __future__ import annotations

import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_tenon.api.errors import TenonError
from jax_tenon.choices import records
from jax_tenon.choices.options import Candidate
from jax_tenon.choices.trial import Proposer, Space, Trial, describe
from jax_tenon.jax_bridge.starting import has_started
from jax_tenon.support.worker import Worker
from jax_tenon.tools.autotune.kernels.chat import ChatProposer, briefed, variables_with_key
from jax_tenon.tools.autotune.kernels.functions import is_triton, name_of
from jax_tenon.tools.autotune.kernels.inputs import Arrays, on_host, signature
from jax_tenon.tools.autotune.kernels.listing import listing
from jax_tenon.tools.autotune.kernels.parameters import SOURCE, Parameters
from jax_tenon.tools.autotune.kernels.pickling import pickle_functions
from jax_tenon.tools.autotune.kernels.place import Place, place_of
from jax_tenon.tools.autotune.kernels.recall import (
    confirm,
    numeric_settings,
    recall,
    record_of,
    with_rewrites,
)
from jax_tenon.tools.autotune.kernels.summary import OneKernel, complaint, report_of
from jax_tenon.tools.autotune.kernels.task import Task, interpreter_of
from jax_tenon.tools.autotune.kernels.tuned import TunedKernel, at_first_call
from jax_tenon.tools.autotune.progress import Progress
from jax_tenon.tools.autotune.searching import SET_UP_SECONDS, Outcome, Search, check_budget

_MAX_TIMEOUT = 86400


def tune_kernel(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Sequence[Any] | Callable[[np.random.Generator], Sequence[Any]],
    space: Space,
    *,
    budget: float = 60,
    trials: int | None = None,
    timeout: float | None = None,
    tolerance: float | None = None,
    proposer: Proposer | None = None,
    run_generated_code: bool = False,
    again: bool = False,
    progress: bool = True,
) -> TunedKernel:
    """Finds the parameters in `space` with which `kernel(*inputs, **parameters)` is right and fastest.

    The winner is recorded, and later calls give it with no search, unless `again` is set. Source from a
    proposer or from a record runs, with your rights, only if `run_generated_code` is True.
    """
    _check_functions(kernel, reference, proposer, run_generated_code)
    _check_limits(budget, trials, timeout, tolerance)
    parameters = Parameters.of(kernel, space, run_generated_code)
    make = inputs if callable(inputs) else None
    given: Any = make(np.random.default_rng(0)) if make else inputs
    examples = on_host(given)
    if not records.is_on():
        report = OneKernel(summary=f"TENON_TUNING is off, so {name_of(kernel)} keeps its defaults.")
        return TunedKernel(parameters.bind(kernel, {}), parameters.values({}), None, None, (), report)

    functions = pickle_functions((kernel, reference, make), name_of(kernel))
    with Worker(_environment(proposer), SET_UP_SECONDS) as worker:
        if has_started():
            device = next((x.devices().copy().pop() for x in given if isinstance(x, jax.Array)), None)
            place = place_of(device)._replace(interpreter=interpreter_of(kernel, parameters, examples))
        else:  # a TPU that this process opened would be closed to the child
            place = worker.call(_find_place, functions, parameters, examples)
        task = Task(functions, examples, parameters, tolerance, place)
        texts = listing(kernel, "kernel"), listing(reference, "reference")
        plain = record_of(task, *texts)
        record = with_rewrites(plain) if run_generated_code and proposer is not None else plain
        known = [with_rewrites(plain)] if run_generated_code and record is plain else []
        for earlier in [] if again else [*known, record]:
            if recalled := recall(earlier, task, worker, timeout):
                return _result(kernel, task, recalled, None)

        if isinstance(proposer, ChatProposer):
            proposer = briefed(proposer, _brief(task, *texts))
        guarded, shown = _Guarded(proposer) if proposer is not None else None, Progress(progress)
        shown.begin(name_of(kernel) + f" ({place.name})" * (not place.is_hardware))
        try:
            search = Search(task, worker, parameters.space, record, timeout, shown)
            outcome = search.run(budget, trials, [{}, plain.read() or {}], guarded)
        finally:
            shown.end()
        outcome, stop = confirm(outcome, record, task, worker, timeout), guarded.error if guarded else None

    if outcome.best is None:
        if outcome.interrupted:
            raise KeyboardInterrupt
        raise TenonError(complaint(name_of(kernel), task, outcome.trials, stop))
    if stop is not None:
        warnings.warn(f"The search ended early, and its trials are kept. {stop}", stacklevel=2)
    elif not outcome.interrupted:  # otherwise the next call goes on from the trials
        record.write(outcome.best, outcome.seconds or 0)
    tuned = _result(kernel, task, outcome, stop)
    if progress:
        print(tuned, file=sys.stderr, flush=True)
    return tuned


class _Guarded(Proposer):
    """A proposer that gives up ends the search, but does not lose it."""

    def __init__(self, proposer: Proposer) -> None:
        self._proposer = proposer
        self.error: str | None = None

    def propose(self, space: Space, trials: Sequence[Trial]) -> Candidate | None:
        try:
            return self._proposer.propose(space, trials)
        except TenonError as error:
            self.error = str(error)
            return None


def _result(kernel: Callable[..., Any], task: Task, outcome: Outcome, stop: str | None) -> TunedKernel:
    best, parameters = outcome.best or {}, task.parameters
    return TunedKernel(
        at_first_call(lambda: parameters.bind(kernel, best)),
        parameters.values(best),
        str(best[SOURCE]) if SOURCE in best else None,
        task.place.name,
        outcome.trials,
        report_of(name_of(kernel), task, outcome, stop is not None),
    )


def _find_place(functions: bytes, parameters: Parameters, examples: Arrays) -> Place:
    return place_of()._replace(interpreter=interpreter_of(pickle.loads(functions)[0], parameters, examples))


def _environment(proposer: Proposer | None) -> dict[str, str]:
    # The child shares a GPU with this process, so it must not claim most of the memory.
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **numeric_settings()}
    settings["JAX_TRACEBACK_FILTERING"] = "off"  # or every error ends with a note about it
    if platforms := jax.config.values["jax_platforms"]:
        settings["JAX_PLATFORMS"] = platforms
    if isinstance(proposer, ChatProposer):
        settings |= dict.fromkeys(variables_with_key(proposer), "")
    return settings


def _brief(task: Task, kernel: str, reference: str) -> str:
    return (
        f"The device is {task.place.name}, through JAX {jax.__version__} ({task.place.platform}).\n"
        f"The inputs are {', '.join(signature(task.examples))}.\n"
        f"The kernel's parameters default to: {describe(task.parameters.defaults)}.\n\n"
        f"The kernel:\n```python\n{kernel}\n```\n\nThe reference:\n```python\n{reference}\n```"
    )


def _check_functions(kernel: object, reference: object, proposer: object, opted_in: object) -> None:
    if is_triton(kernel) or type(kernel).__module__.startswith("triton."):
        raise TenonError(
            "Pass a function that launches the Triton kernel, since only it knows the grid: "
            "def launch(x, out, *, BLOCK): kernel[grid](x, out, BLOCK=BLOCK)"
        )
    for name, function in (("kernel", kernel), ("reference", reference)):
        if not callable(function):
            raise TenonError(f"The {name} must be a function, not {type(function).__name__}.")
    if not isinstance(proposer, Proposer | None):
        raise TenonError(f"The proposer must be a Proposer, not {type(proposer).__name__}.")
    if not isinstance(opted_in, bool):
        raise TenonError(f"run_generated_code must be True or False, not {opted_in!r}.")
    if isinstance(proposer, ChatProposer) and not opted_in:
        raise TenonError(
            "A ChatProposer sends your kernel's source to its endpoint, and the code that comes back runs "
            "with your rights, in no sandbox. To allow that, pass run_generated_code=True."
        )


def _check_limits(budget: float, trials: object, timeout: object, tolerance: object) -> None:
    check_budget(budget)
    if trials is not None and not (type(trials) is int and trials > 0):
        raise TenonError(f"The trials must be a whole number from 1 up, not {trials!r}.")
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= _MAX_TIMEOUT):
        raise TenonError(f"The timeout must be a number of seconds above 0, up to a day, not {timeout!r}.")
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < 1):
        raise TenonError(f"The tolerance must be a fraction from 0 up to but below 1, not {tolerance!r}.")
