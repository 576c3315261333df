"""An isolated kernel: one kernel of a program, built and timed without the rest."""

from __future__ import annotations

import functools
import time
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_tenon.api.errors import TenonError
from jax_tenon.choices.options import Candidate, Choices, Chooser, choosing
from jax_tenon.choices.trial import Space
from jax_tenon.compiler.bufferize.steps import StepWriter
from jax_tenon.compiler.loops.block import Block
from jax_tenon.compiler.loops.expr import Array, Buffer
from jax_tenon.compiler.loops.tunable import Plan
from jax_tenon.compiler.targets.generator import CodeGenerator
from jax_tenon.compiler.transforms.library_calls.sites import PatternSite
from jax_tenon.executable.program import Program
from jax_tenon.runtime.driver import ON_DEVICE, Device, Handle
from jax_tenon.tools.autotune.programs.excerpt import Excerpt, Operand
from jax_tenon.tools.autotune.programs.patterns import PatternExcerpt
from jax_tenon.tools.autotune.programs.replay import Module, Replay, open_device
from jax_tenon.tools.autotune.programs.survey import Compilation, Job, as_it_ran
from jax_tenon.tools.autotune.programs.synthetic_inputs import (
    KINDS,
    has_enough_finite,
    index_uses,
    synthetic_array,
)
from jax_tenon.tools.autotune.subject import Contender, Subject

_GUARD = np.full(4096, 0xFF, np.uint8)  # NaNs, which spoil the result of a kernel that reads them
# A program's weights leave the caches between uses, so runs take turns among copies of them.
_MAX_COPIED_BYTES = 128 << 20
_MAX_COPIES = 128


class _Stages(Excerpt):
    def __init__(self, plan: Plan, compilation: Compilation) -> None:
        self._plan, self._arguments = plan, compilation.arguments
        written = {array for stage in plan.stages for array in stage.writes}
        reads = (array for stage in plan.stages for array in stage.reads if array not in written)
        self._arrays: list[Array] = list(dict.fromkeys([*reads, *plan.results]))

    def operands(self, kind: int) -> list[Operand]:
        uses = index_uses(self._plan.stages)
        return [
            Operand(
                synthetic_array(x.dtype, x.size, uses.get(x), kind, seed)
                if x.elements is None
                else x.elements.ravel(),
                x in self._plan.results,
                x in self._arguments,
            )
            for seed, x in enumerate(self._arrays)
        ]

    def program(self, generator: CodeGenerator, chooser: Chooser) -> tuple[Program, list[int]]:
        with choosing(chooser):
            items = list(self._plan.kernels())
        for array in {x for item in items for x in (*item.reads, *item.writes)}.union(self._arrays):
            array.buffer = Buffer(array.bytes)
        writer = StepWriter(generator)
        slots = [writer.slot(array.buffer) for array in self._arrays]
        steps = writer.steps(Block([], items, []))
        return Program("excerpt", writer.objects(), writer.slots(), (), (), steps), slots


def _excerpt(builder: object, compilation: Compilation) -> Excerpt:
    if isinstance(builder, PatternSite):
        return PatternExcerpt(builder, compilation.winners)
    assert isinstance(builder, Plan)
    return _Stages(builder, compilation)


