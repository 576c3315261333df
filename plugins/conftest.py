"""A plugin's tests that are marked `standin` need its device, so only its `tools/emulate` runs them."""

import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path):
    """Keeps the processes that tests start away from the user's own cache."""
    monkeypatch.setenv("TENON_CACHE_DIR", str(tmp_path / "cache"))


def pytest_configure():
    os.environ["TENON_CACHE"] = "off"


def pytest_collection_modifyitems(config, items):
    emulated = Path(__file__).parent / os.environ.get("STANDIN_BACKEND", "none")

    def can_run(item):
        return not item.get_closest_marker("standin") or item.path.is_relative_to(emulated)

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)
