"""Gives a cached program the op names of another that differs only in its names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from jax_tenon.executable.format import decode, encode
from jax_tenon.executable.program import Branch, Copy, Repeat, Step, While


class _AmbiguousError(Exception):
    pass


def renamed(program: bytes, old_names: Sequence[str], new_names: Sequence[str]) -> bytes | None:
    """The names are those of the same operations. None if some label could become either of two."""
    if old_names == new_names:
        return program
    decoded = decode(program)
    try:
        return encode(replace(decoded, steps=_Renamer(old_names, new_names).steps(decoded.steps)))
    except _AmbiguousError:
        return None


class _Renamer:
    def __init__(self, old_names: Sequence[str], new_names: Sequence[str]) -> None:
        self._names: dict[str, set[str]] = defaultdict(set)
        for old, new in zip(old_names, new_names, strict=True):
            self._names[old].add(new)
        # An operation that had no name left no trace in the labels to put one at.
        if self._names.pop("", {""}) != {""}:
            raise _AmbiguousError
        self._labels = {"": ""}

    def steps(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        return tuple(map(self._step, steps))

    def _step(self, step: Step) -> Step:
        if isinstance(step, Copy):
            return step
        if isinstance(step, Repeat):
            return replace(step, body=self.steps(step.body))
        if isinstance(step, While):
            return replace(step, condition=self.steps(step.condition), body=self.steps(step.body))
        if isinstance(step, Branch):
            return replace(step, branches=tuple(map(self.steps, step.branches)))
        if step.label not in self._labels:
            self._labels[step.label] = self._label(step.label)
        return replace(step, label=self._labels[step.label])

    def _label(self, label: str) -> str:
        """A label joins the names of calls and of an operation with "/", which names also contain."""
        parts = label.split("/")
        readings = [{""}]  # of the first 0, 1, 2... parts
        for end in range(1, len(parts) + 1):
            found = {
                "/".join(filter(None, (before, name)))
                for start in range(end)
                for name in self._names.get("/".join(parts[start:end]), ())
                for before in readings[start]
            }
            if len(found) > 1:
                raise _AmbiguousError
            readings.append(found)
        if not readings[-1]:
            raise _AmbiguousError
        return readings[-1].pop()
