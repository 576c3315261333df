"""Makes a failing program short."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeAlias

from jax_tenon.tools.conformance.fuzz.program import VARIABLE, Block, Program, Step

Edit: TypeAlias = Callable[[Program], None]


def shrink(program: Program, still_fails: Callable[[Program], bool]) -> Program:
    """Tries edits until none keeps the failure. Every edit leaves less, so this ends."""
    # One step alone compiles quickly, and is often enough.
    for step in [step for block in program.body.walk() for step in block.steps if not step.blocks]:
        if still_fails(alone := _edited(program, partial(_isolate, step))):
            program = alone
            break
    tried, skipped = {program.source()}, 0
    while True:
        edits = list(_edits(program))
        # Going on from the last success spares trying again, first, all that has just failed.
        for number in [*range(skipped, len(edits)), *range(min(skipped, len(edits)))]:
            candidate = _edited(program, edits[number])
            if _size(candidate) < _size(program) and (source := candidate.source()) not in tried:
                tried.add(source)
                if still_fails(candidate):
                    program, skipped = candidate, number
                    break
        else:
            return program


def _edited(program: Program, edit: Edit) -> Program:
    candidate = copy.deepcopy(program)
    edit(candidate)
    candidate.prune()
    return candidate


def _size(program: Program) -> tuple[int, ...]:
    carries = sum(len(step.carries) for block in program.body.walk() for step in block.steps)
    flags = sum(name in program.inputs for name in (*program.donated, *program.constants))
    return program.step_count, carries, len(program.body.results), flags


def _edits(program: Program) -> Iterator[Edit]:
    results, steps = program.body.results, [step for block in program.body.walk() for step in block.steps]
    for name in [name for step in program.body.steps for name in step.defined]:
        yield partial(_return, [name])
    for i in range(len(results) if len(results) > 1 else 0):
        yield partial(_return, results[:i] + results[i + 1 :])
    yield lambda p: p.donated.clear()
    yield lambda p: p.constants.clear()
    for step in reversed(steps):
        for name in step.defined:
            yield partial(_make_input, name)
            for operand in dict.fromkeys(VARIABLE.findall(step.expression) + step.carries):
                if program.types[operand] == program.types[name] and not _is_widened(operand, program):
                    yield partial(_rename, {name: operand})
        for name in step.finals:
            yield partial(_drop_carry, name)


def _is_widened(name: str, program: Program) -> bool:
    """JAX chooses the type of a `fori_loop`'s counter, so the conversion of one must stay."""
    return any(f"({name}, state)" in block.signature for block in program.body.walk())


def _return(results: list[str], program: Program) -> None:
    program.body.results = results


def _isolate(step: Step, program: Program) -> None:
    program.body.steps, program.body.results = [copy.deepcopy(step)], step.defined
    for name in dict.fromkeys(VARIABLE.findall(step.expression)):
        if name not in program.inputs:
            _make_input(name, program)


def _make_input(name: str, program: Program) -> None:
    fresh = f"v{max(int(x[1:]) for x in program.types) + 1}"
    dtype, shape = program.types[fresh] = program.types[name]
    low, high = (0, 1) if dtype == "i1" else (0, 5) if dtype[0] == "u" else (-3, 3)
    program.inputs[fresh] = f"whole({dtype}, {shape}, {low}, {high}, seed={fresh[1:]})"
    _rename({name: fresh}, program)


def _rename(names: Mapping[str, str], program: Program) -> None:
    """Changes the uses of variables, and not their definitions."""

    def renamed(text: str) -> str:
        return VARIABLE.sub(lambda match: names.get(match[0], match[0]), text)

    for block in program.body.walk():
        block.results, block.returned = [*map(renamed, block.results)], renamed(block.returned)
        for step in block.steps:
            step.carries, step.expression = [*map(renamed, step.carries)], renamed(step.expression)


def _drop_carry(final: str, program: Program) -> None:
    step: Step = next(x for block in program.body.walk() for x in block.steps if final in x.finals)
    position = step.finals.index(final)
    first, names = step.carries.pop(position), [step.finals.pop(position)]
    block: Block
    for block in step.blocks:
        names.append(block.parameters.pop(position))
        del block.results[position : position + 1]
    _rename(dict.fromkeys(names, first), program)
