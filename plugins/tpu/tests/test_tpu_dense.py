"""The dense kernel in Pallas's interpreters, on XLA:CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jax_tenon_tpu.chips import IRONWOOD, V5E, V6E
from jax_tenon_tpu.kernels.dense import dense_mlp, dense_traffic
from jax_tenon_tpu.kernels.mlp import Mlp, Weight
from jax_tenon_tpu.kernels.tiles import Plan, Tiles, candidates

BF16, F32, FP8 = jnp.bfloat16, jnp.float32, jnp.float8_e4m3fn
SMALL = Tiles(tokens=16, inner=128, out=128, depth=128)


@pytest.fixture(autouse=True)
def on_stock_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def combine(up, gate=0.5):
    """Exact in float32 on the operands below, not symmetric, and not 0 at 0."""
    return abs(up) * 0.25 - gate + 1


def operands(seed, tokens, hidden, inner, out, *, gated=True, vectors=True, dtype=BF16, weights=BF16):
    """Small integers and powers of two, so that sums are exact in any order."""
    rng = np.random.default_rng(seed)

    def weight(depth, width):
        values = rng.integers(-2, 3, (depth, width)).astype(weights)
        if not vectors:
            return Weight(values)
        return Weight(
            values, rng.choice([0.5, 1, 2], width).astype(F32), rng.integers(-9, 9, width).astype(dtype)
        )

    x = rng.integers(-2, 3, (tokens, hidden)).astype(dtype)
    return x, Mlp(weight(hidden, inner), weight(inner, out), weight(hidden, inner) if gated else None)


def reference(x, mlp, out_dtype):
    def project(rows, weight):
        result = rows.astype(F32) @ weight.values.astype(F32)
        return result if weight.scale is None else result * weight.scale + weight.bias.astype(F32)

    products = [project(x, weight) for weight in (mlp.up, mlp.gate) if weight is not None]
    return project(combine(*products).astype(x.dtype), mlp.down).astype(out_dtype)


def fused(**options):
    defaults = {"combine": combine, "chip": IRONWOOD, "out_dtype": F32, "interpret": True}
    return jax.jit(functools.partial(dense_mlp, **defaults | options))


def check(x, mlp, out_dtype=F32, **options):
    result = np.asarray(fused(out_dtype=out_dtype, **options)(x, mlp))
    np.testing.assert_array_equal(result, reference(x, mlp, out_dtype), strict=True)


def shapes(tokens, hidden, inner, out, dtype=BF16):
    up, down = (Weight(jax.ShapeDtypeStruct(shape, dtype)) for shape in [(hidden, inner), (inner, out)])
    return jax.ShapeDtypeStruct((tokens, hidden), BF16), Mlp(up, down, up)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_awkward_shapes_are_exact(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 7, 16, 17, 50]), *rng.choice([1, 100, 128, 129, 256, 300, 391], 3)
    dtype, weights = [(BF16, BF16), (BF16, FP8), (F32, F32)][seed % 3]
    x, mlp = operands(seed, *sizes, gated=seed % 2, vectors=seed % 4 < 2, dtype=dtype, weights=weights)
    check(x, mlp, [F32, BF16][seed % 5 % 2], tiles=SMALL if seed < 9 else None)


def test_default_tiles_with_several_steps():
    check(*operands(0, 1030, 40, 1100, 1100))


def test_a_wide_intermediate_with_one_input_buffer():
    check(*operands(6, 20, 4, 8200, 8, vectors=False), tiles=Tiles(16, 1024, 128, 4096))


@pytest.mark.parametrize(
    ("sizes", "tiles", "dma"),
    [((17, 130, 260, 129), SMALL, "on_wait"), ((5, 100, 200, 130), Tiles(16, 128, 128, 256), "eager")],
)
@pytest.mark.standin
def test_no_race_and_no_read_out_of_bounds(sizes, tiles, dma, capfd):
    checks = pltpu.InterpretParams(
        detect_races=True,
        out_of_bounds_reads="raise",
        uninitialized_memory="nan",
        dma_execution_mode=dma,
        num_cores_or_threads=2,
    )
    check(*operands(1, *sizes), tiles=tiles, interpret=checks)
    assert "RACE DETECTED" not in capfd.readouterr().out  # older versions of JAX only print it


def test_a_nan_stays_in_its_row():
    x, mlp = operands(2, 20, 130, 130, 130)
    x[17, 129] = np.nan
    rows = np.isnan(np.asarray(fused(tiles=SMALL)(x, mlp))).any(axis=1)
    assert np.flatnonzero(rows).tolist() == [17]


def test_with_64_bit_types_and_another_default_precision():
    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        check(*operands(3, 20, 300, 130, 130), tiles=SMALL)


def test_the_interpreted_kernel_exports_as_plain_stablehlo():
    x, mlp = operands(4, 20, 130, 130, 130)
    exported = jax.export.export(fused(tiles=SMALL), platforms=["cpu"])(x, mlp)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(x, mlp), reference(x, mlp, F32))


def test_traffic_counts_the_weights_once_for_each_tile_of_tokens():
    traffic = functools.partial(dense_traffic, *shapes(1024, 6144, 2560, 6144), chip=IRONWOOD, out_dtype=BF16)
    activations, weights = 2 * 1024 * 6144 * 2, 3 * 6144 * 2560 * 2
    assert traffic() == activations + weights
    assert traffic(tiles=Tiles(256, 256, 256, 6144)) == activations + 4 * weights


def test_traffic_counts_resident_weights_once():
    traffic = dense_traffic(*shapes(8192, 256, 512, 256), chip=V5E, out_dtype=F32)
    assert traffic == 8192 * 256 * (2 + 4) + 3 * 256 * 512 * 2


def test_more_vmem_holds_more_tokens():
    x, mlp = shapes(4096, 16384, 53248, 16384)
    small, large = (next(candidates(x, mlp, chip=chip, out_dtype=BF16)) for chip in (IRONWOOD, V6E))
    assert Plan.of(4096, mlp, small).token_steps > Plan.of(4096, mlp, large).token_steps


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (shapes(0, 8, 8, 8), "empty dimension"),
        (shapes(8, 8, 8, 8, jnp.int8), "up.values of int8"),
        (shapes(8, 8, 8, 8, F32), "up.values of float32"),
        ((shapes(8, 9, 8, 8)[0], shapes(8, 8, 8, 8)[1]), r"up.values must have shape \(9, 8\)"),
        (shapes(8, 8, 2**22, 8), "fits the VMEM"),
    ],
)
def test_what_the_kernel_cannot_take(arguments, message):
    assert dense_traffic(*arguments, chip=IRONWOOD, out_dtype=F32) is None
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(fused(), *arguments)


def test_tiles_must_be_aligned():
    with pytest.raises(ValueError, match=r"Tiles\.inner must be a positive multiple of 128, not 100"):
        Tiles(16, 100, 128, 128)


@pytest.mark.parametrize(("hidden", "inner"), [(256, 136), (136, 256)])
def test_weights_kept_by_column(hidden, inner):
    x, mlp = operands(5, 20, hidden, inner, hidden)
    plan = Plan.of(20, mlp, SMALL)
    assert plan.up.is_transposed != plan.down.is_transposed
    check(x, mlp, tiles=SMALL)
