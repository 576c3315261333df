"""An executable's steps and slots as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from jax_tenon.executable.program import Branch, Copy, CustomCall, Launch, Repeat, Slot, Step


def format_steps(steps: Sequence[Step], slots: Sequence[Slot]) -> str:
    declarations = (f"s{i}: {slot.size} bytes  # {slot.label}" for i, slot in enumerate(slots))
    return "\n".join([*declarations, *_lines(steps, "")])


def _listed(slots: Iterable[int]) -> str:
    return ", ".join(f"s{slot}" for slot in slots)


def _lines(steps: Sequence[Step], indent: str) -> Iterator[str]:
    inner = indent + "  "
    for step in steps:
        if isinstance(step, Launch):
            call = f"launch {step.kernel}({_listed(step.arguments)})"
            label = step.label and f"  # {step.label}"
            yield f"{indent}{call} grid {list(step.grid)} block {list(step.block)}{label}"
        elif isinstance(step, Copy):
            yield f"{indent}copy s{step.source} to s{step.target}"
        elif isinstance(step, CustomCall):
            operands, results = (_listed(slot for _, slot in x) for x in (step.operands, step.results))
            yield f"{indent}{results or '()'} = call {step.target}({operands})"
        elif isinstance(step, Repeat):
            yield f"{indent}repeat {step.count}:"
            yield from _lines(step.body, inner)
        elif isinstance(step, Branch):
            for number, branch in enumerate(step.branches):
                yield f"{indent}case {number} of s{step.selector}:"
                yield from _lines(branch, inner)
        else:
            yield f"{indent}loop:"
            yield from _lines(step.condition, inner)
            yield f"{inner}break unless s{step.predicate}"
            yield from _lines(step.body, inner)
