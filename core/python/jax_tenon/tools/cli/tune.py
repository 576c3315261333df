"""`tenon tune`: searches for faster kernels for a script, and carries the records between machines."""

from __future__ import annotations

import argparse
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from jax_tenon.api.errors import TenonError

_WATCH = "from jax_tenon.tools.autotune.programs.watching import main; main()"
_INTERRUPTED = 128 + signal.SIGINT


def add_parser(subparsers: Any) -> None:
    summary = "run a script, and search for faster schedules for its hottest kernels"
    parser = subparsers.add_parser(
        "tune",
        help=summary,
        description=summary,
        usage="%(prog)s [--budget SECONDS] SCRIPT [ARGS...]\n       %(prog)s --export FILE | --import FILE",
        epilog="Ctrl-C ends the script, or the search, early. What was found by then is kept.",
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--budget", type=float, default=60, metavar="SECONDS", help="after the script; default: 60"
    )
    action.add_argument("--export", type=Path, metavar="FILE", help="write all records to one file")
    action.add_argument("--import", type=Path, metavar="FILE", dest="merge", help="add the records in a file")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a file, then its arguments"
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    command = options.command[options.command[:1] == ["--"] :]
    if bool(command) == bool(options.export or options.merge):
        raise TenonError("tune needs either a Python script, or --export or --import with a file")
    if command:
        return _tune(command, options.budget)
    from jax_tenon.tools.autotune.exchange import export_records, import_records

    if options.export:
        tally = export_records(options.export)
        damaged = f" {tally.passed_over} damaged files were left out." * bool(tally.passed_over)
        print(f"Wrote {tally.records} records, with {tally.winners} winners.{damaged}", file=sys.stderr)
    else:
        tally = import_records(options.merge)
        slower = f" {tally.passed_over} have failed or been beaten here." * bool(tally.passed_over)
        print(f"Read {tally.records} records, and took {tally.winners} new winners.{slower}", file=sys.stderr)
    return 0


def _tune(command: list[str], budget: float) -> int:
    from jax_tenon.tools.autotune.programs.campaign import check_ready, tune_watched
    from jax_tenon.tools.autotune.programs.forwarded_campaign import tune_forwarded

    try:
        Path(command[0]).read_bytes()
    except OSError as error:
        raise TenonError(f"cannot read {command[0]}: {error.strerror}") from None
    check_ready(budget)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "watched")
        status = _run_script([sys.executable, "-c", _WATCH, str(output), *command])
        if status not in (0, _INTERRUPTED) or not output.exists():
            ending = f"failed with status {status}" if status else "ended Python abruptly"
            print(f"tenon: the script {ending}, so nothing was tuned", file=sys.stderr)
            return 128 - status if status < 0 else status or 1
        watched, forwarded, settings = pickle.loads(output.read_bytes())
    os.environ.update(settings)
    check_ready(budget)
    if forwarded.programs:
        report = tune_forwarded(forwarded, budget, shows_progress=True)
    else:
        report = tune_watched(watched, budget, shows_progress=True)
    print(report)
    return _INTERRUPTED if report.interrupted else 0


def _run_script(command: list[str]) -> int:
    """The terminal gives Ctrl-C to the script, which is how a long one is cut short."""
    with subprocess.Popen(command) as process:
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            return process.wait()
        finally:
            signal.signal(signal.SIGINT, handler)