class _Memory:
    """The operands on the device. All contenders share them, so that their addresses favour none."""

    def __init__(self, device: Device, operands: list[Operand], program_bytes: int) -> None:
        self._device, self._operands, self.held = device, operands, ExitStack()
        cold = sum(x.contents.nbytes for x in operands if x.is_argument)
        copies = max(1, min(min(program_bytes, _MAX_COPIED_BYTES) // cold, _MAX_COPIES)) if cold else 1
        self._pristine = [self._hold(x) if x.is_result else None for x in operands]
        first = [self._hold(x) for x in operands]
        others = (
            [self._hold(x) if x.is_argument else at for x, at in zip(operands, first, strict=True)]
            for _ in range(copies - 1)
        )
        self.sets, self.turn = [first, *others], 0

    def reset(self) -> None:
        for operand, pristine, memory in zip(self._operands, self._pristine, self.sets[0], strict=True):
            if pristine is not None and operand.contents.nbytes:
                self._device.copy(ON_DEVICE, memory, pristine, operand.contents.nbytes)

    def results(self) -> list[NDArray[Any]]:
        pairs = [(x.contents, at) for x, at in zip(self._operands, self.sets[0], strict=True) if x.is_result]
        if any((self._device.get(at + like.nbytes, _GUARD) != _GUARD).any() for like, at in pairs):
            raise TenonError("it writes past the end of a result")
        return [self._device.get(at, like) for like, at in pairs if like.size]

    def _hold(self, operand: Operand) -> Handle:
        guarded = np.concatenate([np.ascontiguousarray(operand.contents).view(np.uint8), _GUARD])
        return self.held.enter_context(self._device.holding(guarded))


class _Built(Contender):
    def __init__(
        self,
        device: Device,
        memory: _Memory,
        program: Program,
        slots: list[int],
        choices: Choices,
        code: Hashable,
    ) -> None:
        self._device, self._memory, self._choices, self._held = device, memory, choices, ExitStack()
        self.code = code
        module = Module(device, program.objects)
        self._held.callback(module.close)
        own = {
            number: self._held.enter_context(device.holding(_contents(slot.size, slot.constant)))
            for number, slot in enumerate(program.slots)
            if number not in slots and slot.size
        }
        tables = ({**own, **dict(zip(slots, addresses, strict=True))} for addresses in memory.sets)
        self._replays = [Replay(program, module, list(map(x.get, range(len(program.slots))))) for x in tables]

    def results(self) -> Sequence[NDArray[Any]]:
        self._memory.reset()
        self._replays[0].submit()
        return self._memory.results()

    def time(self, runs: int) -> float:
        memory, start = self._memory, time.perf_counter()
        for turn in range(memory.turn, memory.turn + runs):
            self._replays[turn % len(self._replays)].submit()
        self._device.wait()
        memory.turn += runs
        return time.perf_counter() - start

    def choices(self) -> tuple[Space, Candidate]:
        return self._choices.space, self._choices.defaults

    def close(self) -> None:
        self._device.wait()
        self._held.close()


def _contents(size: int, constant: bytes | None) -> NDArray[np.uint8]:
    return np.full(size, 0xFF, np.uint8) if constant is None else np.frombuffer(constant, np.uint8)


@dataclass
class IsolatedKernel(Subject):
    job: Job
    name: str
    _memory: _Memory | None = field(default=None, repr=False)

    @functools.cached_property
    def _excerpt(self) -> Excerpt:
        compilation = as_it_ran(self.job)
        return _excerpt(compilation.builders[self.name], compilation)

    @property
    def _device(self) -> Device:
        return open_device(self.job.recipe.backend, self.job.recipe.target)

    def expected(self) -> Sequence[NDArray[Any]]:
        program = as_it_ran(self.job).program
        program_bytes = sum(program.slots[parameter.slot].size for parameter in program.parameters)
        for kind in KINDS:
            self._memory = _Memory(self._device, self._excerpt.operands(kind), program_bytes)
            if has_enough_finite(results := super().expected()):
                return results
            self.close()
        raise TenonError("its results on synthetic inputs are not numbers, so no candidate could be checked")

    def build(self, candidate: Candidate) -> Contender:
        assert self._memory is not None
        choices = Choices(candidate)
        program, slots = self._excerpt.program(self.job.generator(), Chooser(self.name, choices))
        return _Built(self._device, self._memory, program, slots, choices, self._excerpt.code(program))

    def fault(self, actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> str | None:
        return self._excerpt.fault(actual, expected)

    def close(self) -> None:
        if self._memory is not None:
            self._memory.held.close()

    def applied(self, candidate: Candidate) -> Candidate:
        """The candidate without the settings that have no effect on this kernel."""
        choices = Choices(candidate)
        self._excerpt.program(self.job.generator(), Chooser(self.name, choices))
        return choices.applied
