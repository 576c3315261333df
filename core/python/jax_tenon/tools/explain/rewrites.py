"""What a forwarding backend made of the programs, for the terminal and the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from xml.etree.ElementTree import Element

from jax_tenon.runtime.forwarding import Finding, Rewritten
from jax_tenon.runtime.rewrite_watchers import WATCHERS
from jax_tenon.tools.explain.markup import tag

_MAX_LINES = 20


class Rewrites:
    def __init__(self) -> None:
        self.programs = 0
        self._findings: Counter[Finding] = Counter()

    def add(self, rewritten: Rewritten) -> None:
        self.programs += 1
        self._findings.update(rewritten.findings)

    def lines(self) -> Iterator[str]:
        if self.programs:
            yield f"tenon: {self._headline()}"
        for finding, count in self._ranked()[:_MAX_LINES]:
            repeats, origin = f" ({count} times)" * (count > 1), finding.origin and f", in {finding.origin}"
            yield f"  {_verdict(finding)}: {finding.subject}{repeats}{origin}"
            yield f"    {finding.reason}"
        if len(self._findings) > _MAX_LINES:
            yield f"  The page has {len(self._findings) - _MAX_LINES} more."

    def card(self) -> Element | None:
        if not self.programs:
            return None
        rows = (
            tag(
                "div.choice",
                tag(
                    "div",
                    tag("code", finding.subject),
                    tag(
                        "p.places",
                        tag("span.place", finding.origin),
                        tag("span.badge", f"{count} times") if count > 1 else None,
                    ),
                ),
                tag("p", tag("b", _verdict(finding)), f": {finding.reason}"),
            )
            for finding, count in self._ranked()
        )
        return tag("section.card", tag("h2", "Rewrites"), tag("p", self._headline()), rows)

    def _ranked(self) -> list[tuple[Finding, int]]:
        return sorted(self._findings.items(), key=lambda pair: not pair[0].rewritten)

    def _headline(self) -> str:
        if not self._findings:
            return "No pattern matched, so every program was forwarded unchanged."
        done = sum(count for finding, count in self._findings.items() if finding.rewritten)
        return f"{done:,} of {self._findings.total():,} candidates matched and were rewritten."


def _verdict(finding: Finding) -> str:
    return "Rewritten" if finding.rewritten else "Not rewritten"


@contextmanager
def watch_rewrites() -> Iterator[Rewrites]:
    rewrites = Rewrites()
    WATCHERS.append(rewrites.add)
    try:
        yield rewrites
    finally:
        WATCHERS.remove(rewrites.add)
