"""What pip's records say about installed packages. Not public."""

from __future__ import annotations

import csv
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit


@dataclass(frozen=True)
class Damage:
    cause: str
    fix: str


def origin(package: str) -> str | None:
    """Arguments for `pip install` that name the file, folder or repository that a package came from."""
    try:
        record = json.loads(metadata.distribution(package).read_text("direct_url.json") or "")
        url = record["url"]
    except (metadata.PackageNotFoundError, ValueError, KeyError):
        return None
    if repository := record.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    if folder := record.get("subdirectory"):
        url += f"#subdirectory={folder}"
    elif url.startswith("file:"):
        url = unquote(urlsplit(url).path)
    return "-e " * bool(record.get("dir_info", {}).get("editable")) + shlex.quote(url)


def damaged_extras(packages: Iterable[metadata.Distribution]) -> Iterator[Damage]:
    """Finds what the packages' extras install and another has overwritten. pip allows that silently."""
    wanted = {
        _canonical(re.split(r"[^\w.-]", requirement)[0])
        for package in packages
        for requirement in package.requires or ()
        if re.search(r";.*\bextra\b", requirement)
    }
    installed: dict[str, metadata.Distribution] = {}
    for package in metadata.distributions():
        installed.setdefault(_canonical(package.name or ""), package)
    if not (wanted := wanted & installed.keys()):
        return
    files = {name: _files(package) for name, package in installed.items()}
    reported: set[str] = set()
    for name in sorted(wanted):
        if name in reported:
            continue
        own = files[name]
        rivals = sorted(x for x in files if x != name and _overwrite_each_other(own, files[x]))
        if rivals:
            reported.update(rivals)
            both = [name, *rivals]
            cause = f"{' and '.join(both)} cannot coexist: each installs over the other's files"
            fix = f"pip uninstall {' '.join(both)}, then install one of them, and any other in another venv"
            yield Damage(cause, fix)
        elif lost := next((path for path in own if not path.exists()), None):
            cause = f"{name} has lost {lost}, as it does when a package with the same files is uninstalled"
            yield Damage(cause, f"pip install --force-reinstall --no-deps {name}=={installed[name].version}")


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _files(package: metadata.Distribution) -> dict[Path, str]:
    """Each file's hash. `package.files` would leave out those that are missing."""
    rows = csv.reader((package.read_text("RECORD") or "").splitlines())
    folder = Path(str(package.locate_file("")))
    return {folder / row[0]: row[1] for row in rows if len(row) > 1 and row[1]}


def _overwrite_each_other(first: dict[Path, str], second: dict[Path, str]) -> bool:
    return any(first[path] != second[path] for path in first.keys() & second.keys())
