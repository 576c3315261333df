"""Whole programs under automatic and explicit sharding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformer
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_tenon.api.errors import InvalidProgramError, UnsupportedError
from jax_tenon.compiler.frontend.module import read_program
from jax_tenon.compiler.graph.ops import Op

X = np.random.default_rng(0).integers(-9, 9, (8, 8)).astype(np.float32)


def grid(shape=(2, 2), order=slice(None), kind=AxisType.Auto):
    devices = np.array(jax.devices()[: np.prod(shape)])[order]
    return Mesh(devices.reshape(shape), ("x", "y"), axis_types=(kind, kind))


def placed(*spec, mesh=None):
    return jax.device_put(X, NamedSharding(mesh or grid(), P(*spec)))


def test_a_training_step_gives_the_loss_and_gradients_of_one_device():
    meshes = [transformer.mesh_of(jax.devices(), count, count) for count in (2, 1)]
    sharded, whole = (transformer.training_step(mesh)(*transformer.inputs(mesh)) for mesh in meshes)
    assert sharded[1]["up"].addressable_shards[0].data.shape[-1] == transformer.SMALL.hidden // 2
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-6), sharded, whole)


def test_shardings_are_propagated_and_reported():
    compiled = jax.jit(lambda x, y: jax.jit(jnp.add)(x, y).T).lower(placed("x", "y"), X).compile()
    assert compiled.input_shardings[0][1].is_equivalent_to(NamedSharding(grid(), P("x", "y")), 2)
    assert compiled.output_shardings.is_equivalent_to(NamedSharding(grid(), P("y", "x")), 2)


@pytest.mark.parametrize("axes", [("x", "y"), ("y", "x")])
def test_a_product_is_split_and_its_sum_scattered(axes):
    product = jax.jit(jnp.dot, out_shardings=NamedSharding(grid(), P(None, axes)))
    arguments = placed(None, ("x", "y")), placed(("x", "y"))
    graph = read_program(product.lower(*arguments).as_text().encode()).graph
    assert [x.shape for x in graph.parameters] == [(8, 2), (2, 8)]
    assert [x.attribute.attributes["kind"] for x in graph.values if x.op is Op.CUSTOM_CALL] == [
        b"reduce_scatter"
    ]
    np.testing.assert_array_equal(product(*arguments), X @ X)


def test_a_shard_is_donated():
    x = jax.jit(jnp.negative)(placed("x", "y"))
    y = jax.jit(lambda v: v + 1, donate_argnums=0)(x)
    assert x.is_deleted()
    np.testing.assert_array_equal(y, 1 - X)


@pytest.mark.parametrize("seed", range(6))
def test_an_array_moves_to_a_mesh_with_another_order(seed):
    random = np.random.default_rng(seed)
    specs = [("x", "y"), ("y",), (None, ("y", "x")), (None, "x")]
    source, target = (specs[i] for i in random.integers(len(specs), size=2))
    sharding = NamedSharding(grid((4, 2) if seed % 2 else (2, 4), random.permutation(8)), P(*target))
    moved = jax.device_put(placed(*source, mesh=grid((2, 4), random.permutation(8))), sharding)
    for shard in moved.addressable_shards:
        np.testing.assert_array_equal(shard.data, X[shard.index])


def test_partial_sums_stay_partial_until_they_are_resharded():
    @jax.jit
    def products(x, y):
        partial = jnp.dot(x, y, out_sharding=P("x", unreduced={"y"}))
        return partial + partial, jax.reshard(partial, P(None, "y"))

    mesh = grid(kind=AxisType.Explicit)
    with jax.set_mesh(mesh):
        partial, whole = products(placed("x", "y", mesh=mesh), placed("y", mesh=mesh))
    np.testing.assert_array_equal(partial.addressable_shards[1].data, 2 * X[:4, 4:] @ X[4:])
    np.testing.assert_array_equal(whole, X @ X)


@pytest.mark.parametrize("function", [jnp.ones_like, lambda x: x.max(0), lambda x: x.sum(0), jnp.square])
def test_any_value_may_be_made_unreduced(function):
    rank = np.ndim(function(X))

    def partial(x):
        sharding = NamedSharding(mesh, P(*[None] * rank, unreduced={"x"}))
        return jax.reshard(function(x), sharding)

    mesh = grid(kind=AxisType.Explicit)
    with jax.set_mesh(mesh):
        shards = jax.jit(partial)(placed("x", mesh=mesh)).addressable_shards
    np.testing.assert_array_equal(np.add(shards[0].data, np.asarray(shards[2].data)), function(X))


@pytest.mark.parametrize(
    "function",
    [jnp.sum, lambda x: x.prod(0), lambda x: jax.lax.reduce(x, np.complex64(1j), jax.lax.add, (0,))],
)
def test_complex_numbers_are_reduced_across_devices(function):
    reduced = jax.jit(lambda x: function(1 + x * 0.125j))
    np.testing.assert_allclose(reduced(placed("x", "y")), reduced(X), rtol=1e-5)


@pytest.mark.parametrize(("manual", "distinct"), [((), 1), (("y",), 2), (("x", "y"), 4)])
def test_copies_of_a_stateful_draw_are_equal(manual, distinct):
    def draw(x):
        return x + jax.lax.rng_uniform(0.0, 1.0, x.shape)

    if manual:
        spec = P(manual)
        draw = jax.shard_map(draw, mesh=grid(), in_specs=spec, out_specs=spec, axis_names=set(manual))
    shards = jax.jit(draw)(jax.device_put(0 * X, NamedSharding(grid(), P()))).addressable_shards
    drawn = {(str(shard.index), np.asarray(shard.data).tobytes()) for shard in shards}
    assert len(drawn) == len({numbers for _, numbers in drawn}) == distinct


def test_a_callback_runs_once_on_the_whole_array():
    seen, last = [], jax.device_put(X, jax.devices()[3]).sharding

    def note(x):
        seen.append(np.array(x))
        return x[::-1]

    @jax.jit
    def function(x):
        jax.debug.callback(note, x)
        return x + io_callback(note, jax.ShapeDtypeStruct(x.shape, x.dtype), x, sharding=last, ordered=True)

    np.testing.assert_array_equal(function(placed("x", "y")), X + X[::-1])
    jax.effects_barrier()
    np.testing.assert_array_equal(seen, [X, X])


def test_a_callback_in_a_map_runs_on_each_device():
    seen = []

    def local(x):
        jax.debug.callback(lambda v: seen.append(float(jnp.sum(v))), x)
        return x

    with jax.set_mesh(grid()):
        jax.jit(jax.shard_map(local, out_specs=P(("x", "y")), in_specs=P(("x", "y"))))(X)
    jax.effects_barrier()
    assert sorted(seen) == sorted(X.reshape(4, -1).sum(1))


def test_a_value_tells_its_sharding():
    seen = []
    jax.jit(lambda x: (jax.debug.inspect_array_sharding(x.T, callback=seen.append), x)[1])(placed("x"))
    (sharding,) = seen
    assert sharding.is_equivalent_to(NamedSharding(grid(), P(None, "x")), 2)


def test_a_function_with_a_custom_partitioner():
    function = custom_partitioning(lambda x: jnp.cumsum(x, 1))
    function.def_partition(partition=None, sharding_rule="i j -> i j")
    np.testing.assert_array_equal(jax.jit(function)(placed("x", "y")), X.cumsum(1))


def test_a_program_for_gspmd_is_refused():
    module = """module attributes {mhlo.num_partitions = 2 : i32} {
      func.func @main(%x: tensor<4xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}) -> tensor<4xf32> {
        return %x : tensor<4xf32>
      }
    }"""
    with pytest.raises(UnsupportedError, match="jax_use_shardy_partitioner"):
        read_program(module.encode())


def read_sharded(statement):
    """The statement makes %y of %x, which is split in four."""
    return read_program(
        f"""module attributes {{mhlo.num_partitions = 4 : i32}} {{
          sdy.mesh @m = <["x"=4]>
          func.func @main(%x: tensor<8xf32> {{sdy.sharding = #sdy.sharding<@m, [{{"x"}}]>}})
              -> tensor<8xf32> {{
            %y = {statement}
            return %y : tensor<8xf32>
          }}
        }}""".encode()
    )


def test_an_unknown_call_gets_the_whole_array_whatever_its_name():
    graph = read_sharded("stablehlo.custom_call @Qr(%x) : (tensor<8xf32>) -> tensor<8xf32>").graph
    (call,) = (x.attribute for x in graph.values if x.op is Op.CUSTOM_CALL and x.attribute.target == "Qr")
    assert call.operand_types[0].shape == (8,)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ('sdy.sharding_constraint %x <mesh<["q"=8]>, [{"q"}]> : tensor<8xf32>', "does not suit 4 partitions"),
        ("stablehlo.custom_call @tenon.ragged_dot(%x) : (tensor<8xf32>) -> tensor<8xf32>", "malformed"),
    ],
)
def test_a_malformed_program_is_refused(statement, message):
    with pytest.raises(InvalidProgramError, match=message):
        read_sharded(statement)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, jnp.bfloat16])
@pytest.mark.parametrize("result", [P(), P("y")])
def test_partial_products_do_not_overflow_and_nothing_is_gathered(dtype, result):
    """One device has all the twos of a row, and another all the halves."""
    x = np.tile(np.array([2, 0.5], dtype), (4, 50_000, 1))
    x = jax.device_put(x, NamedSharding(grid(), P(None, None, "y")))
    product = (
        jax.jit(lambda x: x.prod((1, 2)), out_shardings=NamedSharding(grid(), result)).lower(x).compile()
    )
    np.testing.assert_array_equal(product(x), np.ones(4, dtype))
    assert product.memory_analysis().temp_size_in_bytes < x.nbytes
