"""Runs rewritten programs on Tenon's CPU backend, with the kernels interpreted, against stock."""

import base64
import functools
import io
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.backend import get_backend, get_compile_options
from jax.extend.mlir import serialize_portable_artifact
from jaxlib import xla_client
from jaxlib.mlir.dialects import stablehlo

from jax_tenon.forwarding import parse_module
from jax_tenon_tpu.chips import IRONWOOD
from jax_tenon_tpu.rewriting import fusing, rewrite

BF16, F32, FP8 = jnp.bfloat16, jnp.float32, jnp.float8_e4m3fn


def arrays(*shapes, dtype=BF16, seed=0):
    """The first is an input. The others are scaled, so that a product is about as large as its input."""
    rng = np.random.default_rng(seed)
    scales = [1] + [shape[-2] ** -0.5 if len(shape) > 1 else 1 for shape in shapes[1:]]
    return [(rng.standard_normal(x) * scale).astype(dtype) for x, scale in zip(shapes, scales, strict=True)]


def layer(tokens=(24,), hidden=16, width=160, out=16, experts=(), **options):
    inner = (*experts, hidden, width)
    return arrays((*tokens, hidden), inner, inner, (*experts, width, out), **options)


def artifact(function, *arguments, version=None):
    """What JAX hands to Compile."""
    lowered = jax.jit(function, keep_unused=True).trace(*arguments).lower(lowering_platforms=("tpu",))
    lowered.compiler_ir().operation.write_bytecode(stream := io.BytesIO())
    return serialize_portable_artifact(stream.getvalue(), version or stablehlo.get_current_version(), True)


@functools.cache
def stock_client():
    return xla_client.make_cpu_client()


def run(client, code, arguments):
    device = client.local_devices()[0]
    executable = client.compile_and_load(code, xla_client.DeviceList((device,)), get_compile_options(1, 1))
    return [np.asarray(x) for x in executable.execute([jax.device_put(x, device) for x in arguments])]


def assert_close(actual, expected, tolerance=0.02):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def check_fused(function, *arguments, count=1, tolerance=0.02):
    code = artifact(function, *arguments)
    result = rewrite(code, IRONWOOD, interpret=True)
    assert sum(x.rewritten for x in result.findings) == count, result.findings
    assert "@tenon_mlp" in str(parse_module(result.code))
    on_stock = jax.device_put(arguments, stock_client().local_devices()[0])
    expected = [np.asarray(x) for x in jax.tree.leaves(jax.jit(function)(*on_stock))]
    for pair in zip(run(get_backend("tenon_cpu"), result.code, arguments), expected, strict=True):
        assert_close(*pair, tolerance)
    return result


def check_refused(reason, function, *arguments, temporary=False):
    """The same bytes cannot give another answer."""
    code = artifact(function, *arguments)
    result = rewrite(code, IRONWOOD, interpret=True)
    assert result.code is code
    assert any(re.search(reason, x.reason) for x in result.findings), result.findings
    assert result.temporary == temporary


def for_the_chip(function, *arguments):
    result = rewrite(artifact(function, *arguments), IRONWOOD, interpret=False)
    return str(parse_module(result.code)), result.findings


def swiglu(x, gate, up, down):
    return (nn.silu(x @ gate) * (x @ up)) @ down


def experts(x, gate, up, down, sizes):
    inner = nn.silu(lax.ragged_dot(x, gate, sizes)) * lax.ragged_dot(x, up, sizes)
    return lax.ragged_dot(inner, down, sizes)


def clamped_swiglu(gate, up):
    gate = jnp.minimum(gate, 1.5)
    return gate * nn.sigmoid(1.702 * gate) * (jnp.clip(up, -1, 1) + 1)


