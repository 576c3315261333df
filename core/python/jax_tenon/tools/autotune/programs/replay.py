"""Runs a program's steps through the driver alone, for timing. Custom calls and collectives are left out."""

from __future__ import annotations

import atexit
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import byref
from typing import TypeAlias

import numpy as np

from jax_tenon.executable.program import Branch, Copy, Launch, Program, Repeat, Step, While
from jax_tenon.runtime.driver import ON_DEVICE, Device, Driver, Handle, launch_request
from jax_tenon.runtime.installed import load_backend

_Action: TypeAlias = Callable[[], None]

_MAX_OPEN_TRIPS = 1000  # synthetic inputs may never meet a loop's condition


@functools.cache
def open_device(backend: str, target: str) -> Device:
    device = Driver(load_backend(backend).driver_library()).open(target)
    atexit.register(device.close)
    return device


class Module:
    def __init__(self, device: Device, objects: Sequence[bytes]) -> None:
        self.device, self._handle = device, device.load(*objects)
        self.kernel = functools.cache(functools.partial(device.kernel, self._handle))

    def close(self) -> None:
        self.device.wait()
        self.device.unload(self._handle)


class Replay:
    """Takes an address for each slot. With `times_launches`, `seconds` sums each launch step's time."""

    def __init__(
        self,
        program: Program,
        module: Module,
        addresses: Sequence[Handle | None],
        times_launches: bool = False,
    ) -> None:
        self._program, self._module, self._device = program, module, module.device
        self._addresses, self._times_launches = addresses, times_launches
        self.seconds: dict[int, float] = defaultdict(float)
        self.submit = self._sequence(program.steps)

    def _sequence(self, steps: Sequence[Step]) -> _Action:
        actions = [action for step in steps if (action := self._action(step)) is not None]

        def run() -> None:
            for action in actions:
                action()

        return actions[0] if len(actions) == 1 else run

    def _action(self, step: Step) -> _Action | None:
        if isinstance(step, Launch):
            return self._launch(step)
        if isinstance(step, Copy) and step.source != step.target:
            to, source = (self._addresses[slot] or 0 for slot in (step.target, step.source))
            size = self._program.slots[step.source].size
            return functools.partial(self._device.copy, ON_DEVICE, to, source, size) if size else None
        if isinstance(step, Repeat):
            return functools.partial(_repeat, step.count, self._sequence(step.body))
        if isinstance(step, While):
            parts = self._sequence(step.condition), self._sequence(step.body)
            return functools.partial(self._while, step.predicate, *parts)
        if isinstance(step, Branch):
            branches = [self._sequence(branch) for branch in step.branches]
            return lambda: branches[min(self._fetch(step.selector, "uint32"), len(branches) - 1)]()
        return None

    def _launch(self, step: Launch) -> _Action:
        device, arguments = self._device, [self._addresses[slot] for slot in step.arguments]
        request = launch_request(self._module.kernel(step.kernel), arguments, step)
        launch = functools.partial(device.driver.call, "launch", device.stream, byref(request))

        def timed() -> None:
            start = time.perf_counter()
            launch()
            device.wait()
            self.seconds[id(step)] += time.perf_counter() - start

        return timed if self._times_launches else launch

    def _while(self, predicate: int, condition: _Action, body: _Action) -> None:
        for _ in range(_MAX_OPEN_TRIPS):
            condition()
            if not self._fetch(predicate, "uint8"):
                return
            body()

    def _fetch(self, slot: int, dtype: str) -> int:
        return int(self._device.get(self._addresses[slot] or 0, np.zeros(1, dtype))[0])


def _repeat(count: int, body: _Action) -> None:
    for _ in range(count):
        body()
