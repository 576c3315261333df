"""Each GPU schedule gives NumPy's answer exactly, at sizes that no tile or workgroup divides."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax


@pytest.fixture
def whole():
    """Makes arrays of small whole numbers, so that every order of summing gives the same result."""
    assert "tenon" in jax.devices()[0].client.platform_version
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32, most=3: rng.integers(-most, most + 1, shape).astype(dtype)


def agree(function, *arguments):
    """The function takes NumPy or JAX's NumPy first."""
    actual = jax.jit(lambda *a: function(jnp, *a))(*arguments)
    for got, expected in zip(jax.tree.leaves(actual), jax.tree.leaves(function(np, *arguments)), strict=True):
        np.testing.assert_array_equal(got, expected)


def on_stock(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*arguments)


def agree_with_stock(function, *arguments):
    jax.tree.map(np.testing.assert_array_equal, jax.jit(function)(*arguments), on_stock(function, *arguments))


def test_vectorised_accesses(whole, retarget, schedules):
    retarget(units=1)

    def run(xp, x, y, z):
        return x * 2 + y, xp.pad(z, ((1, 2), (0, 0))) + 1, z[:, 1:-3] - z[:, 4:], x[::-1, ::-1], x > y

    agree(run, whole(67, 132), whole(132), whole(75, 136, dtype=np.int16))
    assert "each 4 points" in schedules() and "each 8 points" in schedules()


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.bool_])
def test_transposes(whole, schedules, dtype):
    x, y = whole(3, 45, 77, dtype=dtype), whole(3, 77, 45, dtype=dtype)
    agree(lambda xp, x, y: (xp.maximum(x.transpose(0, 2, 1), y), x.transpose(2, 0, 1)[:, :, ::-1]), x, y)
    assert "transposed in shared memory" in schedules()


@pytest.mark.parametrize("shape", [(70_001,), (3, 9001), (9001, 3), (131, 257), (19, 20, 37)])
def test_reductions_and_scans_along_every_axis(whole, retarget, shape):
    retarget(units=1 + len(shape) % 2 * 3)
    axes, names = {None, *range(len(shape))}, ("sum", "max", "argmin", "cumsum")
    agree(lambda xp, x: [getattr(xp, name)(x, axis) for axis in axes for name in names], whole(*shape))


@pytest.mark.parametrize("dtype", [np.int8, np.bool_, np.int64, np.float64])
def test_shuffles_of_every_width(whole, dtype):
    def run(xp, x):
        running = lax.cummax(x, 1) if xp is jnp and dtype is not np.bool_ else x
        running = np.maximum.accumulate(x, 1) if xp is np and dtype is not np.bool_ else running
        return x.max(1), x.min(), running

    with jax.enable_x64():
        agree(run, whole(5, 700, dtype=dtype, most=100 if dtype is np.int8 else 1 << 40))


@pytest.mark.parametrize("shape", [(37, 300), (2, 40_001), (301, 17), (700, 64)])
def test_rows_that_use_their_own_reductions(whole, shape):
    def run(xp, x):
        centred = x - x.max(-1, keepdims=True)
        return centred * (centred * centred).sum(-1, keepdims=True), x - x.sum(0), x * x[0, :99].sum()

    agree(run, whole(*shape, most=1))


def test_work_is_shared_along_a_short_axis(whole):
    def run(xp, x):
        gaps = x[:, None] - x[None]
        return (gaps * xp.maximum((gaps * gaps).sum(-1, keepdims=True) * 3 - 7, 1)).sum(1)

    agree(run, whole(301, 3))


def test_nested_reductions(whole):
    def run(xp, x, y):
        return x.max(1).sum(), (x * y.sum()).sum(1), ((x - x.min(1, keepdims=True)).sum(1) * y).max()

    agree(run, whole(211, 211), whole(211))


@pytest.mark.parametrize("length", [65, 255, 300, 5003, 98_304])
def test_a_fold_that_does_not_commute_keeps_its_order(whole, length):
    """The maps x -> a x + b, composed."""

    def compose(f, g):
        return g[0] * f[0], g[0] * f[1] + g[1]

    def run(a, b):
        return lax.reduce((a, b), (np.int32(1), np.int32(0)), compose, (1,))

    agree_with_stock(run, whole(2, length, dtype=np.int32) * 2 + 1, whole(2, length, dtype=np.int32))


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8, jnp.bfloat16])
def test_scatters_whose_indices_collide(whole, schedules, dtype):
    def run(x, rows, updates):
        at = x.at[rows]
        return at.add(updates), at.max(updates), at.set(updates), x.at[rows[:9]].mul(updates[:9])

    agree_with_stock(
        run, whole(51, 7, dtype=dtype), whole(500, dtype=int, most=60), whole(500, 7, dtype=dtype)
    )
    assert "atomics" in schedules()


