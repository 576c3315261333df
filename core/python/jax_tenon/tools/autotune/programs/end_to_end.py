"""The end-to-end check: times winners inside their program, where cache effects may undo a gain."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jax_tenon.choices.options import Candidate
from jax_tenon.compiler.graph.types import BY_NAME
from jax_tenon.executable.format import encode
from jax_tenon.runtime.driver import Device, Handle
from jax_tenon.runtime.inspection import MemoryPlan, memory_plan
from jax_tenon.tools.autotune import measurement
from jax_tenon.tools.autotune.programs.replay import Module, Replay, open_device
from jax_tenon.tools.autotune.programs.survey import Compilation, Job, as_it_ran
from jax_tenon.tools.autotune.programs.synthetic_inputs import synthetic_array

_Times: TypeAlias = dict[str | None, float]  # of one run, by kernel. None is the whole.

_MIN_ROUNDS, _MAX_ROUNDS = 6, 200
_MARGIN = 0.01


def check_end_to_end(
    job: Job, winners: Mapping[str, Candidate], seconds: float
) -> dict[str, tuple[float, float]]:
    """The winners that hold, each with its seconds in one run of the program, before and after."""
    measurement.end()
    old = as_it_ran(job)
    rounds = _rounds(job, old, Compilation(job, winners), seconds / 2)
    times = {name: _before_and_after(rounds, name) for name in winners}
    kept = {
        name: (before, after) for name, (before, after) in times.items() if after <= before * (1 - _MARGIN)
    }
    if not kept:
        return {}
    # Choosing by those times biases them, so the whole program is timed again.
    rounds = _rounds(job, old, Compilation(job, {name: winners[name] for name in kept}), seconds / 2)
    before, after = _before_and_after(rounds, None)
    return {name: _before_and_after(rounds, name) for name in kept} if after < before else {}


def _before_and_after(rounds: list[tuple[_Times, _Times]], name: str | None) -> tuple[float, float]:
    pairs = [(old[name], new[name]) for old, new in rounds if old[name]]
    if not pairs:  # synthetic inputs did not lead to it
        return 0.0, 0.0
    before = statistics.median(old for old, _ in pairs)
    return before, before * statistics.median(new / old for old, new in pairs)


def _rounds(job: Job, old: Compilation, new: Compilation, seconds: float) -> list[tuple[_Times, _Times]]:
    device = open_device(job.recipe.backend, job.recipe.target)
    with ExitStack() as held:
        pair = _ProgramPair(device, held, old, new)
        rounds: list[tuple[_Times, _Times]] = []
        for side in (0, 1):
            pair.run(side)
        spent = 0.0
        while len(rounds) < _MIN_ROUNDS or (spent < seconds and len(rounds) < _MAX_ROUNDS):
            times = {side: pair.run(side) for side in ((0, 1), (1, 0))[len(rounds) % 2]}
            rounds.append((times[0], times[1]))
            spent += times[0][None] + times[1][None]
        return rounds


class _ProgramPair:
    """Two forms of a program, on the same arguments and in the same arena."""

    def __init__(self, device: Device, held: ExitStack, *forms: Compilation) -> None:
        self._device, self._held = device, held
        program, plans = forms[0].program, [memory_plan(encode(form.program)) for form in forms]
        self._arena = self._zeros(max(plan.arena_bytes for plan in plans))
        self._arguments = []
        for number, parameter in enumerate(program.parameters):
            dtype, use = BY_NAME[parameter.type.element], forms[0].argument_uses.get(number)
            size = program.slots[parameter.slot].size
            self._arguments.append(
                self._hold(synthetic_array(dtype, size // dtype.size, use, 0, number)) if size else None
            )
        self._outputs = [self._zeros(program.slots[output.slot].size) for output in program.outputs]
        self._replays = [self._replay(form, plan) for form, plan in zip(forms, plans, strict=True)]
        self._shares = [{step: form.shares(step) for step in form.launched} for form in forms]

    def run(self, side: int) -> _Times:
        replay, times = self._replays[side], defaultdict[str | None, float](float)
        replay.seconds.clear()
        start = time.perf_counter()
        replay.submit()
        self._device.wait()
        times[None] = time.perf_counter() - start
        for step, seconds in replay.seconds.items():
            for name, share in self._shares[side].get(step, {}).items():
                times[name] += share * seconds
        return times

    def _replay(self, form: Compilation, plan: MemoryPlan) -> Replay:
        program = form.program
        places: dict[int, Handle | None] = {x.slot: (self._arena or 0) + x.offset for x in plan.temporaries}
        places |= {output.slot: at for output, at in zip(program.outputs, self._outputs, strict=True)}
        places |= {given.slot: at for given, at in zip(program.parameters, self._arguments, strict=True)}
        for number, slot in enumerate(program.slots):
            if slot.constant:
                places[number] = self._hold(np.frombuffer(slot.constant, np.uint8))
        module = Module(self._device, program.objects)
        self._held.callback(module.close)
        return Replay(program, module, list(map(places.get, range(len(program.slots)))), times_launches=True)

    def _zeros(self, size: int) -> Handle | None:
        return self._hold(np.zeros(size, np.uint8)) if size else None

    def _hold(self, contents: NDArray[Any]) -> Handle:
        return self._held.enter_context(self._device.holding(contents))
