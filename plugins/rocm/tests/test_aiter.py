"""How AITER is found, and what is declined before any of its kernels is read."""

import os
import sys
from dataclasses import replace

import pytest

from jax_tenon import TenonError
from jax_tenon.codegen import Convolution, Declined, GroupedProduct, MatrixProduct, ScaledProduct
from jax_tenon_rocm import RocmBackend, aiter
from jax_tenon_rocm.chips import MI300X, MI355X

BF16 = MatrixProduct(1, 64, 128, 256, "bfloat16", "bfloat16", "float32", right_transposed=True)
FP4 = ScaledProduct(1, 64, 128, 256, "bfloat16")
GROUPED = GroupedProduct(4, 64, 128, 256, "bfloat16", "bfloat16", "bfloat16")
BF16_FILE, FP4_FILE = "gfx950/bf16gemm/any_name.co", "gfx950/f4gemm/any_name.co"
BF16_LIST, FP4_LIST = "gfx950/bf16gemm/bf16gemm_fp32bf16.csv", "gfx950/f4gemm/any_name.csv"
BF16_COLUMNS = "knl_name,co_name,tn,tileM,tileN,pf,bPreshuffle,splitK,subK,bias"
BF16_ROW = "kernel,any_name.co,1,32,64,3,0,0,64,1"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def hollow_aiter(folder, binaries="hsa"):
    write(folder / "aiter/__init__.py", "raise ImportError('No module named torch')")
    write(folder / "aiter/ops/triton/_triton_kernels/gmm.py")
    for name in BF16_FILE, FP4_FILE:
        write(folder / binaries / name, "not a code object")
    write(folder / binaries / BF16_LIST, f"{BF16_COLUMNS}\n{BF16_ROW}\n")
    write(
        folder / binaries / FP4_LIST,
        "tile_M,tile_N,splitK,bpreshuffle,knl_name,co_name\n32,128,1,1,kernel,any_name.co",
    )
    return folder


@pytest.fixture(autouse=True)
def nothing_installed(monkeypatch):
    monkeypatch.delenv("TENON_AITER", raising=False)
    elsewhere = [p for p in sys.path if not any(os.path.isdir(f"{p}/{n}") for n in ("aiter", "triton"))]
    monkeypatch.setattr(sys, "path", elsewhere)


@pytest.mark.parametrize("binaries", ["hsa", "aiter_meta/hsa"])
def test_a_checkout_or_a_wheel_is_found_by_name_or_on_the_path(binaries, tmp_path, monkeypatch):
    assert aiter.libraries(MI300X) == ()
    monkeypatch.syspath_prepend(hollow_aiter(tmp_path, binaries))
    for setting, count in ("", 1), ("off", 0), (tmp_path, 1), (tmp_path / "aiter", 1):
        monkeypatch.setenv("TENON_AITER", str(setting))
        assert len(aiter.libraries(MI300X)) == count
    assert "aiter" not in sys.modules


def test_another_project_of_that_name_is_ignored(tmp_path, monkeypatch):
    write(tmp_path / "aiter/__init__.py")
    monkeypatch.syspath_prepend(tmp_path)
    assert aiter.libraries(MI300X) == ()


@pytest.mark.parametrize("setting", ["on", "/", "x" * 5000], ids=["word", "folder", "long"])
def test_a_bad_setting_is_an_error_that_no_cache_hides(setting, monkeypatch):
    without = RocmBackend().cache_key()
    monkeypatch.setenv("TENON_AITER", setting)
    assert RocmBackend().cache_key() != without
    with pytest.raises(TenonError, match="TENON_AITER must be 'off', or a folder"):
        RocmBackend().code_generator(MI300X.target)