ACTIVATIONS = {
    "relu": nn.relu,
    "squared relu": lambda h: jnp.square(nn.relu(h)),
    "gelu": nn.gelu,
    "exact gelu": functools.partial(nn.gelu, approximate=False),
    "erf": lax.erf,
    "silu": nn.silu,
    "sigmoid": nn.sigmoid,
    "tanh": jnp.tanh,
    "leaky relu": nn.leaky_relu,
    "elu": nn.elu,
    "mish": nn.mish,
    "hard swish": nn.hard_swish,
    "mask": lambda h: h * (h > 0.25),
    "none": lambda h: h,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.slow
def test_an_activation_is_replayed_to_float32_accuracy(name):
    x, up, _, down = layer(dtype=F32)
    check_fused(lambda x, up, down: ACTIVATIONS[name](x @ up) @ down, x, up, down, tolerance=2e-6)


def wide(x, weights):
    return jnp.dot(x, weights, preferred_element_type=F32)


def in_a_loop(x, gate, up, down):
    return lax.fori_loop(0, 2, lambda _, x: x + swiglu(x, gate, up, down), x)


def in_a_branch(x, gate, up, down):
    return lax.cond(x[0, 0] < 100, swiglu, lambda x, *_: x, x, gate, up, down)


def across_calls(x, gate, up, down):
    linear = jax.jit(lambda x, weights: x @ weights)
    return linear(nn.gelu(linear(x, gate)) * linear(x, up), down)


def in_a_call_with_a_norm(x, gate, up, down):
    block = jax.jit(lambda x: swiglu(nn.standardize(x), gate, up, down))
    return block(block(x))


GATED = {
    "clamped": lambda x, g, u, d: clamped_swiglu(x @ g, x @ u) @ d,
    "float32 inside": lambda x, g, u, d: wide((nn.silu(wide(x, g)) * wide(x, u)).astype(BF16), d),
    "einsum": lambda x, g, u, d: jnp.einsum("tw,wo->to", nn.relu(jnp.einsum("th,hw->tw", x, g)) * (x @ u), d),
    "flattened": lambda x, g, u, d: (nn.relu(x.reshape(4, 6, 16) @ g).reshape(24, 160)) @ d,
    "bfloat16 at the highest precision": lambda x, g, u, d: jnp.dot(nn.relu(x @ g), d, precision="highest"),
    "loop": in_a_loop,
    "branch": in_a_branch,
    "calls": across_calls,
    "call with a norm": in_a_call_with_a_norm,
}


@pytest.mark.parametrize("name", GATED)
@pytest.mark.slow
def test_ways_to_write_it(name):
    check_fused(GATED[name], *layer())


@pytest.mark.parametrize("tokens", [(), (1,), (1, 1), (3, 7), (1030,)])
@pytest.mark.slow
def test_any_leading_axes(tokens):
    def biased(x, gate, up, down, first, second):
        return (nn.silu(x @ gate + first) * (x @ up)) @ down + second

    check_fused(biased, *layer(tokens, 9, 131, 5), *arrays((131,), (5,), seed=1))


@pytest.mark.slow
def test_two_mlps_of_one_token_that_are_added():
    def both(x, gate, up, down):
        return swiglu(x, gate, up, down) + swiglu(x, up, gate, down)

    check_fused(both, *layer((1,)), count=2)


@pytest.mark.slow
def test_in_a_chain_the_widest_intermediates_are_fused():
    def chain(x, *weights):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x)

    arguments = arrays((24, 8), (8, 16), (16, 200), (200, 16), (16, 300), (300, 8))
    findings = check_fused(chain, *arguments, count=2).findings
    assert [re.findall(r"\d+\]", x.subject)[1] for x in findings] == ["200]", "300]"]


def test_a_residual_stream_is_no_candidate():
    def model(x, *weights):
        return functools.reduce(lambda x, _: x + swiglu(x, *weights), range(6), x)

    text, findings = for_the_chip(model, *layer())
    assert [x.rewritten for x in findings] == [True] * 6 and text.count("@tpu_custom_call") == 1


@pytest.mark.parametrize("halves", [lambda h: jnp.split(h, 2, -1), lambda h: (h[:, 1::2], h[:, ::2])])
@pytest.mark.slow
def test_gate_and_up_in_one_weight_are_fused_if_that_pays_for_the_copy(halves):
    def packed(x, both, bias, down):
        return clamped_swiglu(*halves(x @ both + bias)) @ down

    check_fused(packed, *arrays((64, 16), (16, 260), (260,), (130, 16)))
    check_refused("copy weights", packed, *arrays((2, 16), (16, 260), (260,), (130, 16)))


@pytest.mark.parametrize(
    "linear",
    [
        lambda x, w, scale: (x @ w.astype(BF16)) * scale.astype(BF16),
        lambda x, w, scale: x @ (w.astype(F32) * scale).astype(BF16),
        lambda x, w, scale: (wide(x, w.astype(BF16)) * scale[0]).astype(BF16),
    ],
)
@pytest.mark.slow
def test_fp8_weights_reach_the_kernel_as_they_are(linear):
    def quantised(x, up, down, first, second):
        return linear(nn.relu(linear(x, up, first)), down, second)

    x, up, _, down = layer()
    arguments = x, up.astype(FP8), down.astype(FP8), *arrays((160,), (16,), dtype=F32, seed=1)
    check_fused(quantised, *arguments)
    assert re.search(r"@tpu_custom_call.*f8E4M3FN.*f8E4M3FN", for_the_chip(quantised, *arguments)[0])


