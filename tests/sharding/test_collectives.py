"""StableHLO's collectives on replicas, with no partitioner, against NumPy."""

import threading

import jax
import ml_dtypes
import numpy as np
import pytest
from jax._src import compiler
from jaxlib import xla_client

DEVICES = 4
NAMES = {"float32": "f32", "int32": "i32", "bfloat16": "bf16", "int8": "i8", "complex64": "complex<f32>"}
GROUPS = [[[0, 1, 2, 3]], [[2, 0], [3, 1]], [[3], [2], [1], [0]]]


def tensor(dtype, *shape):
    return f"tensor<{''.join(f'{n}x' for n in shape)}{NAMES[np.dtype(dtype).name]}>"


def listed(rows):
    return f"dense<{rows}> : tensor<{len(rows)}x{len(rows[0])}xi64>"


def combiner(op, dtype):
    t = tensor(dtype)
    return f"({{ ^bb0(%p: {t}, %q: {t}): %c = stablehlo.{op} %p, %q : {t} stablehlo.return %c : {t} }})"


def load(body, given, returned, replicas=DEVICES):
    """`body` turns %x into %y."""
    text = f"""module attributes {{mhlo.num_replicas = {DEVICES} : i32}} {{
      func.func @main(%x: {given}) -> {returned} {{ {body}
        return %y : {returned} }} }}"""
    devices = jax.devices()[:replicas]
    options = compiler.get_compile_options(replicas, 1, np.array(devices)[:, None])
    executable = devices[0].client.compile_and_load(text, xla_client.DeviceList(tuple(devices)), options)

    def run(shares):
        mesh = jax.sharding.Mesh(devices, "r")
        whole = jax.make_array_from_single_device_arrays(
            shares.shape[1:], jax.NamedSharding(mesh, jax.P()), list(map(jax.device_put, shares, devices))
        )
        (results,) = executable.execute_sharded([whole]).disassemble_into_single_device_arrays()
        return np.stack(results)

    return run


def collective(op, attributes, shares, expected, region=""):
    given, returned = (tensor(shares.dtype, *x.shape[1:]) for x in (shares, expected))
    body = f'%y = "stablehlo.{op}"(%x) {region} {{{attributes}}} : ({given}) -> {returned}'
    np.testing.assert_array_equal(load(body, given, returned)(shares), expected)


def data(dtype, *shape):
    return np.random.default_rng(0).integers(-3, 4, (DEVICES, *shape)).astype(dtype)


def by_group(groups, shares, function):
    """`function` takes a group's shares and a member's position."""
    results = {rank: function(shares[group], i) for group in groups for i, rank in enumerate(group)}
    return np.stack([results[rank] for rank in range(DEVICES)]).astype(shares.dtype)


@pytest.mark.parametrize("groups", GROUPS, ids=str)
@pytest.mark.parametrize("size", [3, 70_001])
@pytest.mark.parametrize(
    ("op", "dtype", "fold"),
    [
        ("add", np.float32, np.sum),
        ("add", ml_dtypes.bfloat16, np.sum),
        ("multiply", np.complex64, np.prod),
        ("maximum", np.int8, np.max),
        ("subtract", np.int32, np.subtract.reduce),
    ],
)
def test_all_reduce(groups, size, op, dtype, fold):
    shares = data(dtype, size)
    expected = by_group(groups, shares, lambda x, _: fold(x, 0))
    collective("all_reduce", f"replica_groups = {listed(groups)}", shares, expected, combiner(op, dtype))


def test_a_sum_too_large_for_the_caches():
    shares, attributes = data(np.int32, 1_100_003), f"replica_groups = {listed(GROUPS[0])}"
    expected = by_group(GROUPS[0], shares, lambda x, _: x.sum(0))
    collective("all_reduce", attributes, shares, expected, combiner("add", np.int32))


