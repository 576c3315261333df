"""`tenon library PLATFORM`: a PJRT library for clients other than JAX."""

from __future__ import annotations

import argparse
import hashlib
import os
import stat
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import jax_tenon
from jax_tenon.api.backend import Backend
from jax_tenon.api.errors import TenonError

_CORE_LIBRARY = "libtenon_pjrt.so"


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("library", help="print the path of a library that exports GetPjrtApi")
    parser.add_argument("platform", help="such as tenon_cpu")
    parser.add_argument(
        "--output", type=Path, metavar="FOLDER", help="where to write it (default: in the cache's folder)"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from jax_tenon.runtime.installed import load_backend

    backend = load_backend(arguments.platform)
    try:
        print(_write_library(backend, arguments.output or _default_folder()))
    except OSError as error:
        raise TenonError(f"Cannot write the library: {error}. Choose a folder with --output.") from None
    return 0


def _default_folder() -> Path:
    """The default folder, which differs for each Python environment."""
    from jax_tenon.runtime import disk_cache

    status = disk_cache.status()
    if status.problem:
        raise TenonError(f"The cache's folder is unusable ({status.problem}). Choose one with --output.")
    status.folder.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
    folder = status.folder / f"library-{hashlib.blake2b(os.fsencode(sys.prefix), digest_size=6).hexdigest()}"
    folder.mkdir(mode=stat.S_IRWXU, exist_ok=True)
    return folder


def _write_library(backend: Backend, folder: Path) -> Path:
    """Writes three files, which work from any folder that holds them all."""
    from jaxlib.mlir.dialects import stablehlo

    from jax_tenon.runtime.compiler_version import compiler_version
    from jax_tenon.runtime.winners import tuned_version

    driver = backend.driver_library()
    # Two backends' extension modules may have one name.
    driver_name = f"libtenon_{backend.name}_driver.so"
    settings = {
        "backend": backend.name,
        "platform_name": backend.reported_platform,
        "driver": driver_name,
        "compiler": tuned_version(backend, compiler_version(backend)),
        "stablehlo": stablehlo.get_current_version(),
        "python": sys.executable,
    }
    if driver.name.endswith((sysconfig.get_config_var("EXT_SUFFIX"), ".abi3.so")):
        settings["libpython"] = _shared_python(backend)
    folder.mkdir(parents=True, exist_ok=True)
    library = folder.absolute() / f"lib{backend.platform}_pjrt.so"
    _replace(library, _core_library().read_bytes())
    _replace(folder / driver_name, driver.read_bytes())
    _replace(Path(f"{library}.conf"), os.fsencode("".join(f"{k}={v}\n" for k, v in settings.items())))
    return library


def _shared_python(backend: Backend) -> str:
    """A driver in an extension module refers to Python's symbols, which another client lacks."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    for folder in (sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")):
        if (path := Path(folder, name)).is_file():
            return str(path)
    raise TenonError(
        f"The driver of {backend.platform} is a Python extension, so other clients need {name}, "
        "which this Python lacks. Use a Python that was built with --enable-shared."
    )


def _core_library() -> Path:
    # An editable install spreads the package over several folders.
    for folder in jax_tenon.__path__:
        if (path := Path(folder, _CORE_LIBRARY)).is_file():
            return path
    raise TenonError(f"jax_tenon has no {_CORE_LIBRARY}. Reinstall jax-tenon.")


def _replace(path: Path, contents: bytes) -> None:
    """Replaces the file by renaming, since overwriting a library crashes a process that has loaded it."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        fresh = Path(folder, path.name)
        fresh.write_bytes(contents)
        fresh.chmod(0o644)
        fresh.replace(path)