@pytest.mark.parametrize("sizes", [[10, 0, 27, 11], [0, 0, 48, 0], [0, 5, 0, 3]])
def test_experts(sizes):
    def biased(x, gate, up, down, sizes, first, second):
        inner = nn.sigmoid(lax.ragged_dot(x, gate, sizes) + first) * (lax.ragged_dot(x, up, sizes) + 1)
        return lax.ragged_dot(inner, down, sizes) + second

    check_fused(biased, *layer((48,), experts=(4,)), np.int32(sizes), *arrays((160,), (16,), seed=1))


def test_experts_with_fp8_weights():
    def quantised(x, gate, up, down, sizes, inner, outer):
        scaled = ((w.astype(BF16) * s[:, None]) for w, s in ((gate, inner), (up, inner), (down, outer)))
        return experts(x, *scaled, sizes)

    x, *weights = layer((48,), experts=(3,))
    scales = arrays((3, 160), (3, 16), seed=1)
    check_fused(quantised, x, *(w.astype(FP8) for w in weights), np.int32([20, 3, 25]), *scales)


def test_ragged_dot_as_text_for_the_chip_and_for_tenon():
    arguments = *layer((48,), experts=(3,)), np.int32([20, 0, 28])
    traced = jax.jit(experts).trace(*arguments)
    with jax.default_device(jax.devices("tenon_cpu")[0]):
        texts = traced.lower(lowering_platforms=("tpu",)).as_text(), traced.lower().as_text()
    for text, name in zip(texts, ("chlo.ragged_dot", "tenon.ragged_dot"), strict=True):
        code = rewrite(text.encode(), IRONWOOD, interpret=False).code.decode()
        assert name in text and name not in code and code.count("@tpu_custom_call") == 1


def test_an_artifact_keeps_its_version():
    result = rewrite(artifact(swiglu, *layer(), version="1.10.0"), IRONWOOD, interpret=False)
    assert b"StableHLO_v1.10.0" in result.code[:32] and b"tpu_custom_call" in result.code


def biased_layer(x, weights):
    *matrices, bias = weights
    return x + (swiglu(x, *matrices) + bias), None


def at_layer(choose):
    def function(x, gate, up, down, _):
        index = choose(x)
        return swiglu(x, gate[index], up[index], down[index])

    return function


STACKED = {
    "scan": (1, lambda x, *stacks: lax.scan(biased_layer, x, stacks)[0]),
    "unrolled": (2, lambda x, g, u, d, _: swiglu(swiglu(x, g[2], u[2], d[2]), g[1], u[1], d[1])),
    "out of range": (1, at_layer(lambda x: x.argmax() + 3)),
    "from the end": (1, at_layer(lambda x: x.argmax() % 2 - 2)),
}


@pytest.mark.parametrize("name", STACKED)
def test_stacked_weights_are_not_copied(name):
    (count, function), arguments = STACKED[name], [*layer((5,), experts=(3,)), *arrays((3, 16), seed=1)]
    findings = check_fused(function, *arguments, count=count).findings
    assert not any("copy" in x.reason for x in findings)
    assert re.search(r"@tpu_custom_call(.*<3x(16x160|160x16)xbf16){3}", for_the_chip(function, *arguments)[0])


def test_weights_from_different_layers_would_be_copied():
    check_refused("copy weights", lambda x, g, u, d: swiglu(x, g[0], u[0], d[1]), *layer((5,), experts=(3,)))


def test_sizes_of_64_bits():
    with jax.enable_x64(True):
        check_fused(experts, *layer((48,), experts=(3,)), np.int64([20, 3, 25]))


def test_an_unsigned_layer_past_the_end_is_the_last():
    def function(x, gate, up, down, index):
        return swiglu(x, *(lax.dynamic_index_in_dim(w, index, keepdims=False) for w in (gate, up, down)))

    x, *stacks = layer((5,), experts=(3,))
    arguments = x, *stacks, np.uint32(2**32 - 1)
    result = rewrite(artifact(function, *arguments), IRONWOOD, interpret=True)
    assert [each.rewritten for each in result.findings] == [True]
    (actual,) = run(get_backend("tenon_cpu"), result.code, arguments)
    assert_close(actual, np.asarray(swiglu(*(jnp.asarray(a) for a in (x, *(w[-1] for w in stacks))))))


