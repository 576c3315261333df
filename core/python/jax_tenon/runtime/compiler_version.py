"""Hashes the compiler's sources without importing them, for cache keys and saved executables."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec

import jaxlib.version

from jax_tenon.api.backend import BaseBackend

# Folders, at any depth, whose code cannot affect an executable.
_SKIPPED_FOLDERS = frozenset(["__pycache__", "cli", "conformance", "explain", "template"])


def compiler_version(backend: BaseBackend) -> str:
    """A hash of contents, not of dates, so it is the same wherever the same wheels are installed."""
    package = type(backend).__module__.partition(".")[0]
    files = [*_sources("jax_tenon"), *_sources(package), *map(os.fspath, backend._tenon_key_files())]
    if (llvmlite := find_spec("llvmlite")) and llvmlite.origin:
        files.append(os.path.join(os.path.dirname(llvmlite.origin), "_version.py"))
    digest = hashlib.blake2b(repr((jaxlib.version.__version__, backend.cache_key())).encode(), digest_size=32)
    for path in files:
        try:
            with open(path, "rb", buffering=0) as file:
                contents = file.read()
        except OSError:  # an editor's dangling link, or a file that has just gone
            continue
        digest.update(b"%s\0%d\0" % (os.fsencode(os.path.basename(path)), len(contents)))
        digest.update(contents)
    return digest.hexdigest()


def _sources(package: str) -> Iterator[str]:
    module = sys.modules.get(package)
    if not hasattr(module, "__path__"):
        yield getattr(module, "__file__", None) or ""
    for top in sorted(set(getattr(module, "__path__", ()))):
        for folder, inner, names in os.walk(top):
            inner[:] = sorted(set(inner) - _SKIPPED_FOLDERS)
            yield from (os.path.join(folder, name) for name in sorted(names) if name.endswith(".py"))
