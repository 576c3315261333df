"""Finds AITER and Triton without importing them: AITER would import PyTorch."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from jax_tenon import TenonError


@dataclass(frozen=True)
class Installation:
    package: Path  # the folder `aiter`
    binaries: Path  # the folder `hsa`, with a folder for each chip

    @property
    def grouped_source(self) -> Path | None:
        """AITER sorts its Triton kernels into subfolders from time to time."""
        kernels = self.package / "ops/triton/_triton_kernels"
        return next(itertools.chain(kernels.glob("gmm.py"), sorted(kernels.glob("*/gmm.py"))), None)

    def files(self) -> list[Path]:
        """Those that can end up in a program, or decide what does."""
        utils = self.package / "ops/triton/utils"
        sources = filter(None, [self.grouped_source, *utils.glob("*.py"), *utils.glob("_triton/*.py")])
        assembled = (path for kind in ("bf16", "f4") for path in self.binaries.glob(f"*/{kind}gemm/*"))
        return sorted([*sources, *assembled])


def find_installation() -> Installation | None:
    setting = os.environ.get("TENON_AITER", "")
    if setting == "off":
        return None
    if not setting:
        package = _package("aiter")
        return _around(package) if package else None  # other projects have this name too
    folder = Path(os.path.abspath(setting))
    found = _around(folder / "aiter") or _around(folder)
    if found is None:
        raise TenonError(
            f"TENON_AITER must be 'off', or a folder that holds aiter/ and either hsa/ or aiter_meta/hsa/, "
            f"not {setting!r}."
        )
    return found


def find_triton() -> Path | None:
    """By import name, since several wheels provide it."""
    return _package("triton")


def stamp(files: Iterable[Path]) -> str:
    """Changes when one of the files does. None is read."""
    digest = hashlib.sha256()
    for path in files:
        with contextlib.suppress(OSError):
            status = path.stat()
            digest.update(repr((path, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def _package(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # a module that was put into `sys.modules` by hand
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def _around(package: Path) -> Installation | None:
    """A wheel has its binaries in `aiter_meta`, and a checkout has them at its root."""
    if os.path.isdir(package / "ops"):
        for binaries in (package.parent / "aiter_meta/hsa", package.parent / "hsa"):
            if os.path.isdir(binaries):
                return Installation(package, binaries)
    return None
