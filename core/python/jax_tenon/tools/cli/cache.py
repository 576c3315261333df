"""`tenon cache info|clear`."""

from __future__ import annotations

import argparse
from typing import Any


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("cache", help="show or empty the cache of compiled programs")
    parser.add_argument("action", choices=["info", "clear"])
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from jax_tenon.runtime import disk_cache

    status = disk_cache.status()
    if arguments.action == "clear":
        disk_cache.clear()
        print(f"Removed {status.entries} entries ({_mebibytes(status.bytes)}) from {status.folder}")
        return 0
    state = "off" if not status.enabled else f"not storing: {status.problem}" if status.problem else "on"
    print(f"Folder   {status.folder}")
    print(f"State    {state}")
    print(f"Entries  {status.entries}")
    print(f"Size     {_mebibytes(status.bytes)} of {_mebibytes(status.capacity)}")
    return 0


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"
