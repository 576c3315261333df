"""The report that a vendor publishes: the same facts as Markdown and as JSON."""

from __future__ import annotations

import datetime
import json
import os
import platform
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from jax_tenon.api.backend import BACKEND_GROUP
from jax_tenon.api.errors import TenonError
from jax_tenon.runtime.installed import load_any_backend
from jax_tenon.tools.conformance import report
from jax_tenon.tools.conformance.cases import MAKERS
from jax_tenon.tools.conformance.kit import Outcome, Verdict
from jax_tenon.tools.conformance.session import Session

_FORMAT = 1
_VERDICTS = [verdict.name.lower() for verdict in Verdict]


def write(session: Session, folder: Path) -> tuple[Path, Path]:
    facts = _facts(session)
    readable, exact = folder / "conformance.md", folder / "conformance.json"
    try:
        readable.write_text("\n".join(_markdown(facts, session)) + "\n", encoding="utf-8")
        exact.write_text(json.dumps(facts, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise TenonError(f"cannot write a report in {folder}: {error.strerror}") from None
    return readable, exact


def anonymous(text: str) -> str:
    """Without this machine's folders and its name."""
    with suppress(RuntimeError):  # a user with no home
        if (home := Path.home()) != home.parent:
            text = re.sub(re.escape(str(home)) + r"(?![\w.-])", "~", text)
    text = re.sub(r"""(?<![\w.)\]])~?(/[^\s/'":]+)+/""", ".../", text)
    for name in filter(None, (platform.node(), platform.node().partition(".")[0])):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "HOST", text)
    return text


def _facts(session: Session) -> dict[str, Any]:
    chosen, device = session.selection, session.device
    return {
        "format": _FORMAT,
        "subject": session.name,
        "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
        "passed": session.passed,
        "whole": chosen.is_whole and bool(session.outcomes),
        "selection": {
            "only": chosen.only,
            "operations": list(chosen.ops),
            "types": list(chosen.types),
            "sample": chosen.share,
            "seed": chosen.seed,
        },
        "notes": session.notes,
        "device": device
        and {
            "kind": anonymous(device.kind),
            "target": anonymous(device.target) or None,
            "memory_bytes": device.memory_bytes or None,
        },
        "simulated": _is_simulated(session) or None,  # the kit cannot know that a device is real
        "versions": _versions(session.name),
        "system": f"{platform.system()} {platform.machine()}",
        "driver": [
            {"check": x.name, "promise": x.promise, "result": x.standing.value, "detail": anonymous(x.detail)}
            for x in session.results
        ],
        "groups": _tallies(session.outcomes, (_group(x.case.op) for x in session.outcomes)),
        "operations": _tallies(session.outcomes, (x.case.op for x in session.outcomes)),
        "failures": [
            {
                "operation": case.op,
                "type": case.element,
                "case": str(case),
                "result": verdict.name.lower(),
                "detail": anonymous(detail),
            }
            for case, verdict, detail in session.outcomes
            if verdict is not Verdict.PASSED
        ],
    }


def _is_simulated(session: Session) -> bool:
    if session.device and re.search("simulat|emulat|stand-in", session.device.kind, re.IGNORECASE):
        return True
    if session.name.startswith("tenon_") and isinstance(session.subject, str):
        backend = load_any_backend(session.subject)
        return backend.simulated or os.environ.get("STANDIN_BACKEND") == backend.name
    return False


def _versions(name: str) -> dict[str, str]:
    entries = metadata.entry_points(group=BACKEND_GROUP)
    own = [entry.dist.name for entry in entries if entry.dist and f"tenon_{entry.name}" == name]
    packages = [*own, "jax-tenon", "jax", "jaxlib", "llvmlite", "numpy"]
    return {package: metadata.version(package) for package in packages} | {
        "python": platform.python_version()
    }


def _group(op: str) -> str:
    return MAKERS[op][1].__module__.rpartition(".")[2]


def _tallies(outcomes: Sequence[Outcome], keys: Iterable[str]) -> dict[str, dict[str, int]]:
    counts = Counter((key, x.verdict.name.lower()) for key, x in zip(keys, outcomes, strict=True))
    return {key: {verdict: counts[key, verdict] for verdict in _VERDICTS} for key, _ in sorted(counts)}


def _markdown(facts: dict[str, Any], session: Session) -> list[str]:
    device = facts["device"] or {"kind": "The driver did not describe one", "target": None}
    extent = "the whole kit" if facts["whole"] else "a part of the kit"
    lines = [f"# Conformance of {facts['subject']}", ""]
    lines += [
        f"**{'Passed' if facts['passed'] else 'Failed'}** {extent} on {facts['date']}.",
        *facts["notes"],
        "",
    ]
    about = {
        "Device": device["kind"],
        "Hardware": "None: a simulator or an emulator" if facts["simulated"] else "Not known to be simulated",
        "Target": device["target"] and f"`{device['target']}`",
        "What ran": _what_ran(session),
        "Versions": ", ".join(f"{package} {version}" for package, version in facts["versions"].items()),
        "System": facts["system"],
    }
    lines += _table(("", ""), ((name, value) for name, value in about.items() if value))
    if session.results:
        rows = (
            (
                x["check"],
                x["promise"],
                x["result"] + ("" if x["result"] in ("passed", "failed") else f". {x['detail']}"),
            )
            for x in facts["driver"]
        )
        lines += ["## Driver", "", report.driver_summary(session.results) + ".", ""]
        lines += _table(("Check", "Promise", "Result"), rows)
    if session.outcomes:
        lines += ["## Operations", "", report.summary(session.outcomes) + ".", ""]
        lines += _table(("Group", *_VERDICTS), ((name, *n.values()) for name, n in facts["groups"].items()))
        lines += _verbatim(report.table(session.outcomes))
    failures = [(x["check"], x["detail"]) for x in facts["driver"] if x["result"] == "failed"]
    failures += [(f"{x['result']}: {x['case']}", x["detail"]) for x in facts["failures"]]
    lines += ["## Failures", ""]
    for title, detail in failures:
        lines += _verbatim([title, *(f"    {line}" for line in detail.splitlines())])
    return lines if failures else [*lines, "None."]


def _what_ran(session: Session) -> str:
    chosen, parts = session.selection, ["The driver's checks."] if session.results else []
    if session.outcomes:
        share = "All cases" if chosen.share == 1 else f"A sample of {100 * chosen.share:g}% of the cases"
        ops, types = ", ".join(chosen.ops) or "every operation", ", ".join(chosen.types) or "every type"
        parts.append(f"{share} of {ops}, in {types}, with seed {chosen.seed}.")
    return " ".join(parts)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(" ".join(str(cell).replace("|", r"\|").split()) for cell in cells) + " |"

    return [line(header), "|" + "---|" * len(header), *map(line, rows), ""]


def _verbatim(lines: Sequence[str]) -> list[str]:
    return ["```text", *lines, "```", ""]
