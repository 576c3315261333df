"""Collectives on four stand-in GPUs. They go through the host."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = Path(__file__).parents[3] / "tests/sharding/on_gpus.py"


@pytest.mark.standin
def test_every_collective_with_groups_and_in_loops():
    environment = os.environ | {"STANDIN_DEVICES": "4"}
    subprocess.run([sys.executable, CHECKS, "every_kind", "ragged", "loops"], env=environment, check=True)
