"""The kernels for experts in Pallas's interpreters, on the CPU."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax.experimental.pallas import tpu as pltpu

from jax_tenon_tpu.chips import CHIPS, IRONWOOD
from jax_tenon_tpu.kernels.grouped import grouped_mlp, grouped_tiles, grouped_traffic
from jax_tenon_tpu.kernels.grouped_routed import routed_mlp
from jax_tenon_tpu.kernels.grouped_visits import GroupedTiles
from jax_tenon_tpu.kernels.mlp import Mlp, Weight

BF16, F32, FP8 = jnp.bfloat16, jnp.float32, jnp.float8_e4m3fn
SMALL = GroupedTiles(rows=32, chunk=16, width=128)
FORMS = [  # rows, hidden, width, out, options
    (75, 128, 300, 130, {}),
    (96, 100, 250, 128, {"weights": FP8, "gated": False}),
    (1, 1, 1, 1, {"vectors": False}),
    (150, 33, 129, 7, {"dtype": F32, "weights": F32}),
]
CASES = list(zip(FORMS, [SMALL, SMALL, None, None], strict=True))


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def combine(up, gate=-3):
    """Exact on small integers, not symmetric, and not 0 at 0."""
    return abs(up) - 2 * gate + 1


def make_experts(
    rng, experts, rows, hidden, width, out, *, gated=True, vectors=True, dtype=BF16, weights=BF16
):
    """Small integers and powers of two, so that sums are exact in any order."""

    def weight(*shape):
        scale = rng.choice([1, 2], (experts, shape[1])).astype(F32) if vectors else None
        bias = rng.integers(-5, 5, (experts, shape[1])).astype(dtype) if vectors else None
        return Weight(rng.integers(-1, 2, (experts, *shape)).astype(weights), scale, bias)

    mlp = Mlp(weight(hidden, width), weight(width, out), weight(hidden, width) if gated else None)
    return rng.integers(-2, 3, (rows, hidden)).astype(dtype), mlp


def through_every_expert(x, mlp):
    """[experts, rows, out]."""

    def project(rows, weight):
        product = rows.astype(F32) @ weight.values.astype(F32)
        if weight.scale is None:
            return product
        return product * weight.scale[:, None] + weight.bias.astype(F32)[:, None]

    middle = combine(*(project(x, weight) for weight in (mlp.up, mlp.gate) if weight))
    return project(middle.astype(x.dtype), mlp.down)


def expected_groups(every, sizes):
    rows = every.shape[1]
    owners = np.repeat(np.arange(len(sizes)), np.clip(sizes, 0, rows))[:rows]
    result = np.zeros_like(every[0])
    result[: len(owners)] = every[owners, np.arange(len(owners))]
    return result


def expected_sums(x, every, choices, shares):
    chose = choices == np.arange(len(every))[:, None, None]
    return np.einsum("etk,eto->to", chose * shares, every).astype(x.dtype)


def grouped(**options):
    options = {"chip": IRONWOOD, "out_dtype": F32, "tiles": SMALL, "interpret": True} | options
    return jax.jit(lambda x, mlp, sizes: grouped_mlp(x, mlp, combine, jnp.asarray(sizes), **options))


def routed(**options):
    options = {"chip": IRONWOOD, "tiles": SMALL, "interpret": True} | options
    return jax.jit(lambda x, mlp, *routing: routed_mlp(x, mlp, combine, *routing, **options))


def checking(dma):
    return pltpu.InterpretParams(
        detect_races=True, out_of_bounds_reads="raise", uninitialized_memory="nan", dma_execution_mode=dma
    )


@pytest.mark.parametrize(("form", "tiles"), CASES)
def test_any_groups_are_exact(form, tiles):
    rng, rows = np.random.default_rng(0), form[0]
    x, mlp = make_experts(rng, 5, *form[:4], **form[4])
    run, every = grouped(tiles=tiles, out_dtype=x.dtype), through_every_expert(x, mlp)
    cases = [
        np.zeros(5),
        *(rows * np.eye(5)),
        [1] * 5,
        [rows, rows, 0, 0, 1],
        [-4, 3, 2**31 - 1, 2**31 - 1, 9],
    ]
    cases += [rng.multinomial(rng.integers(rows + 1), rng.dirichlet([0.4] * 5)) for _ in range(40)]
    for sizes in np.array(cases, np.int32):
        expected = expected_groups(every, sizes).astype(x.dtype)
        np.testing.assert_array_equal(run(x, mlp, sizes), expected, err_msg=str(sizes))


@pytest.mark.parametrize(("form", "tiles"), [*CASES, (FORMS[0], None)])
@pytest.mark.slow
def test_any_routing_is_exact(form, tiles):
    rng, shape = np.random.default_rng(1), (form[0], 3)
    x, mlp = make_experts(rng, 5, *form[:4], **form[4])
    run, every = routed(tiles=tiles), through_every_expert(x, mlp)
    cases = [np.full(shape, expert) for expert in (-1, 0, 4, 5)]
    cases += [rng.choice(np.arange(-1, 6), shape, p=rng.dirichlet([0.4] * 7)) for _ in range(20)]
    for choices in np.array(cases, np.int32):
        shares = rng.choice([-1, 0, 0.5, 2], shape).astype(F32)
        np.testing.assert_array_equal(run(x, mlp, choices, shares), expected_sums(x, every, choices, shares))


@pytest.fixture
def weights_read(monkeypatch):
    """Counts, for each value, the blocks of 128 by 24 or 24 by 128 that the interpreter fetches from HBM."""
    counts, get = collections.Counter(), interpreter.get

    @functools.wraps(get)
    def counting(*args, **kwargs):
        result = get(*args, **kwargs)
        block = jax.tree.leaves(result)[-1]
        if kwargs.get("input_name") is not None and sorted(block.shape) == [24, 128]:
            counts[float(block[0, 0])] += 1
        return result

    monkeypatch.setattr(interpreter, "get", counting)
    return counts


def numbered_experts(rows):
    """Every weight of expert e is e."""
    x, mlp = make_experts(np.random.default_rng(2), 5, rows, 24, 200, 24, vectors=False)
    return x // 2, jax.tree.map(lambda w: (np.ones_like(w) * np.arange(5)[:, None, None]).astype(BF16), mlp)


@pytest.mark.parametrize("dma", ["on_wait", "eager"])
@pytest.mark.standin
def test_groups_have_no_race_and_read_only_their_own_weights(dma, weights_read, capfd):
    x, mlp = numbered_experts(91)
    run = grouped(interpret=checking(dma))
    # A visit reads two blocks of three weights. Rows 19 to 43 cross a multiple of the tile, in one visit.
    for sizes, blocks in ([0, 19, 25, 0, 40], {1: 6, 2: 6, 4: 12}), ([0] * 5, {}):
        weights_read.clear()
        result = run(x, mlp, np.array(sizes, np.int32))
        np.testing.assert_array_equal(result, expected_groups(through_every_expert(x, mlp), sizes))
        assert weights_read == blocks
        assert not interpreter.races.races_found
    assert not capfd.readouterr().out


@pytest.mark.parametrize(("dma", "rows"), [("on_wait", 16), ("eager", 16), ("on_wait", 32)])
@pytest.mark.standin
def test_routing_has_no_race_and_reads_only_the_chosen_weights(dma, rows, weights_read, capfd):
    x, mlp = numbered_experts(18)
    run = routed(interpret=checking(dma), tiles=GroupedTiles(rows, rows, 128))
    busy = np.array([[1, 3]] * 3 + [[3, 3]] + [[3, -1]] * 14, np.int32)
    shares, every = np.full(busy.shape, 0.5, F32), through_every_expert(x, mlp)
    for choices, blocks in (busy, {1: 6, 3: 12 if rows < len(x) else 6}), (busy + 9, {}):
        weights_read.clear()
        np.testing.assert_array_equal(run(x, mlp, choices, shares), expected_sums(x, every, choices, shares))
        assert weights_read == blocks
        assert not interpreter.races.races_found
    assert not capfd.readouterr().out


@pytest.mark.slow
def test_a_row_of_nan_spoils_no_other():
    x, mlp = make_experts(np.random.default_rng(3), 2, 20, 8, 8, 8)
    x[[3, 19]] = np.nan
    choices = np.array([[0], [1]] * 9 + [[0], [-1]], np.int32)
    results = [routed(tiles=tiles)(x, mlp, choices, np.ones((20, 1), F32)) for tiles in (SMALL, None)]
    for result in grouped()(x, mlp, np.array([5, 9], np.int32)), *results:
        assert np.flatnonzero(np.isnan(np.asarray(result, F32)).any(1)).tolist() == [3]


def test_interpreted_form_exports_as_plain_stablehlo():
    x, mlp = make_experts(np.random.default_rng(4), 3, 20, 8, 130, 8)
    exported = jax.export.export(grouped(), platforms=["cpu"])(x, mlp, np.array([5, 0, 9], np.int32))
    assert "stablehlo.dot_general" in exported.mlir_module()
    assert "custom_call" not in exported.mlir_module()


def abstract_experts(rows, hidden, width):
    up, down = (
        Weight(jax.ShapeDtypeStruct((20, *shape), BF16)) for shape in [(hidden, width), (width, hidden)]
    )
    return jax.ShapeDtypeStruct((rows, hidden), BF16), Mlp(up, down, up)


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)
def test_traffic_and_tiles_follow_the_shapes(chip):
    traffic = functools.partial(grouped_traffic, chip=chip, out_dtype=BF16)
    assert traffic(*abstract_experts(2048, 6144, 2560)) == 2 * 6144 * (20 * 3 * 2560 + 3 * 2048)
    assert traffic(*abstract_experts(2048, 2**18, 2560)) is None
    assert traffic(*abstract_experts(0, 128, 128)) is None
    narrow, wide = (
        grouped_tiles(*abstract_experts(4096, hidden, 2560), chip=chip, out_dtype=BF16)[0]
        for hidden in (1024, 16384)
    )
    assert narrow.rows > wide.rows


def test_bad_operands_are_named():
    x, mlp = make_experts(np.random.default_rng(5), 2, 4, 8, 8, 8)
    with pytest.raises(ValueError, match="2 experts need 2 group sizes"):
        grouped()(x, mlp, np.zeros(3, np.int32))
    with pytest.raises(ValueError, match="whole chunks"):
        grouped(tiles=GroupedTiles(48, 32, 128))(x, mlp, np.zeros(2, np.int32))