def test_erfc_keeps_the_digits_of_its_tail():
    x, up, _, down = layer(dtype=F32)
    check_fused(lambda x, u, d: jnp.log(lax.erfc(1.5 * (x @ u) + 1)) @ d, x, up, down, tolerance=1e-5)


OUT_IN = {
    "transposed": (lambda x, w, s: x @ w.T, BF16),
    "einsum": (lambda x, w, s: jnp.einsum("ti,oi->to", x, w) * s, BF16),
    "fp8": (lambda x, w, s: x @ (w.astype(BF16) * s[:, None]).T, FP8),
    "fp8, transposed first": (lambda x, w, s: x @ (w.T.astype(BF16) * s), FP8),
}


@pytest.mark.parametrize("name", OUT_IN)
@pytest.mark.parametrize("width", [128, 200])
@pytest.mark.slow
def test_weights_that_are_out_by_in(name, width):
    linear, dtype = OUT_IN[name]

    def mlp(x, up, down, first, second):
        return linear(nn.relu(linear(x, up, first)), down, second)

    x, up, _, down = layer(hidden=128, width=width, out=128)
    weights = (w.T.astype(dtype, order="C") for w in (up, down))
    (finding,) = check_fused(mlp, x, *weights, *arrays((width,), (128,), seed=1)).findings
    assert "copy" not in finding.reason


@pytest.mark.parametrize(
    "function",
    [
        lambda x, g, u, d, sizes: experts(x, g.mT, u.mT, d.mT, sizes),
        lambda x, g, u, d, _: swiglu(x, g[1].T, u[1].T, d[1]),
    ],
)
def test_experts_and_stacks_that_are_out_by_in(function):
    (finding,) = check_fused(function, *layer((48,), 128, 128, 128, (3,)), np.int32([20, 3, 25])).findings
    assert "copy" not in finding.reason


