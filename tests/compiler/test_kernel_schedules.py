"""What the CPU target plans for a kernel: its task grid, its matmul's instruction and its unroll-and-jam."""

import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import matmuls_of, program_of, schedules_of

from jax_tenon.choices import options
from jax_tenon.compiler.targets.cpu import launches


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def test_the_dump_shows_each_kernels_schedule(tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_DUMP_DIR", str(tmp_path))
    (kernel,) = schedules_of(jnp.matmul, f32(256, 512), f32(512, 128))
    (dumped,) = tmp_path.glob("*schedules.txt")
    assert "matmul 128 x 128 x 512: block" in str(kernel)
    assert [x.strip() for x in dumped.read_text().splitlines()[1:]] == [
        x.strip() for x in str(kernel).splitlines()
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        kernel.may_repeat = False


def test_emission_asks_the_tuner_nothing(monkeypatch):
    asked, emit = [], launches.emit_kernel

    def watched(*arguments):
        with options.choosing(options.Chooser("", choices := options.Choices({}))):
            emit(*arguments)
        asked.append(choices.space)

    monkeypatch.setattr(launches, "emit_kernel", watched)
    program_of(
        lambda x, y, w: (jnp.tanh(x.T @ w), y @ w, w.sum(0)), f32(700, 300), f32(8, 700), f32(700, 900)
    )
    assert asked == [{}] * len(asked)
    assert len(asked) >= 3


@pytest.mark.parametrize(
    ("function", "arguments"),
    [(jnp.matmul, (f32(4096), f32(4096, 32768))), (jnp.matmul, (f32(7, 1 << 16), f32(1 << 16, 1100)))],
    ids=["matrix-vector", "split-K"],
)
def test_threads_add_parallel_tiles_but_never_parts(function, arguments):
    two, many = (schedules_of(function, *arguments, threads=n)[0].grid for n in (2, 64))
    assert 1 < two.parts == many.parts == two.task.extent
    assert many.task.extent >= min(64, 4 * many.parts)
    # A cut of M would have each task read all of its part of the rhs.
    assert [x.extent for x in many.tilings[: many.parallel]] == [arguments[1].shape[1]]


_SPLIT_SUMS = """
import jax, numpy as np
rng = np.random.default_rng(0)
for form, *shapes in (
    ("k,kn->n", (301,), (301, 33001)),
    ("kan,kn->na", (130, 3, 9001), (130, 9001)),
    ("mk,kn->mn", (7, 4500), (4500, 1101)),
):
    x, y = (rng.integers(-3, 4, shape).astype("float32") for shape in shapes)
    found = jax.jit(lambda x, y: jax.numpy.einsum(form, x, y) + 1)(x, y)
    np.testing.assert_array_equal(found, np.einsum(form, x, y, optimize=True) + 1)
"""


def test_a_grid_of_uneven_tiles_and_parts_gives_numpys_answer(tmp_path):
    settings = {"TENON_CPU_THREADS": "13", "TENON_DUMP_DIR": str(tmp_path), "TENON_CACHE": "off"}
    subprocess.run([sys.executable, "-c", _SPLIT_SUMS], env=os.environ | settings, check=True)
    grids = [
        x for path in tmp_path.glob("*schedules.txt") for x in path.read_text().splitlines() if "split" in x
    ]
    assert [grid.count("tiles of") >= 2 for grid in grids] == [True] * 3


@pytest.mark.parametrize(
    ("target", "lhs", "rhs", "k", "name"),
    [
        ("avx512", "uint8", "int8", 64, "vpdpbusd"),
        ("avx512", "int8", "uint8", 64, "vpdpbusd_swapped"),
        ("avx512", "int8", "uint8", 66, "vpdpbusd_swapped"),
        ("avx2", "int16", "int8", 64, "pmaddwd"),
        ("avx2", "int16", "int8", 65, "pmaddwd"),
        ("neon", "int8", "int8", 64, "sdot"),
        ("neon", "uint8", "int8", 64, "fma"),
        ("neon", "uint8", "uint8", 64, "udot"),
        ("neon with i8mm", "uint8", "int8", 64, "usdot"),
        ("neon with i8mm", "int8", "uint8", 64, "usdot_swapped"),
        ("neon with i8mm", "bfloat16", "bfloat16", 64, "bfmlal"),
    ],
)
def test_the_first_dot_instruction_that_fits_is_taken(target, lhs, rhs, k, name):
    x, y = np.zeros((64, k), lhs), np.zeros((k, 64), rhs)
    wide = "float32" if lhs == "bfloat16" else "int32"
    (matmul,) = matmuls_of(lambda x, y: x.astype(wide) @ y.astype(wide), x, y, target=target)
    assert matmul.instruction.name == name


@pytest.mark.parametrize(
    ("function", "arguments", "is_jammed"),
    [
        (lambda x, y: ((x[:, None] - y) ** 2).sum(2), (f32(1024, 3), f32(1024, 3)), True),
        (lambda x, w: (x[:, :, None] * w).sum(1), (f32(4096, 128), f32(128, 3)), True),
        (lambda x, i: x[:, i], (f32(512, 1024), np.zeros(1024, np.int32)), True),
        (lambda x, y: x + y, (f32(1024, 1024), f32(1024)), False),
    ],
    ids=["shuffles", "weights", "indices", "plain load"],
)
def test_rows_are_jammed_only_to_share_a_dear_load(function, arguments, is_jammed):
    kernel = schedules_of(function, *arguments, threads=1)[-1]
    ((_, nest),) = kernel.tiles[0].stages
    assert (nest.split(nest.order[0]).unroll > 1) == is_jammed, str(kernel)
