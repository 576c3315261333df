import logging

import pytest
import torch

from jax_tenon.runtime.inspection import record_runs
from jax_tenon.torch_bridge import backend


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    backend.noticed.clear()


@pytest.fixture
def on_tenon(caplog):
    """Fails unless the test ran programs on Tenon, and left no op to PyTorch."""
    with record_runs() as runs:
        yield runs
    assert runs
    assert not [
        x.getMessage()
        for x in caplog.get_records("call")
        if x.name == "jax_tenon" and x.levelno >= logging.WARNING
    ]
