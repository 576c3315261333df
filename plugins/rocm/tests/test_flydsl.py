"""The FlyDSL toolchain and what the library decides. Nothing here needs a device."""

import importlib.metadata
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from jax_tenon import TenonError
from jax_tenon.codegen import (
    Declined,
    EpilogueStep,
    GroupedProduct,
    LibraryKernel,
    MatrixProduct,
    ScaledProduct,
)
from jax_tenon_rocm import code_object, elf
from jax_tenon_rocm.chips import MI300X, MI355X
from jax_tenon_rocm.flydsl_kernels import FlyDslKernels, plan, toolchain
from jax_tenon_rocm.flydsl_kernels.library import build_product, problem_of

PRODUCT = MatrixProduct(1, 256, 256, 256, "bfloat16", "bfloat16", "bfloat16")


def write_nothing(pointer):
    pass


def write_a_call_of_rocms_library(pointer):
    import flydsl.expr as fx

    numbers = fx.recast_iter(fx.Float32, pointer)
    numbers[0] = fx.tanh(numbers[1])


def end_the_process(pointer):
    sys.exit(0)


def build(function):
    source = toolchain.Source("test", f"{__name__}:{function.__name__}", (), 1, 64)
    return toolchain.build(source, MI300X, (1, 1, 1), "")


@pytest.fixture
def fresh_worker():
    """One that started earlier may not have this folder on its path."""
    toolchain._worker.cache_clear()


@pytest.mark.usefixtures("fresh_worker")
def test_a_bad_kernel_fails_the_build_and_the_next_one_compiles():
    with pytest.raises(TenonError, match="empty kernel"):
        build(write_nothing)
    with pytest.raises(TenonError) as failure:
        build(write_a_call_of_rocms_library)
    assert 0 < len(str(failure.value)) < 500
    with pytest.raises(TenonError, match="exit status 0"):
        build(end_the_process)
    had_torch = "torch" in sys.modules
    assert isinstance(FlyDslKernels(MI300X).claim(PRODUCT), LibraryKernel)
    assert "flydsl" not in sys.modules and ("torch" in sys.modules) == had_torch


def test_a_failed_build_warns_and_declines(monkeypatch):
    def fail(*_):
        raise TenonError("no luck")

    monkeypatch.setattr(toolchain, "_compile", fail)
    with pytest.warns(UserWarning, match="no luck"):
        assert FlyDslKernels(MI300X).claim(PRODUCT) == Declined("the build failed: no luck", temporary=True)


def test_a_linker_script_that_lost_its_permission_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "LINKER", tmp_path / "ld.lld")
    toolchain.LINKER.touch()
    with pytest.warns(UserWarning, match="ld.lld is not executable"):
        assert isinstance(FlyDslKernels(MI300X).claim(PRODUCT), Declined)


def test_any_rocm_6_loads_the_code_whatever_xnack_and_sramecc_are():
    header = elf.HEADER.unpack_from(FlyDslKernels(MI300X).claim(PRODUCT).code)
    version_5, gfx942, any_xnack, any_sramecc = 3, 0x4C, 0x100, 0x400
    assert (header[0][8], header[7]) == (version_5, gfx942 | any_xnack | any_sramecc)


def test_without_flydsl_it_says_so(monkeypatch):
    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", missing)
    monkeypatch.setattr(toolchain, "obstacle", toolchain.obstacle.__wrapped__)
    assert FlyDslKernels(MI355X).claim(PRODUCT) == Declined("FlyDSL is not installed")


def with_types(left, right):
    return replace(PRODUCT, left_type=left, right_type=right)


@pytest.mark.parametrize(
    ("chip", "pattern", "reason"),
    [
        (MI300X, with_types("float32", "float32"), "the factors are not"),
        (MI300X, with_types("float16", "bfloat16"), "the factors are not"),
        (MI300X, with_types("float8_e4m3fn", "float8_e4m3fn"), "float8_e4m3fnuz"),
        (MI355X, with_types("float8_e4m3fnuz", "float8_e4m3fnuz"), "float8_e4m3fn or"),
        (MI300X, ScaledProduct(1, 256, 256, 256, "float32"), "no scaled MFMA"),
        (MI355X, replace(PRODUCT, epilogue=(EpilogueStep("total", "float64"),)), "float64"),
        (MI355X, replace(PRODUCT, rows=32, columns=32), "better fused"),
        (MI355X, replace(PRODUCT, rows=1 << 20, columns=8), "tile empty"),
        (MI355X, replace(PRODUCT, depth=1 << 26), "32-bit offsets"),
    ],
)
def test_what_it_declines(chip, pattern, reason):
    assert reason in FlyDslKernels(chip).claim(pattern).reason


def test_a_tile_that_spills_gives_way_to_the_next(monkeypatch):
    tiles = [plan.Tile(256, 256, 128, 2, 4), plan.Tile(32, 32, 128, 1, 1)]
    monkeypatch.setattr(plan, "candidates", lambda *_: tiles)
    product = MatrixProduct(1, 512, 512, 512, "float8_e4m3fn", "float8_e4m3fn", "float32")
    assert "spills" in build_product(problem_of(product), tiles[0], MI355X).reason
    assert "32x32" in FlyDslKernels(MI355X).claim(product).reason


@pytest.mark.parametrize(
    ("chip", "pattern"),
    [
        (MI300X, MatrixProduct(3, 70000, 40000, 50000, "float16", "float16", "float32", True, True)),
        (MI355X, GroupedProduct(256, 9000, 4096, 7168, "float8_e4m3fn", "float8_e4m3fn", "bfloat16")),
    ],
)
def test_the_default_tile_of_a_huge_product_compiles(chip, pattern):
    problem = problem_of(pattern)
    tile = plan.candidates(problem, chip)[0]
    kernel = build_product(problem, tile, chip)
    assert code_object.kernels(kernel.code)[kernel.symbol].shared_bytes == tile.shared_bytes


@pytest.mark.standin  # which brings the disassembler
@pytest.mark.parametrize(
    ("chip", "pattern"),
    [
        (MI355X, GroupedProduct(8, 16384, 14336, 4096, "bfloat16", "bfloat16", "bfloat16")),
        (MI355X, ScaledProduct(1, 4096, 4096, 4096, "bfloat16")),
    ],
)
def test_the_inner_loop_is_lean(chip, pattern):
    tool = runpy.run_path(Path(__file__).parents[1] / "tools/compare_gemms.py")
    loop = tool["inner_loop"](FlyDslKernels(chip).claim(pattern).code, chip)
    assert tool["count_mfmas"](loop) > 0.4 * len(loop)
    assert sum("branch" in opcode for opcode in loop) == 1