@pytest.mark.parametrize("groups", GROUPS, ids=str)
@pytest.mark.parametrize("width", [1, 5000])
def test_gathers_and_scatters(groups, width):
    shares, count, named = data(np.float32, 4, 8, width), len(groups[0]), f"replica_groups = {listed(groups)}"

    def part(x, i):
        return np.split(x, count, 1)[i]

    gathered = by_group(groups, shares, lambda x, _: np.concatenate(x, 1))
    collective("all_gather", f"{named}, all_gather_dim = 1", shares, gathered)
    swapped = by_group(groups, shares, lambda x, i: np.concatenate([part(each, i) for each in x], 0))
    axes = f"split_dimension = 1, concat_dimension = 0, split_count = {count}"
    collective("all_to_all", f"{named}, {axes}", shares, swapped)
    for op, fold in (("add", np.sum), ("minimum", np.min)):
        scattered = by_group(groups, shares, lambda x, i, fold=fold: part(fold(x, 0), i))
        region = combiner(op, np.float32)
        collective("reduce_scatter", f"{named}, scatter_dimension = 1", shares, scattered, region)


def test_a_device_that_is_sent_nothing_gets_zeros():
    shares = data(np.int32, 5)
    moved = np.stack([shares[2], shares[0], 0 * shares[0], shares[3]])
    collective(
        "collective_permute", f"source_target_pairs = {listed([[0, 1], [2, 0], [3, 3]])}", shares, moved
    )
    spread = np.stack([shares[2], 0 * shares[0], shares[2], shares[2]])
    collective("collective_broadcast", f"replica_groups = {listed([[2, 0, 3]])}", shares, spread)


SUM = f'"stablehlo.all_reduce"(%v) {combiner("add", np.int32)} {{replica_groups = GROUPS}} : (T) -> T'
LOOP = f"""
  %zero = stablehlo.constant dense<0> : T
  %one = stablehlo.constant dense<1> : T
  %n, %y = stablehlo.while(%i = %zero, %v = %one) : T, T
  cond {{ %go = stablehlo.compare LT, %i, %x : (T, T) -> tensor<i1>
         stablehlo.return %go : tensor<i1> }}
  do {{ %next = stablehlo.add %i, %one : T
        %sum = {SUM}
        stablehlo.return %next, %sum : T, T }}
""".replace("GROUPS", listed([[0, 1], [2, 3]]))


@pytest.fixture(scope="module")
def doubling():
    """Each pair of devices sums a one, %x times over."""
    scalar = tensor(np.int32)
    run = load(LOOP.replace(" T", f" {scalar}").replace("(T", f"({scalar}"), scalar, scalar)
    return lambda *trips: run(np.array(trips, np.int32)).tolist()


def test_each_group_may_take_its_own_way_through_a_loop(doubling):
    assert doubling(3, 3, 10, 10) == [8, 8, 1024, 1024]


def test_devices_that_part_ways_get_an_error_and_do_not_hang(doubling):
    with pytest.raises(jax.errors.JaxRuntimeError, match="the others of their group never reach"):
        doubling(3, 4, 2, 2)
    assert doubling(1, 1, 0, 0) == [2, 2, 1, 1]


def test_threads_may_run_one_program_at_once(doubling):
    results = {}

    def run(n):
        results[n] = [doubling(n, n, 20 - n, 20 - n) for _ in range(20)]

    threads = [threading.Thread(target=run, args=(n,)) for n in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: [[2**n] * 2 + [2 ** (20 - n)] * 2] * 20 for n in range(6)}


def test_a_program_must_agree_with_its_options_and_its_groups():
    scalar = tensor(np.int32)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"options ask for 2 replicas .* are 4 and 1"):
        load(f"%y = stablehlo.negate %x : {scalar}", scalar, scalar, replicas=2)
    shares = data(np.int32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not name each of the program's 4 devices once"):
        collective(
            "all_reduce", f"replica_groups = {listed([[0, 1]])}", shares, shares, combiner("add", np.int32)
        )