def test_the_cache_key_follows_aiter_and_triton(tmp_path, monkeypatch):
    keys = [RocmBackend().cache_key()]
    monkeypatch.setenv("TENON_AITER", str(hollow_aiter(tmp_path)))
    keys.append(RocmBackend().cache_key())
    assert RocmBackend().cache_key() == keys[-1]
    write(tmp_path / "more/triton/__init__.py")
    monkeypatch.syspath_prepend(tmp_path / "more")
    keys.append(RocmBackend().cache_key())
    sources = "aiter/ops/triton/_triton_kernels/gmm.py", "more/triton/__init__.py"
    for name in f"hsa/{BF16_FILE}", f"hsa/{FP4_FILE}", f"hsa/{BF16_LIST}", *sources:
        write(tmp_path / name, "# another version")
        keys.append(RocmBackend().cache_key())
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (replace(BF16, left_type="float16"), "not both bfloat16"),
        (replace(BF16, result_type="float16"), "write float32 or bfloat16"),
        (replace(BF16, batch=2), "no batch"),
        (replace(BF16, depth=288), "multiple of 64"),
        (replace(BF16, depth=192), "from 256 up"),
        (replace(BF16, columns=96), "columns are not a multiple of 64"),
        (replace(BF16, right_transposed=False), "transposing the right"),
        (replace(BF16, columns=64, left_transposed=True), "transposing the left"),
        (replace(BF16, rows=1 << 15, columns=1 << 14), "32-bit"),
        (replace(BF16, columns=1 << 15, depth=1 << 15), "32-bit"),
        (replace(BF16, rows=3 << 20), "no tile suits"),
        (BF16, "cannot be read"),
        (replace(FP4, result_type="float32"), "write bfloat16"),
        (replace(FP4, batch=2), "no batch"),
        (replace(FP4, rows=48), "rows are not a multiple of 32"),
        (replace(FP4, columns=192), "columns are not a multiple of 128"),
        (replace(FP4, rows=1 << 16, depth=1 << 16), "32-bit"),
        (replace(GROUPED, right_type="float16"), "not both"),
        (replace(GROUPED, result_type="float64"), "the result is float64"),
        (replace(GROUPED, columns=1 << 25), "32-bit"),
        (GROUPED, "pip install 'jax-tenon-rocm[triton]'"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_what_does_not_fit_is_declined_with_the_reason(pattern, reason, tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_AITER", str(hollow_aiter(tmp_path)))
    (library,) = aiter.libraries(MI355X)
    answer = library.claim(pattern)
    assert isinstance(answer, Declined) and reason in answer.reason


@pytest.mark.parametrize(
    ("columns", "row", "reason"),
    [
        (BF16_COLUMNS, "kernel,any_name.co,1,32,64,0,1,0,64,1", "lists no kernel"),  # wants shuffled weights
        (BF16_COLUMNS, "kernel,any_name.co,1,32,64,0,0,1,64,1", "lists no kernel"),  # only for split-K
        (BF16_COLUMNS, "kernel,any_name.co,0,32,64,3,0,0,64,1", "lists no kernel"),  # another layout
        (BF16_COLUMNS, "kernel,any_name.co,1,32,0,3,0,0,64,1", "lists no kernel"),
        (BF16_COLUMNS, f"{BF16_ROW},1", "lists no kernel"),
        (f"{BF16_COLUMNS},fp16", f"{BF16_ROW},1", "lists no kernel"),
        (f"{BF16_COLUMNS},fp16", f"{BF16_ROW},0", "any_name.co cannot be read"),
        (BF16_COLUMNS, BF16_ROW.replace("any_name", "absent"), "absent.co cannot be read"),
        (BF16_COLUMNS, "kernel,any_name.co", "not a list of kernels"),
        (BF16_COLUMNS.replace("tileM", "height"), BF16_ROW, "not a list of kernels"),
    ],
)
def test_only_known_variants_in_the_list_are_tried(columns, row, reason, tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_AITER", str(hollow_aiter(tmp_path)))
    write(tmp_path / "hsa" / BF16_LIST, f"{columns}\n{row}\n")
    assert reason in aiter.libraries(MI355X)[0].claim(BF16).reason


def test_among_several_lists_only_the_known_one_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_AITER", str(hollow_aiter(tmp_path)))
    for name in BF16_LIST, FP4_LIST:
        write((tmp_path / "hsa" / name).with_stem("another_type"))
    (library,) = aiter.libraries(MI355X)
    assert "any_name.co cannot be read" in library.claim(BF16).reason
    assert "no list f4gemm_bf16_per1x32Fp4.csv" in library.claim(FP4).reason


def test_a_chip_or_a_pattern_that_it_has_nothing_for(tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_AITER", str(hollow_aiter(tmp_path)))
    (library,) = aiter.libraries(MI300X)
    assert "no list f4gemm_bf16_per1x32Fp4.csv for gfx942" in library.claim(FP4).reason
    convolution = Convolution(*[(1, 1, 1)] * 3, *["bfloat16"] * 3, (1,), ((0, 0),), (1,), (1,))
    assert library.claim(convolution) is None
