"""Tests marked `standin` need a device, and are left out unless `tools/emulate oneapi` runs them."""

import os

import pytest


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path):
    """Keeps the processes that tests start away from the user's own cache."""
    monkeypatch.setenv("TENON_CACHE_DIR", str(tmp_path / "cache"))


def pytest_configure():
    os.environ["TENON_CACHE"] = "off"


def pytest_collection_modifyitems(config, items):
    if "libze_standin" not in os.environ.get("ZE_ENABLE_ALT_DRIVERS", ""):
        left_out = [item for item in items if item.get_closest_marker("standin")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("standin")]
