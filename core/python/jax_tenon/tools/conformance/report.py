"""Prints the kit's results."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from jax_tenon.tools.conformance.driver_checks.runner import Result, Standing
from jax_tenon.tools.conformance.elements import ELEMENTS
from jax_tenon.tools.conformance.kit import Outcome, Verdict

_DETAILS_PER_OP = 3


def driver_lines(results: Sequence[Result]) -> list[str]:
    width = max(len(x.name) for x in results)
    lines = [f"{x.name:{width}}  {x.standing:7}  {'' if x.failed else x.detail}".rstrip() for x in results]
    for x in results:
        if x.failed:
            lines += ["", f"failed: {x.name}", textwrap.indent(x.explanation, "    ")]
    return [*lines, "", driver_summary(results)]


def driver_summary(results: Sequence[Result]) -> str:
    counts = Counter(x.standing for x in results)
    return f"{len(results)} driver checks: " + ", ".join(f"{counts[x]} {x}" for x in Standing if counts[x])


def table(outcomes: Sequence[Outcome]) -> list[str]:
    """A cell has the worst verdict of its cases. The names of the types read downwards."""
    ranked = sorted(outcomes, key=lambda x: list(Verdict).index(x.verdict))
    marks = {(x.case.op, x.case.element): x.verdict.value for x in ranked}
    ops = dict.fromkeys(x.case.op for x in outcomes)
    columns = [name for name in ELEMENTS if any((op, name) in marks for op in ops)]
    width, height = max(map(len, ops)), max(map(len, columns))
    rows = [("", [name.rjust(height)[i] for name in columns]) for i in range(height)]
    rows += [(op, [marks.get((op, name), " ") for name in columns]) for op in ops]
    legend = "   ".join(f"{verdict.value} {verdict.name.lower()}" for verdict in Verdict)
    return [*(f"{label:{width}}  {' '.join(cells)}".rstrip() for label, cells in rows), "", legend]


def failures(outcomes: Sequence[Outcome]) -> list[str]:
    lines = []
    seen: Counter[str] = Counter()
    for case, verdict, detail in outcomes:
        if verdict is not Verdict.PASSED:
            seen[case.op] += 1
            if seen[case.op] <= _DETAILS_PER_OP:
                lines += [
                    f"{verdict.name.lower()}: {case}",
                    *(f"    {x[:300]}" for x in detail.splitlines()[:3]),
                ]
    return lines + [
        f"{op}: {n - _DETAILS_PER_OP} more failed" for op, n in seen.items() if n > _DETAILS_PER_OP
    ]


def summary(outcomes: Sequence[Outcome]) -> str:
    counts = Counter(x.verdict for x in outcomes)
    return f"{len(outcomes)} cases: " + ", ".join(
        f"{counts[x]} {x.name.lower()}" for x in Verdict if counts[x]
    )


def save_failures(outcomes: Sequence[Outcome], folder: Path) -> None:
    for number, (case, verdict, detail) in enumerate(x for x in outcomes if x.verdict is not Verdict.PASSED):
        notes = [
            f"{verdict.name.lower()}: {detail}",
            *(f"%a{i} = {x.tolist()}" for i, x in enumerate(case.operands)),
        ]
        comment = "".join(f"// {line}\n" for note in notes for line in note.splitlines())
        (folder / f"{case.op}_{case.element}_{number}.mlir").write_text(comment + case.function("main"))
