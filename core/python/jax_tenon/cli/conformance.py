"""`tenon conformance`: checks a platform against the oracles."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any


def add_parser(subparsers: Any) -> None:
    summary = "check a platform against the StableHLO reference interpreter and NumPy"
    parser = subparsers.add_parser("conformance", help=summary, description=summary)
    parser.add_argument("platform", metavar="PLATFORM", help="a JAX platform, such as tenon_cpu")
    parser.add_argument("--seed", type=_seed, default=0, metavar="N", help="the first seed (default: 0)")
    fuzzer = parser.add_argument_group("random programs")
    fuzzer.add_argument("--fuzz", type=_positive, metavar="SECONDS", help="run the fuzzer instead of the kit")
    fuzzer.add_argument("--programs", type=_count, metavar="N", help="stop after this many programs")
    fuzzer.add_argument("--save", type=Path, metavar="DIR", help="write each failure's script here")
    parser.set_defaults(run=_run)


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def _count(text: str) -> int:
    return int(_positive(str(int(text))))


def _seed(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"{text} is negative")
    return int(text)


def _run(arguments: argparse.Namespace) -> int:
    from jax_tenon.conformance.fuzz.campaign import fuzz

    failures = fuzz(arguments.platform, arguments.fuzz, arguments.seed, arguments.programs, arguments.save)
    return 1 if failures else 0
