"""AITER's own kernels on the stand-in, through plain JAX and against NumPy.

AMD made these binaries for the hardware, so they also check the emulator. The numbers are such that
every sum is exact in float32, and so every bit of the result is known.
"""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e8m0fnu

from jax_tenon.codegen import GroupedProduct, LibraryKernel
from jax_tenon.runtime.driver import Driver
from jax_tenon.tools.explain.capture import capture
from jax_tenon.tuning import Worker
from jax_tenon_rocm import RocmBackend, aiter
from jax_tenon_rocm.chips import MI300X, MI355X

pytestmark = pytest.mark.standin
CHIPS = ["gfx942", "gfx950"]
BF16_NAME = "bf16gemm/bf16gemm_outf32_tn_{}_pf3.co"
FP4_NAME = "f4gemm/f4gemm_bf16_per1x32Fp4_BpreShuffle_{}.co"


@pytest.fixture(scope="module")
def installed():
    installer = [Path(__file__).parents[1] / "tools/install-aiter", sys.executable]
    folder = subprocess.check_output(installer, text=True).strip()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, folder])
        yield Path(folder)


@pytest.fixture(scope="module")
def gpus(installed):
    """A process sees one chip."""
    with Worker({"STANDIN_CHIP": "gfx942"}) as older, Worker({"STANDIN_CHIP": "gfx950"}) as newer:
        yield dict(zip(CHIPS, (older, newer), strict=True))


@pytest.fixture
def random():
    return np.random.default_rng(0)


def run_on_gpu(setting, function, *argument_sets):
    """The result for each set of arguments, and what AITER said."""
    os.environ["TENON_AITER"] = str(setting)
    placed = jax.device_put(argument_sets, jax.devices("tenon_rocm")[0])
    with capture() as programs:
        compiled = jax.jit(lambda *x: function(*x)).lower(*placed[0]).compile()
    (program,) = programs.values()
    said = [verdict for offer in program.offers for verdict in offer.verdicts if verdict.library == "AITER"]
    assert ("aiter_" in compiled.as_text()) == any(verdict.chosen for verdict in said)
    return [np.asarray(compiled(*arguments)) for arguments in placed], said


def check(gpu, setting, function, arguments, expected, reason, chosen=True):
    (result,), said = gpu.call(run_on_gpu, setting, function, arguments)
    assert said[-1].chosen == chosen and reason in said[-1].reason, said
    assert result.dtype == expected.dtype
    np.testing.assert_array_equal(result.astype(np.float32), expected.astype(np.float32), strict=True)


def with_only(installed, folder, chip, name):
    """An AITER that leaves no choice of kernel."""
    (folder / "aiter/ops").mkdir(parents=True)
    theirs, ours = installed / "aiter_meta/hsa" / chip / name, folder / "hsa" / chip / name
    ours.parent.mkdir(parents=True)
    shutil.copy(theirs, ours)
    (listing,) = theirs.parent.glob("*.csv")
    columns, *rows = listing.read_text().splitlines()
    ours.with_name(listing.name).write_text("\n".join([columns, *(row for row in rows if ours.name in row)]))
    return folder


def numbers(random, *shape, dtype=bfloat16):
    return (random.integers(-64, 65, shape) / 8).astype(dtype)


def bf16_case(random, rows, columns, depth, subscripts="mk,nk->mn"):
    sizes = {"m": rows, "n": columns, "k": depth}
    factors = [numbers(random, *map(sizes.get, term)) for term in subscripts.split("->")[0].split(",")]
    expected = np.einsum(subscripts, *(x.astype(np.float32) for x in factors))
    return partial(jnp.einsum, subscripts, preferred_element_type=np.float32), factors, expected


def scaled_dot(x, y, x_scales, y_scales):
    axes = ((1,), (1,)), ((), ())
    return lax.scaled_dot(
        x, y, lhs_scale=x_scales, rhs_scale=y_scales, dimension_numbers=axes, preferred_element_type=bfloat16
    )