@pytest.mark.parametrize("dtype", [np.bool_, np.int16, np.int64, np.float64])
def test_atomics_of_every_width_leave_their_neighbours_alone(whole, schedules, dtype):
    def run(x, rows, updates):
        return x.at[2 * rows].min(updates), x.at[2 * rows + 1].max(updates)

    x, updates = (whole(n, dtype=dtype, most=1 if dtype is np.bool_ else 30_000) for n in (301, 400))
    with jax.enable_x64():
        agree_with_stock(run, x, whole(400, dtype=int, most=160), updates)
    assert "atomics" in schedules()


def test_the_last_of_overlapping_windows_wins(whole):
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (0, 1))
    starts = np.abs(whole(300, 2, dtype=np.int32, most=20))
    agree_with_stock(lambda x, i, u: lax.scatter(x, i, u, numbers), whole(21, 22), starts, whole(300, 3, 4))


@pytest.mark.parametrize("shape", [(101, 2), (37, 33), (3, 5001)])
def test_sorts_are_stable(whole, shape):
    def run(x, y):
        by_two_keys = lax.sort((x, y, x * y), num_keys=2)
        return jnp.sort(x), jnp.argsort(y), by_two_keys, lax.top_k(y, 2), lax.top_k(x, shape[1] // 2)

    agree_with_stock(run, whole(*shape, dtype=np.int32, most=50), whole(*shape, most=9) + 0)


def test_nan_and_zeros_keep_their_places_through_merges(whole):
    special = np.float32([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, 1])
    x = special[whole(4500, dtype=int)]
    agree_with_stock(lambda x: (jnp.argsort(x), jnp.sort(x), lax.top_k(x, 2500)[1]), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16, np.int32])
def test_matmuls(whole, retarget, schedules, dtype):
    retarget(units=2)
    total = np.int32 if dtype is np.int32 else np.float32
    for form, (i, k, j) in [("ik,kj->ij", (131, 77, 203)), ("ki,jk->ji", (24, 72, 40))]:
        sizes = {"i": i, "k": k, "j": j}
        a, b, c = (whole(*map(sizes.get, term)) for term in form.replace("->", ",").split(","))
        run = jax.jit(
            lambda a, b, c, form=form: jnp.maximum(
                c + jnp.einsum(form, a, b, preferred_element_type=total), 0
            ),
            donate_argnums=2,
        )
        actual = run(a.astype(dtype), b.astype(dtype), jnp.array(c, total))
        np.testing.assert_array_equal(actual, np.maximum(c + np.einsum(form, a, b), 0))
    assert ("matrix instructions" in schedules()) == (np.dtype(dtype).itemsize == 2)


def test_padding_past_k_does_not_reach_a_matmul(whole):
    a, b = whole(20, 37), whole(37, 24)
    a[3, -1], b[-1, 5] = np.inf, np.inf
    with np.errstate(invalid="ignore"):
        agree(lambda xp, a, b: a @ b if xp is jnp else (a[:, :, None] * b).sum(1), a, b)


def test_split_k_batched_and_skinny_matmuls(whole):
    def run(xp, a, b, c, v):
        return a.T @ b, xp.einsum("bij,bkj->bki", c, c[:, :17]), a.T @ v, v @ b, b @ b[0]

    agree(run, whole(4099, 20), whole(4099, 36), whole(3, 40, 33), whole(4099))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_convolutions_and_their_gradients(whole, schedules, dtype):
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NCHW"))

    def run(x, w):
        y, pull_back = jax.vjp(convolve, x, w)
        return y, pull_back(jnp.sign(y))

    agree_with_stock(run, whole(2, 7, 6, 8, dtype=dtype, most=1), whole(3, 3, 8, 12, dtype=dtype, most=1))
    assert ("matrix instructions" if dtype is jnp.bfloat16 else "multiply-adds") in schedules()


@pytest.mark.parametrize("sizes", [(70, 0, 3, 50), (0, 0, 130, 0), (1, 1, 1, 1)])
def test_ragged_matmuls_and_their_gradients(whole, sizes):
    def run(x, w, sizes):
        y, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
        return y, pull_back(jnp.sign(y))

    agree_with_stock(run, whole(130, 33), whole(4, 33, 40), np.int32(sizes))


@pytest.mark.parametrize("rows, columns", [(1, 40), (130, 1)])
def test_ragged_matmuls_of_one_row_or_column(whole, rows, columns):
    def run(x, w, sizes):
        y, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
        return y, pull_back(jnp.sign(y))

    agree_with_stock(run, whole(rows, 33), whole(3, 33, columns), np.int32([0, rows, 0]))


