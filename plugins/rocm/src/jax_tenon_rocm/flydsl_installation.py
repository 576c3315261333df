"""Finds the installed FlyDSL without importing it. JAX imports this at every start, so it must stay light."""

from __future__ import annotations

from importlib import metadata


def flydsl_version() -> str:
    """Empty if it is not installed."""
    try:
        return metadata.version("flydsl")
    except metadata.PackageNotFoundError:
        return ""
