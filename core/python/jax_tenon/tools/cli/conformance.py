"""`tenon conformance`: checks a platform against the oracles."""

from __future__ import annotations

import argparse
import math
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from jax_tenon.api.errors import TenonError


def add_parser(subparsers: Any) -> None:
    summary = "check a backend's driver, and its answers against the StableHLO interpreter and NumPy"
    parser = subparsers.add_parser("conformance", help=summary, description=summary)
    parser.add_argument(
        "platform",
        metavar="PLATFORM",
        help="a JAX platform, such as tenon_cpu, or the path of a driver library",
    )
    parser.add_argument(
        "--seed", type=_seed, default=0, metavar="N", help="of the kit's data, or of the first program"
    )
    parser.add_argument("--save", type=Path, metavar="DIR", help="write each failure to a file here")
    kit = parser.add_argument_group("the kit")
    kit.add_argument("--only", choices=("driver", "operations"), help="run this half of the kit")
    kit.add_argument(
        "--report", type=Path, metavar="DIR", help="write conformance.md and conformance.json here"
    )
    kit.add_argument("--op", type=_names, action="extend", default=[], help="only these, as in add,while")
    kit.add_argument("--type", type=_names, action="extend", default=[], help="only these, as in i4,bf16")
    kit.add_argument("--sample", type=_share, metavar="SHARE", help="only this share of the cases, as in 0.1")
    fuzzer = parser.add_argument_group("random programs")
    fuzzer.add_argument("--fuzz", type=_positive, metavar="SECONDS", help="run the fuzzer instead of the kit")
    fuzzer.add_argument("--programs", type=_count, metavar="N", help="stop after this many programs")
    fuzzer.add_argument(
        "--accuracy", action="store_true", help="check the rounding error of long reductions instead"
    )
    fuzzer.add_argument(
        "--max-terms", type=_terms, metavar="N", help="of one reduction, with --accuracy (default: 2^26)"
    )
    parser.set_defaults(run=_run)


def _checked(convert: Callable[[str], float], suits: Callable[[float], bool], wanted: str) -> Any:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if suits(value := convert(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


_positive = _checked(float, lambda x: 0 < x < math.inf, "a positive number")
_share = _checked(float, lambda x: 0 < x <= 1, "a number above 0 and up to 1")
_count = _checked(int, lambda x: x > 0, "a positive integer")
_terms = _checked(int, lambda x: 32 <= x <= 1 << 26, "an integer from 32 to 67108864")
_seed = _checked(int, lambda x: x >= 0, "an integer from 0 up")


def _names(text: str) -> list[str]:
    return text.split(",")


def _run(arguments: argparse.Namespace) -> int:
    narrowed = arguments.op or arguments.type or arguments.sample
    if arguments.fuzz and (narrowed or arguments.only or arguments.report):
        raise TenonError(
            "--op, --type, --sample, --only and --report are the kit's, so they do not go with --fuzz"
        )
    if arguments.programs and not arguments.fuzz:
        raise TenonError("--programs needs --fuzz")
    if arguments.accuracy and not arguments.fuzz:
        raise TenonError("--accuracy needs --fuzz")
    if arguments.max_terms and not arguments.accuracy:
        raise TenonError("--max-terms needs --accuracy")
    if _is_library(arguments.platform):
        if not Path(arguments.platform).is_file():
            raise TenonError(f"there is no driver library at {arguments.platform}")
        if narrowed or arguments.fuzz or arguments.only == "operations":
            raise TenonError("a driver library alone runs no operations. Name its backend's platform instead")
    if narrowed and arguments.only == "driver":
        raise TenonError("--op, --type and --sample choose operations, so they do not go with --only driver")
    for folder, purpose in ((arguments.save, "save failures"), (arguments.report, "write a report")):
        if folder is not None:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise TenonError(f"cannot {purpose} in {folder}: {error.strerror}") from None
    return _run_fuzzer(arguments) if arguments.fuzz else _run_kit(arguments)


def _is_library(subject: str) -> bool:
    return "/" in subject or ".so" in subject


def _run_fuzzer(arguments: argparse.Namespace) -> int:
    from jax_tenon.tools.conformance.fuzz.accuracy.generator import MAX_TERMS
    from jax_tenon.tools.conformance.fuzz.accuracy.mode import AccuracyMode
    from jax_tenon.tools.conformance.fuzz.campaign import fuzz
    from jax_tenon.tools.conformance.fuzz.exact import ExactMode

    mode = AccuracyMode(arguments.max_terms or MAX_TERMS) if arguments.accuracy else ExactMode()
    failures = fuzz(
        mode, arguments.platform, arguments.fuzz, arguments.seed, arguments.programs, arguments.save
    )
    return 1 if failures else 0


def _run_kit(arguments: argparse.Namespace) -> int:
    from jax_tenon.tools.conformance import publication, report
    from jax_tenon.tools.conformance.session import Selection, Session

    subject = Path(arguments.platform).resolve() if _is_library(arguments.platform) else arguments.platform
    only = "driver" if isinstance(subject, Path) else arguments.only
    session = Session(
        subject, Selection(only, arguments.op, arguments.type, arguments.sample or 1, arguments.seed)
    )
    session.run()
    if arguments.save is not None:
        report.save_failures(session.outcomes, arguments.save)
    if arguments.report is not None:
        print("Wrote", " and ".join(map(str, publication.write(session, arguments.report))))
    return 0 if session.passed else 1
