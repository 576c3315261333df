"""Planning gives each kernel a schedule, which `TENON_DUMP_DIR` shows."""

import re

import jax
import numpy as np
import pytest
from jax import lax


@pytest.fixture
def dumped(tmp_path, monkeypatch, retarget):
    """Compiles for a device of 64 compute units, and returns the text of `schedules.txt`."""
    monkeypatch.setenv("TENON_DUMP_DIR", str(tmp_path))
    retarget(units=64)

    def dumped(function, *shapes):
        jax.jit(function).lower(*(jax.ShapeDtypeStruct(x, np.float32) for x in shapes)).compile()
        (path,) = tmp_path.glob("*schedules.txt")
        return path.read_text()

    return dumped


def test_the_schedule_of_a_row_reduction(dumped):
    heading, *schedule = dumped(lambda x: x.sum(1), (100, 5000)).splitlines()
    assert re.fullmatch(r"tenon_[0-9a-f]+: .*reduce_sum", heading)
    assert schedule == [
        "  RowReductionSchedule",
        "    workgroup_size: 256",
        "    row_axes: [100]",
        "    threads_per_row: 256",
        "    max_vector_width: 16",
    ]


def test_a_deep_matmul_of_one_tile_is_split_along_k(dumped):
    text = dumped(lambda a, b: a @ b, (32, 4096), (4096, 32))
    assert re.findall(r"\w+Schedule", text) == ["MatmulSchedule", "PointwiseSchedule"]
    assert "dims: batch=8 M=32 N=32 K=512" in text


def test_a_persistent_kernel_lists_the_kernels_inside_it(dumped):
    text = dumped(lambda x: lax.fori_loop(0, 100, lambda _, x: x[::-1] + 1, x), (256,))
    assert re.search(r"^  PersistentSchedule\n(    .*\n)+  PointwiseSchedule", text, re.MULTILINE)