def fp4_case(random, rows, columns, depth):
    codes = [random.integers(0, 16, (n, depth), np.uint8).view(float4_e2m1fn) for n in (rows, columns)]
    scales = [
        random.integers(least, least + 3, (n, depth // 32), np.uint8).view(float8_e8m0fnu)
        for n, least in ((rows, 120), (columns, 131))
    ]
    x, y = (c.astype(float) * s.astype(float).repeat(32, 1) for c, s in zip(codes, scales, strict=True))
    return scaled_dot, [*codes, *scales], (x @ y.T).astype(bfloat16)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("tile", "shape"),
    [
        ("32x64", (1, 64, 256)),
        ("48x64", (77, 128, 320)),
        ("64x64", (128, 64, 448)),
        ("96x64", (97, 192, 832)),
    ],
)
def test_each_bf16_kernel(chip, tile, shape, gpus, installed, random, tmp_path):
    folder = with_only(installed, tmp_path, chip, BF16_NAME.format(tile))
    check(gpus[chip], folder, *bf16_case(random, *shape), reason=tile)


@pytest.mark.parametrize("subscripts", ["mk,kn->mn", "km,nk->mn"])
def test_an_installed_aiter_gets_its_factors_transposed(subscripts, gpus, random):
    check(gpus["gfx942"], "", *bf16_case(random, 130, 128, 256, subscripts), reason="bf16gemm")


def test_what_it_declines_is_computed_by_tenon(gpus, random):
    check(gpus["gfx942"], "", *bf16_case(random, 8, 40, 256), reason="multiple of 64", chosen=False)


@pytest.mark.parametrize(
    ("tile", "shape"),
    [
        ("32x128", (64, 256, 96)),  # the depth is padded
        ("64x384", (96, 384, 1280)),
        ("128x512", (160, 512, 256)),
        ("192x256", (224, 256, 768)),
        ("256x256", (288, 512, 544)),
    ],
)
def test_a_spread_of_fp4_kernels(tile, shape, gpus, installed, random, tmp_path):
    folder = with_only(installed, tmp_path, "gfx950", FP4_NAME.format(tile))
    check(gpus["gfx950"], folder, *fp4_case(random, *shape), reason=tile)


def ragged_dot_transposed(x, weights, sizes):
    return lax.ragged_dot(x, weights.mT, sizes, preferred_element_type=np.float32)


@pytest.mark.parametrize(
    ("chip", "function", "dtype", "columns", "depth"),
    [("gfx942", lax.ragged_dot, bfloat16, 40, 72), ("gfx950", ragged_dot_transposed, np.float16, 136, 128)],
)
def test_the_grouped_kernel_with_empty_and_uneven_groups(chip, function, dtype, columns, depth, gpus, random):
    x, weights = numbers(random, 100, depth, dtype=dtype), numbers(random, 5, depth, columns, dtype=dtype)
    stored = weights if function is lax.ragged_dot else weights.swapaxes(1, 2).copy()
    groupings = np.array(
        [[0, 67, 1, 0, 32], [20] * 5, [3, 0, 40, 9, 0], [0] * 5, [0, 0, 0, 0, 100]], np.int32
    )
    results, said = gpus[chip].call(run_on_gpu, "", function, *((x, stored, sizes) for sizes in groupings))
    assert said[-1].chosen and "Triton" in said[-1].reason, said
    for sizes, result in zip(groupings, results, strict=True):
        expected, used = np.zeros((100, columns), np.float32), sizes.sum()
        expected[:used] = np.einsum(
            "mk,mkn->mn", x[:used].astype(float), weights.astype(float).repeat(sizes, 0)
        )
        np.testing.assert_array_equal(result.astype(float), expected.astype(result.dtype).astype(float))


def launch_grouped(setting, product, *arrays):
    os.environ["TENON_AITER"] = str(setting)
    kernel = aiter.libraries(MI355X)[0].claim(product)
    assert isinstance(kernel, LibraryKernel), kernel
    with Driver(RocmBackend().driver_library()).open(MI355X.target) as device, ExitStack() as stack:
        scratch = np.full(kernel.scratch_bytes, 255, np.uint8)
        memory = [stack.enter_context(device.holding(array)) for array in (*arrays, scratch)]
        device.run(kernel, device.kernel(device.load(kernel.code), kernel.symbol), memory, times=1)
        device.read_into(arrays[-1], memory[-2])
    return arrays[-1]


def test_rows_before_and_after_many_groups_become_zero(gpus, random):
    product = GroupedProduct(70, 150, 33, 19, "bfloat16", "bfloat16", "float32")
    x, weights = numbers(random, 150, 19), numbers(random, 70, 19, 33)
    bounds = np.sort(random.integers(7, 140, 71, np.int32))
    dirty, expected = np.full((150, 33), np.nan, np.float32), np.zeros((150, 33))
    for matrix, start, end in zip(weights, bounds, bounds[1:], strict=False):
        expected[start:end] = x[start:end].astype(float) @ matrix.astype(float)
    np.testing.assert_array_equal(
        gpus["gfx950"].call(launch_grouped, "", product, x, weights, bounds, dirty), expected
    )


def test_mixtrals_experts_compile_without_spills(installed):
    (library,) = aiter.libraries(MI300X)
    kernel = library.claim(GroupedProduct(8, 8192, 14336, 4096, *["bfloat16"] * 3))
    assert "128x128x64 tiles" in kernel.reason


# It has the parameters of AITER 0.1.20's, in another order, and echoes them.
ECHO = """
import triton
import triton.language as tl
from aiter.ops.triton.utils._triton import arch_info

@triton.heuristics({})
@triton.jit
def gmm_kernel(
    rhs_ptr, lhs_ptr, bias_ptr, tile_counter_ptr, group_sizes_ptr, out_ptr, G, N, K, M,
    WORK_STEALING: tl.constexpr, USE_BIAS: tl.constexpr, TRANS_RHS: tl.constexpr, BLOCK_SIZE_G: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr, BLOCK_SIZE_K: tl.constexpr, BLOCK_SIZE_N: tl.constexpr,
    K_DIVISIBLE_BY_BLOCK_SIZE_K: tl.constexpr, GROUP_SIZE: tl.constexpr, GRID_DIM: tl.constexpr,
):
    tl.static_assert(not USE_BIAS)
    tl.static_assert(not WORK_STEALING)
    values = (tl.load(lhs_ptr), tl.load(rhs_ptr), tl.load(group_sizes_ptr), M, K, N, G, BLOCK_SIZE_G)
    for n in tl.static_range(8):
        tl.store(out_ptr + n, values[n])
"""
GROUPED = GroupedProduct(3, 10, 8, 16, "bfloat16", "bfloat16", "float32")


def with_grouped_kernel(folder, source, place="gmm.py"):
    files = {f"_triton_kernels/{place}": source, "utils/_triton/arch_info.py": "raise RuntimeError('no GPU')"}
    for name, text in files.items():
        path = folder / "aiter/ops/triton" / name
        path.parent.mkdir(parents=True)
        path.write_text(text)
    (folder / "hsa").mkdir()
    return folder


def test_the_grouped_kernels_arguments_are_passed_by_name(gpus, tmp_path):
    folder = with_grouped_kernel(tmp_path, ECHO, "moved/gmm.py")
    x, weights = np.full((10, 16), 5, bfloat16), np.full((3, 16, 8), 7, bfloat16)
    bounds, result = np.array([0, 2, 6, 10], np.int32), np.zeros((10, 8), np.float32)
    result = gpus["gfx950"].call(launch_grouped, folder, GROUPED, x, weights, bounds, result)
    assert result[0].tolist() == [5, 7, 2, 10, 16, 8, 3, 4]


@pytest.mark.parametrize(
    ("old", "new", "reason", "temporary"),
    [
        ("TRANS_RHS", "RHS_LAYOUT", "would pass: RHS_LAYOUT, TRANS_RHS", False),
        ("not USE_BIAS", "USE_BIAS", "Triton cannot compile", False),
        ("import triton\n", "raise OSError('No space left')\n", "No space left", True),
        ("import triton\n", "import not_yet_installed\n", "not_yet_installed", True),
    ],
    ids=["signature", "source", "machine", "import"],
)
def test_a_refusal_is_cached_unless_it_may_pass(
    old, new, reason, temporary, installed, tmp_path, monkeypatch
):
    monkeypatch.setenv("TENON_AITER", str(with_grouped_kernel(tmp_path, ECHO.replace(old, new))))
    answer = aiter.libraries(MI355X)[0].claim(GROUPED)
    assert reason in answer.reason and answer.temporary == temporary
