"""Empty, high-rank and huge arrays, the stateful generator, and sharding over one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreter import check, numbers
from jax import lax
from jax.sharding import PartitionSpec as P

from jax_tenon.compiler.graph.types import BY_NAME

EMPTY = {
    "sum": lambda np, x: (x.sum(0), x.sum(1), x.prod()),
    "product": lambda np, x: (x @ x.T, x.T @ x),
    "join": lambda np, x: (np.concatenate([x, np.ones((2, 3), x.dtype), x]), np.pad(x, 1)),
    "order": lambda np, x: (np.sort(x, 0), np.sort(x, 1), np.cumsum(x, 0), np.argmax(x, 1)),
    "index": lambda np, x: (x[:, np.array([2, 0])], np.ones((4, 2))[x.astype(int)], x[::-1].reshape(3, 0)),
}


@pytest.mark.parametrize("name", EMPTY)
def test_empty_arrays(name):
    x = np.zeros((0, 3), np.float32)
    for result, expected in zip(jax.jit(lambda x: EMPTY[name](jnp, x))(x), EMPTY[name](np, x), strict=True):
        assert result.shape == expected.shape
        np.testing.assert_array_equal(result, expected)


def test_empty_windows_and_carries():
    def run(x, y):
        padded = lax.reduce_window(x, 0.0, lax.add, (2, 1), (1, 1), ((2, 1), (0, 0)))
        convolved = lax.conv(x[None], jnp.ones((2, 0, 2)), (1,), "VALID")
        return padded, convolved, lax.scan(lambda c, _: ((c[0] + 1, c[1] * 2), c[0]), (x, y), length=20)

    padded, convolved, ((x, y), stacked) = jax.jit(run)(np.zeros((0, 3), np.float32), 1.0)
    np.testing.assert_array_equal(padded, np.zeros((2, 3)))
    np.testing.assert_array_equal(convolved, np.zeros((1, 2, 2)))
    assert (x.shape, y, stacked.shape) == ((0, 3), 2**20, (20, 0, 3))


@pytest.mark.parametrize("rank", [8, 11])
def test_high_rank(rank):
    order = np.random.default_rng(rank).permutation(rank).tolist()

    def run(x):
        y = x.transpose(order) + x[::-1]
        product = jnp.tensordot(x, y, ([*range(2, rank)], [*range(rank - 2)]))
        return y.sum(order[:3]), product, jnp.pad(y[0, 0], [(1, 0), *[(0, 0)] * (rank - 3)]), lax.cummax(y, 3)

    check(run, numbers(*[2] * rank))


def test_pooling_over_more_axes_than_numpy_broadcasts():
    shape = (4, *[1] * 17, 4)
    sizes = tuple(min(n, 2) for n in shape)
    pooled = jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, sizes, sizes, "VALID").sum())
    gradient = pooled(np.arange(16, dtype=np.float32).reshape(shape))
    np.testing.assert_array_equal(gradient.reshape(4, 4), np.outer([0, 1, 0, 1], [0, 1, 0, 1]))


@pytest.mark.parametrize(
    "dtype", [t for t in BY_NAME.values() if t.is_narrow and t.bits not in (1, 6)], ids=str
)
def test_short_constants_keep_their_bits(dtype):
    top = 1 << dtype.bits
    patterns = [n % top for base in (0, top // 2) for n in range(base - 2, base + 4)]
    patterns += [n % top for n in (*range(6, 17), 127, 128, 129, 255, 256, 257, 1023, 1024, 0x8080)]
    x = np.array(patterns, f"u{dtype.size}").view(dtype.numpy)
    with np.errstate(invalid="ignore"):
        x = x[~np.isnan(x.astype(np.float32))]
    assert np.asarray(jax.jit(lambda: jnp.asarray(x))()).tobytes() == x.tobytes()


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_constants_keep_subnormal_parts(dtype):
    format = np.finfo(dtype)
    x = np.array(
        [format.smallest_subnormal, -format.tiny / 3, format.tiny, -0.0, format.max, 0.1], format.dtype
    )
    with jax.enable_x64():
        assert np.asarray(jax.jit(lambda: jnp.asarray(x.view(dtype)))()).tobytes() == x.tobytes()


@pytest.mark.slow
def test_more_than_two_to_the_31_elements():
    size, far = 2**31 + 4096, 2**31 + 77
    with jax.enable_x64():
        x = jax.jit(lambda: (lax.iota(np.int64, size) % 251).astype(np.uint8))()
        x = jax.jit(lambda x, i: x.at[i].set(255), donate_argnums=0)(x, far)

        @jax.jit
        def probe(x, i):
            matrix = x.reshape(-1, 4096)
            parts = (
                x[i],
                lax.dynamic_slice(x, [i[0]], [2]),
                x[-1],
                x[::-1][:1],
                matrix.max(1)[-2:],
                matrix.T[5, -1],
            )
            return parts, x.sum(dtype=np.int64), jnp.argmax(x)

        parts, total, position = probe(x, np.array([far - 1, 3]))
    before, last = (far - 1) % 251, (size - 1) % 251
    expected = [[before, 3], [before, 255], last, [last], [250, 255], (2**31 + 5) % 251]
    assert [part.tolist() for part in parts] == expected
    assert int(total) == size // 251 * sum(range(251)) + sum(range(size % 251)) + 255 - far % 251
    assert int(position) == far


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int32, np.uint8])
def test_rng_uniform(dtype):
    def draw(low, high):
        return lax.rng_uniform(low, high, (4000,))

    twice = jax.jit(lambda *ends: (draw(*ends), draw(*ends)))
    samples = np.array([*twice(dtype(2), dtype(10)), *twice(dtype(2), dtype(10))], np.float64)
    assert samples.min() >= 2 and samples.max() < 10
    assert np.abs(np.bincount(samples.astype(int).ravel())[2:] - 2000).max() < 250
    assert np.abs(np.corrcoef(samples) - np.eye(4)).max() < 0.1


def test_rng_uniform_in_a_loop():
    _, drawn = lax.scan(lambda *_: (None, lax.rng_uniform(0.0, 1.0, (4,))), None, length=20)
    assert len(np.unique(drawn, axis=0)) == 20


def collectives(x):
    moved = lax.ppermute(x, "i", [(0, 0)]), lax.all_to_all(x, "i", 0, 0, tiled=True)
    gathered = lax.all_gather(x, "i", tiled=True), lax.psum_scatter(x, "i", tiled=True)
    return lax.psum(x, "i"), lax.pmax(x, "i"), x + lax.axis_index("i"), *moved, *gathered


def test_pmap_and_shard_map_on_one_device():
    x, mesh = numbers(1, 4), jax.sharding.Mesh(jax.devices()[:1], ["i"])
    sharded = jax.shard_map(collectives, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    for result in (*jax.pmap(collectives, "i")(x), *jax.jit(sharded)(x)):
        np.testing.assert_array_equal(result, x)