@pytest.mark.parametrize("trades_rows", [False, True])
def test_rows_for_other_devices_experts_cost_nothing(trades_rows):
    """With every row in a group, reading these weights again would outweigh the intermediates."""
    mesh, whole, split = jax.sharding.AbstractMesh((8,), ("e",)), jax.P(), jax.P("e")
    specs = whole, *[split] * 4
    shapes = (32768, 6144), (160, 6144, 2560), (160, 6144, 2560), (160, 2560, 6144), (160,)
    arguments = [
        jax.ShapeDtypeStruct(shape, BF16 if shape[1:] else jnp.int32, sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in zip(shapes, specs, strict=True)
    ]

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
    def summed(x, *local):
        rows = lax.all_to_all(x, "e", 0, 0, tiled=True) if trades_rows else x
        return lax.psum(jax.jit(experts)(rows, *local), "e")

    _, (finding,) = for_the_chip(summed, *arguments)
    assert finding.rewritten != trades_rows
    assert f"with {32768 if trades_rows else 4096:,} rows in groups" in finding.reason


def shared(use):
    def function(x, gate, up, down):
        inner = nn.relu(before := x @ up)
        return use(before, inner, inner @ down)

    return function


def between(activation):
    return lambda x, gate, up, down: activation(x @ up) @ down


NEAR_MISSES = [
    ("is returned", shared(lambda before, inner, result: (inner, result))),
    ("is returned", shared(lambda before, inner, result: (before, result))),
    ("needed by `convert`", shared(lambda before, inner, result: result + before.sum())),
    (
        "needed by `dot_general`",
        shared(lambda before, inner, result: (result, jnp.einsum("tw,to->wo", inner, result))),
    ),
    ("for a gradient", jax.value_and_grad(lambda *all: swiglu(*all).astype(F32).sum(), (1, 2, 3))),
    ("different inputs", lambda x, g, u, d: (nn.silu(x @ g) * (x[::-1] @ u)) @ d),
    ("3 products", lambda x, g, u, d: ((x @ g) * (x @ u) + x @ (g + u)) @ d),
    ("`reduce`", between(nn.softmax)),
    ("standardize` between", between(nn.standardize)),
    ("`reverse`", between(lambda h: h[:, ::-1])),
    ("`reshape`", between(lambda h: nn.relu(h.reshape(160, 24)).reshape(24, 160))),
    ("drops tokens", between(lambda h: h[:5])),
    ("`optimization_barrier`", between(lax.optimization_barrier)),
    ("computes in f8", between(lambda h: h.astype(FP8).astype(BF16))),
    ("computes in i32", between(lambda h: h.astype(jnp.int32).astype(BF16))),
    ("`iota`", between(lambda h: h + jnp.arange(24, dtype=BF16)[:, None])),
    ("`@tanh`", between(lambda h: h + jax.ffi.ffi_call("tanh", h)(h))),
    ("transposed", lambda x, g, u, d: jnp.einsum("tw,to->wo", nn.relu(x @ u), x)),
    ("algorithm", lambda x, g, u, d: jnp.dot(nn.relu(x @ u), d, precision="BF16_BF16_F32")),
    ("input is bf16 and the intermediate f32", lambda x, g, u, d: nn.relu(wide(x, u)) @ d.astype(F32)),
]


@pytest.mark.parametrize(("reason", "function"), NEAR_MISSES)
def test_a_near_miss_is_left_alone(reason, function):
    check_refused(reason, function, *layer())


@pytest.mark.parametrize("shape", [(24, 1), (24, 24)])
def test_a_bias_of_another_shape_is_left_alone(shape):
    arguments = arrays((24, 24), (24, 24), (24, 24), shape)
    check_refused("another array", lambda x, up, down, bias: nn.relu(x @ up + bias) @ down, *arguments)


def test_other_operands_are_left_alone():
    check_refused("batched weights", jax.vmap(swiglu), *layer((2, 24), experts=(2,)))
    check_refused("does not multiply i8", between(nn.relu), *layer(dtype=np.int8))
    check_refused("does not multiply f16", swiglu, *layer(dtype=np.float16))
    check_refused("empty", swiglu, *layer((0,)))
    check_refused("as a weight", lambda x, up: (h := nn.relu(x @ up)) @ h, *arrays((24, 8), (8, 24)))
    mixed = lambda x, g, u, d: jnp.dot(nn.relu(x @ u), d, precision="highest")  # noqa: E731
    check_refused("different precisions", mixed, *layer(dtype=F32))


def test_experts_that_nearly_match_are_left_alone():
    x, up, _, down = layer((48,), experts=(3,))
    sizes = np.int32([20, 3, 25])

    def regrouped(x, up, down, sizes):
        return lax.ragged_dot(nn.relu(lax.ragged_dot(x, up, sizes)), down, sizes[::-1])

    check_refused("different group sizes", regrouped, x, up, down, sizes)
    check_refused("only some", lambda x, u, d, s: lax.ragged_dot(x, u, s) @ d[0], x, up, down, sizes)


def test_the_cost_model_counts_weights_that_are_read_again_or_copied():
    def shapes(tokens, hidden, width, dtype=BF16):
        weights = (hidden, width), (hidden, width), (width, hidden)
        return jax.ShapeDtypeStruct((tokens, hidden), BF16), *(
            jax.ShapeDtypeStruct(x, dtype) for x in weights
        )

    check_refused("nothing to gain", swiglu, *shapes(4096, 6144, 2560))
    converted = lambda x, *weights: swiglu(x, *(w.astype(BF16) for w in weights))  # noqa: E731
    check_refused("copy weights", converted, *shapes(8, 1024, 4096, F32))
    check_refused("copy weights", lambda x, g, u, d: swiglu(x, d.T, u, d), *shapes(8, 1024, 4096))


@pytest.mark.parametrize("precision", ["default", "high", "highest"])
def test_float32_keeps_its_precision(precision):
    with jax.default_matmul_precision(precision):
        text, _ = for_the_chip(swiglu, *layer(dtype=F32))
    kernel = base64.b64decode(re.search(r"body\\22: ?\\22(.*?)\\22", text)[1])
    assert (b"contract_precision<fp32>" in kernel) == (precision != "default")


def test_a_partitioned_program_is_rewritten_only_where_every_axis_is_manual():
    mesh, whole = jax.sharding.AbstractMesh((2, 2), ("a", "b")), jax.P()
    placed = jax.NamedSharding(mesh, whole)
    arguments = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed) for x in layer()]

    def manual(function, *axes):
        return jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=set(axes))

    check_refused("partitioned", swiglu, *arguments)
    check_refused("partitioned", manual(swiglu, "a"), *arguments)
    text, _ = for_the_chip(lambda *all: manual(swiglu, "a", "b")(*all) + swiglu(*all), *arguments)
    assert (text.count("@tpu_custom_call"), text.count("stablehlo.dot_general")) == (1, 3)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_shard_map_over_experts_agrees_with_stock(axis_type):
    """Both programs run on XLA:CPU, which has several devices here."""
    client = xla_client.make_cpu_client(num_devices=2)
    mesh = jax.sharding.Mesh(np.array(client.devices()), ("experts",), axis_types=(axis_type,))
    specs = jax.P(), *[jax.P("experts")] * 4
    given = *layer((48,), experts=(4,)), np.int32([20, 3, 0, 48])
    arguments = [
        jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(given, specs, strict=True)
    ]

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=jax.P())
    def summed(*local):
        return lax.psum(experts(*local), "experts")

    result = rewrite(artifact(summed, *arguments), IRONWOOD, interpret=True)
    assert [x.rewritten for x in result.findings] == [True]
    options = get_compile_options(1, 2)
    options.executable_build_options.use_spmd_partitioning = True
    options.executable_build_options.use_shardy_partitioner = True
    executable = client.compile_and_load(result.code, xla_client.DeviceList(tuple(client.devices())), options)
    (shards,) = executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
    assert_close(np.asarray(shards[1]), np.asarray(jax.jit(summed)(*arguments)))


