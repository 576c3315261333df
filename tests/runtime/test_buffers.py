"""Arrays on their way to and from the device."""

import gc
import itertools
import weakref

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

WHOLE_BYTES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
    complex64 complex128 float8_e5m2 float8_e4m3fn float8_e4m3b11fnuz float8_e5m2fnuz float8_e4m3fnuz
    float8_e4m3 float8_e3m4 float8_e8m0fnu""".split()  # noqa: SIM905
SUB_BYTE = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4}
if jax.__version_info__ >= (0, 12):  # the oldest jaxlib cannot transfer these
    SUB_BYTE |= {"float6_e2m3fn": 6, "float6_e3m2fn": 6}


def floats_at(offset, count=32):
    """An array that starts `offset` bytes past a 64-byte boundary."""
    memory = np.zeros(4 * count + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    array = memory[start : start + 4 * count].view(np.float32)
    array[:] = np.arange(count)
    return array


@pytest.mark.parametrize("name", [*WHOLE_BYTES, *SUB_BYTE])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5)])
def test_every_type_round_trips(name, shape):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    limit = 2 if name == "bool" else 2 ** SUB_BYTE.get(name, 8)
    raw = np.random.default_rng(0).integers(limit, size=np.prod(shape, dtype=int) * dtype.itemsize)
    host = raw.astype(np.uint8).view(dtype).reshape(shape)
    with jax.enable_x64():
        back = np.asarray(jax.device_put(host))
    assert (back.dtype, back.shape, back.tobytes()) == (dtype, shape, host.tobytes())


def test_strided_views():
    random = np.random.default_rng(1)
    base = np.arange(6 * 7 * 40, dtype=np.int16).reshape(6, 7, 40)
    for _ in range(50):
        steps = random.choice([1, 1, 2, -1, -3], size=3)
        view = base[tuple(slice(None, None, step) for step in steps)].transpose(random.permutation(3))
        view = np.broadcast_to(view, (2, *view.shape))
        np.testing.assert_array_equal(jax.device_put(view), view)


def test_an_aligned_array_is_shared_and_then_released():
    host = floats_at(0)
    x = jax.device_put(host, may_alias=True)
    assert x.unsafe_buffer_pointer() == host.ctypes.data
    alive = weakref.ref(host.base)
    del host
    gc.collect()
    assert alive() is not None
    del x
    jax.device_put(np.zeros(1))  # JAX drops Python references lazily
    gc.collect()
    assert alive() is None


def test_an_unaligned_array_is_copied():
    host = floats_at(16)
    x = jax.device_put(host)
    host[:] = -1
    np.testing.assert_array_equal(x, np.arange(32))


def test_a_long_copy_is_whole_when_device_put_returns():
    count = 1_000_003
    array = floats_at(4, count)
    x = jax.device_put(array)
    array[:] = -1
    np.testing.assert_array_equal(x, np.arange(count))


def test_numpy_reads_without_a_copy_and_outlives_deletion():
    x = jax.device_put(floats_at(4))
    view = np.asarray(x)
    assert view.ctypes.data == x.unsafe_buffer_pointer()
    x.delete()
    others = [jax.device_put(-floats_at(4)) for _ in range(8)]
    np.testing.assert_array_equal(view, np.arange(32))
    del others


@pytest.mark.parametrize("offset", [0, 4])
def test_dlpack_shares_memory_both_ways(offset):
    host = floats_at(offset)
    x = jnp.from_dlpack(host)
    assert x.devices() == {jax.devices()[0]}
    assert x.unsafe_buffer_pointer() == np.from_dlpack(x).ctypes.data == host.ctypes.data
    np.testing.assert_array_equal(x + 1, host + 1)


def test_dlpack_copies_on_request():
    host = floats_at(0)
    x = jnp.from_dlpack(host, copy=True)
    host[:] = -1
    np.testing.assert_array_equal(x, np.arange(32))


@pytest.mark.parametrize("copy", [None, False, True])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_dlpack_of_a_transposed_array(order, copy):
    host = floats_at(0, 24).reshape(2, 3, 4).transpose(order)
    x = jnp.from_dlpack(host, copy=copy)
    np.testing.assert_array_equal(x, host)
    np.testing.assert_array_equal(x + x[0], host + host[0])
    assert (x.unsafe_buffer_pointer() != host.ctypes.data) == bool(copy)
    assert x.format.layout.major_to_minor == ((0, 1, 2) if copy else tuple(np.argsort(order)))


def test_dlpack_copies_a_misaligned_array_unless_told_not_to():
    host = floats_at(2, 24).reshape(4, 6)
    with pytest.raises(ValueError, match=r"requires a copy .* not aligned to 4 bytes"):
        jnp.from_dlpack(host, copy=False)
    for array in host, host.T:
        np.testing.assert_array_equal(jnp.from_dlpack(array) + 1, array + 1)


@pytest.mark.parametrize("kind", ["device", "pinned_host", "unpinned_host"])
def test_memory_kinds(kind):
    sharding = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind=kind)
    moved = jax.device_put(jax.device_put(np.arange(4)), sharding)
    assert moved.sharding.memory_kind == kind
    np.testing.assert_array_equal(moved, np.arange(4))


def test_memory_stats_follow_buffers():
    def in_use():
        return jax.devices()[0].memory_stats()["bytes_in_use"]

    gc.collect()
    before = in_use()
    x = jax.device_put(floats_at(4, 1000))
    assert in_use() == before + 4000
    x.delete()
    assert in_use() == before


@pytest.mark.slow
def test_more_than_two_billion_elements():
    host = np.broadcast_to(np.arange(5, dtype=np.int8)[:, None], (5, 2**29))
    back = np.asarray(jax.jit(lambda x: x + 1, donate_argnums=0)(jax.device_put(host)))
    assert back.size > 2**31
    np.testing.assert_array_equal(back[:, [0, -1]], host[:, [0, -1]] + 1)
