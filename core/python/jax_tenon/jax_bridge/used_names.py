"""Checks that JAX has every name that Tenon takes from it. They are read from Tenon's own source."""

from __future__ import annotations

import ast
import importlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

_PACKAGES = ("jax", "jaxlib")
_FOLDERS = ("jax_bridge", "compiler/frontend")
_FOR_OLDER_VERSIONS = frozenset(
    {"jaxlib._jax.CompileOnlyPyClient", "jaxlib._jax.dlpack_managed_tensor_to_buffer"}
)


def require_all() -> None:
    root = Path(__file__).parents[1]
    paths = (path for folder in _FOLDERS for path in (root / folder).rglob("*.py"))
    names = {name for path in paths for name in _names_in(ast.parse(path.read_bytes()))}
    if missing := sorted(name for name in names - _FOR_OLDER_VERSIONS if not _exists(name)):
        raise AttributeError(f"{missing[0]} is gone")


def _names_in(tree: ast.Module) -> Iterator[str]:
    nodes = list(ast.walk(tree))
    imported: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and str(node.module).partition(".")[0] in _PACKAGES:
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            packages = (alias.name.partition(".")[0] for alias in node.names)
            imported |= {package: package for package in packages if package in _PACKAGES}
    yield from imported.values()
    for node in nodes:
        path, base = "", node
        while isinstance(base, ast.Attribute):
            path, base = f".{base.attr}{path}", base.value
        if isinstance(base, ast.Name) and base.id in imported:
            yield imported[base.id] + path


def _exists(name: str) -> bool:
    package, *parts = name.split(".")
    found: object = importlib.import_module(package)
    for part in parts:
        if hasattr(found, part):
            found = getattr(found, part)
        elif isinstance(found, ModuleType):
            try:
                found = importlib.import_module(f"{found.__name__}.{part}")
            except ImportError:
                return False
        else:
            return False
    return True
