"""These tests need a Tenon GPU as JAX's first platform, which `tools/emulate` provides."""

import dataclasses
import os

import pytest

_FIRST_PLATFORM = os.environ.get("JAX_PLATFORMS", "").partition(",")[0]
collect_ignore_glob = [] if _FIRST_PLATFORM.startswith("tenon_") and _FIRST_PLATFORM != "tenon_cpu" else ["*"]


@pytest.fixture
def retarget(monkeypatch):
    """Changes the device as the compiler sees it, so that small programs reach the schedules of large."""
    from jax_tenon.codegen import GpuCodeGenerator

    def retarget(**changes):
        original = GpuCodeGenerator.__init__

        def init(self, target, *rest):
            original(self, dataclasses.replace(target, **changes), *rest)

        monkeypatch.setattr(GpuCodeGenerator, "__init__", init)

    return retarget


@pytest.fixture
def schedules(monkeypatch):
    """Collects the description of each kernel that is compiled, so that a test can tell it met its case."""
    from jax_tenon.codegen import GpuCodeGenerator

    original, found = GpuCodeGenerator.make_kernels, []

    def make_kernels(self, block):
        original(self, block)
        found.extend(item.describe_schedule() for item in block.walk())

    monkeypatch.setattr(GpuCodeGenerator, "make_kernels", make_kernels)
    return lambda: "; ".join(found)