def test_more_arrays_than_a_kernel_may_take(whole, retarget):
    retarget(most_arguments=24)
    agree(lambda xp, *xs: (sum(xs), sum(x * xs[0] for x in xs).sum(1)), *(whole(5, 20) for _ in range(40)))


def test_more_workgroups_than_a_launch_may_have(whole, monkeypatch):
    monkeypatch.setattr("jax_tenon.compiler.targets.gpu.generator._MAX_WORKGROUPS", 3)
    agree(lambda xp, x: (x + 1, x.T * 2, x.sum(1), xp.sort(x), x @ x.T, xp.cumsum(x, 1)), whole(83, 301))


def steps_of(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().as_text().lower()


def test_a_loop_of_small_kernels_is_one_launch(whole):
    def step(carry, row):
        x, total = carry
        x = lax.cond(x.sum() % 2 > 0, lambda: (x @ x.T + row) % 7, lambda: jnp.sort(x).T + 1)
        return (x, total.at[jnp.int32(x[0])].add(row)), jnp.cumsum(x[1])

    def run(x, rows):
        return lax.scan(step, (x, jnp.zeros(8)), rows)

    arguments = whole(20, 20) + 3, whole(50, 20) + 3
    agree_with_stock(run, *arguments)
    assert "repeat" not in steps_of(run, *arguments)


def test_a_long_loop_returns_to_the_host(whole, monkeypatch):
    monkeypatch.setattr("jax_tenon.compiler.targets.gpu.persistent.MAX_INSTRUCTIONS_PER_LAUNCH", 4000)

    def run(x, n):
        counted = lax.fori_loop(0, 107, lambda i, x: (x[::-1] * 3 + i) % 101, x)
        return counted, lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1][::-1] + c[0]), (0, x))

    for trips in (0, 1, 10, 13, 20, 200):
        agree_with_stock(run, whole(300, dtype=np.int32), trips)


def launches_of_loop(function, *arguments):
    """How often the core launches a loop's kernel, which is the count of the innermost `repeat`."""
    counts = re.findall(r"repeat (\d+)", steps_of(function, *arguments))
    return int(counts[-1]) if counts else 1


def test_a_launch_is_bounded_by_work_and_not_by_stages():
    def loop(step):
        return lambda x: lax.fori_loop(0, 20_000, lambda _, x: step(x), x)

    x = np.ones(256, np.float32)
    assert launches_of_loop(loop(lambda x: x[::-1] + 1), x) == 1
    assert launches_of_loop(loop(lambda x: jnp.sin(x[:, None] * x[:100]).sum(1)), x) >= 4


def test_a_long_loop_inside_another_returns_to_the_host():
    def run(x):
        return lax.fori_loop(0, 20, lambda i, x: lax.fori_loop(0, 10**7, lambda _, x: x[::-1] + i, x), x)

    assert launches_of_loop(run, np.ones(256, np.float32)) >= 100


@pytest.mark.parametrize("in_large_loop", [False, True])
def test_a_while_loop_inside_a_cond_returns_to_the_host(whole, monkeypatch, in_large_loop):
    monkeypatch.setattr("jax_tenon.compiler.targets.gpu.persistent.MAX_INSTRUCTIONS_PER_LAUNCH", 4000)

    def count_up(x):
        return lax.while_loop(lambda x: x[0] < 100, lambda x: x[::-1] + 1, x)

    def step(_, carry):
        x, large = carry
        return lax.cond(x[1] > 0, count_up, lambda x: -x, x), large.T + 1

    def run(*carry):
        return lax.fori_loop(0, 3, step, carry) if in_large_loop else step(0, carry)

    x, large = np.abs(whole(256)) + 1, whole(200, 200)
    agree_with_stock(run, x, large)
    agree_with_stock(run, -x, large)
    assert re.search(r"^\s*while\b", steps_of(run, x, large), re.MULTILINE)


def test_a_counted_loop_of_large_kernels_never_waits(whole):
    def step(_, x):
        limit = x[0, 0].astype(jnp.int32)
        return (x.T + lax.while_loop(lambda i: i * i < limit, lambda i: i + 1, 0)) % 50

    def run(x):
        return lax.fori_loop(0, 30, step, x)

    agree_with_stock(run, whole(200, 200))
    steps = [line.split()[0] for line in steps_of(run, whole(200, 200)).splitlines() if line.strip()]
    assert "repeat" in steps and "while" not in steps


def test_idle_threads_do_not_read_what_a_loop_overwrites():
    """The counter is both read inside the sum and stored by the same kernel. The emulator sees the race."""
    x = np.arange(64, dtype=np.float32)
    total = jax.jit(
        lambda x: lax.fori_loop(0, 20, lambda i, total: total + jnp.where(i < x, x, 0).sum(), 0.0)
    )(x)
    assert total == sum(x[i < x].sum() for i in range(20))