def test_work_that_is_placed_on_the_host_is_left_alone():
    def on_host(*arguments):
        with set_xla_metadata(_xla_compute_type="host"):
            return jax.jit(swiglu)(*arguments)

    check_refused("off the TensorCore", on_host, *layer())


def test_the_callers_context_does_not_reach_the_kernel():
    code = artifact(swiglu, *layer((17,)))

    def rewritten():
        fusing.kernel_module.cache_clear()
        fusing.kernel_traffic.cache_clear()
        return str(parse_module(rewrite(code, IRONWOOD, interpret=True).code))

    seen = []
    mesh = jax.sharding.AbstractMesh((2,), ("a",))
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), jax.sharding.use_abstract_mesh(mesh):
        inside = jax.shard_map(lambda x: seen.append(rewritten()) or x, in_specs=jax.P(), out_specs=jax.P())
        jax.eval_shape(inside, 1.0)
    assert seen == [rewritten()] and "@tenon_mlp" in seen[0]


def test_a_program_without_products_is_not_even_parsed(monkeypatch):
    monkeypatch.delattr(fusing, "parse_module")
    code = artifact(jnp.tanh, np.ones(3))
    result = rewrite(code, IRONWOOD, interpret=False)
    assert result.code is code and not result.findings


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="this JAX has no fma")
def test_a_kernel_that_cannot_be_lowered_does_not_stop_the_others():
    def both(x, gate, up, down):
        return between(lambda h: lax.fma(h, h, h))(x, gate, up, down), swiglu(x, gate, up, down)

    _, (first, second) = for_the_chip(both, *layer(dtype=F32))
    assert "Pallas cannot lower" in first.reason and second.rewritten


def test_a_failure_leaves_the_program_unchanged(monkeypatch):
    monkeypatch.setattr(fusing, "kernel_module", lambda *_: b"no module")
    check_refused("the rewrite failed", swiglu, *layer(), temporary=True)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_random_mlps(seed):
    rng = np.random.default_rng(seed)
    tokens, hidden, width, out = (
        16 * int(rng.integers(1, 5)),
        *(int(x) for x in rng.integers(1, (30, 300, 30))),
    )
    width, is_grouped = width + 130, seed % 2
    first, second = rng.choice(sorted(set(ACTIVATIONS) - {"mask"}), 2)
    is_gated, has_scale, has_bias, has_last_bias = rng.integers(0, 2, 4)
    sizes = rng.multinomial(tokens + seed % 3, rng.dirichlet([0.4] * 4))[:3].astype(np.int32)

    def mlp(x, gate, up, down, sizes, scale, bias, last_bias):
        product = functools.partial(lax.ragged_dot, group_sizes=sizes) if is_grouped else jnp.dot
        inner = product(x, up) * scale if has_scale else product(x, up)
        inner = ACTIVATIONS[first](bias + inner if has_bias else inner)
        result = product(inner * ACTIVATIONS[second](product(x, gate)) if is_gated else inner, down)
        return result + last_bias if has_last_bias else result

    options = {"dtype": F32, "seed": seed}
    weights = layer((tokens + seed % 3,), hidden, width, out, (3,) * is_grouped, **options)
    check_fused(mlp, *weights, sizes, *arrays((width,), (width,), (out,), **options), tolerance=1e-5)
