"""Compiles a kernel that is written in FlyDSL. FlyDSL is loaded only in a child process."""

from __future__ import annotations

import atexit
import hashlib
import os
import threading
from dataclasses import dataclass
from functools import cache, lru_cache

from jax_tenon import TenonError
from jax_tenon.codegen import Declined, LibraryKernel
from jax_tenon.tuning import Worker
from jax_tenon_rocm import code_object
from jax_tenon_rocm.chips import Chip
from jax_tenon_rocm.flydsl_installation import flydsl_version
from jax_tenon_rocm.flydsl_kernels.offline import LINKER, compile_source
from jax_tenon_rocm.link import link

VERSION = "0.5.0"  # `offline` uses names that FlyDSL does not promise to keep

_END_BYTES = 4  # an s_endpgm
_lock = threading.Lock()


@dataclass(frozen=True)
class Source:
    """`function`, as "module:name", writes the kernel. It gets `arguments`, and then pointers to bytes."""

    name: str
    function: str
    arguments: tuple[object, ...]  # hashable, and told apart by their `repr`
    pointers: int
    threads: int
    waves_per_simd: int = 0  # the least that the registers must leave room for


@cache
def obstacle() -> str | None:
    """Why FlyDSL cannot be used."""
    version = flydsl_version()
    if not version:
        return "FlyDSL is not installed"
    return None if version == VERSION else f"FlyDSL {VERSION} is needed, and {version} is installed"


def build(source: Source, chip: Chip, grid: tuple[int, int, int], reason: str) -> LibraryKernel | Declined:
    """Declines a kernel that the chip has no room for. Raises `TenonError` if the build fails."""
    if missing := obstacle():
        return Declined(missing)
    if not os.access(LINKER, os.X_OK):
        raise TenonError(f"{LINKER} is not executable. Install jax-tenon-rocm again, or run chmod +x on it")
    digest = hashlib.sha256(repr((source, chip.name)).encode()).hexdigest()[:16]
    symbol = f"flydsl_{source.name}_{digest}"
    code = _compile(source, symbol, chip.name)
    facts = code_object.kernels(code).get(symbol)
    if facts is None or facts.code_bytes <= _END_BYTES:
        raise TenonError(f"FlyDSL made an empty kernel from {source.function}")
    if misfit := facts.misfit(chip):
        return Declined(misfit)
    if facts.spills:
        return Declined(f"the kernel spills {facts.spills} registers to other registers")
    return LibraryKernel(code, symbol, grid, (source.threads, 1, 1), reason=reason)


@lru_cache(maxsize=256)
def _compile(source: Source, symbol: str, chip_name: str) -> bytes:
    with _lock:
        relocatable = _worker(os.getpid()).call(compile_source, source, symbol, chip_name)
    return link(relocatable)


@cache
def _worker(process: int) -> Worker:
    """One for each process, since a fork must not talk to its parent's."""
    worker = Worker()
    atexit.register(lambda: worker.stop() if os.getpid() == process else None)
    return worker
