"""Finds the subcommands and runs one.

A subcommand's `add_parser(subparsers)` adds its parser and sets the default `run`, a function from the parsed
arguments to the exit status. All subcommands are imported at every start, so they import JAX only in `run`.
"""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import select
import signal
import sys
from collections.abc import Sequence

from jax_tenon.api.errors import TenonError
from jax_tenon.tools import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tenon", description="Tools for Tenon's JAX backends.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(cli.__path__):
        if module.name != "main" and not module.name.startswith("_"):
            importlib.import_module(f"{cli.__name__}.{module.name}").add_parser(subparsers)
    arguments = parser.parse_args(argv)
    try:
        status = int(arguments.run(arguments) or 0)
        sys.stdout.flush()
        return status
    except TenonError as error:
        print(f"tenon: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        if not _reader_has_left():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return 128 + signal.SIGPIPE


def _reader_has_left() -> bool:
    """Whether the broken pipe is standard output, as after `| head`, and not one to a child process."""
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    return bool(poll.poll(0))


if __name__ == "__main__":
    sys.exit(main())
