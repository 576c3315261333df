"""The GPU schedules where only this stand-in is quick enough: other shapes of chip, and huge arrays."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_tenon.codegen import GpuCodeGenerator
from jax_tenon_oneapi.translation import translate

pytestmark = pytest.mark.standin


def compose(f, g):
    """The maps x -> a x + b, which do not commute."""
    return g[0] * f[0], g[0] * f[1] + g[1]


@pytest.mark.parametrize(("subgroup", "threads"), [(64, 256), (32, 1024)])
def test_other_sizes_of_sub_group_and_group(subgroup, threads, monkeypatch):
    shape = {"subgroup": subgroup, "threads": threads}
    original = GpuCodeGenerator.__init__

    def init(self, target, *rest):
        original(self, replace(target, compile=partial(translate, **shape), **shape), *rest)

    def run(x, y):
        # The sum wants a team of more threads than the fold has elements.
        fold = lax.reduce((2 * y + 1, y), (np.int32(1), np.int32(0)), compose, (1,))[1]
        return fold + x.sum(1), jnp.cumsum(x, 1), jnp.sort(y), y.T @ y[:, :50], y.reshape(30, 20).max(1)

    monkeypatch.setattr(GpuCodeGenerator, "__init__", init)
    random = np.random.default_rng(0)
    arguments = [random.integers(-99, 99, (2, length), np.int32) for length in (5003, 300)]
    actual = jax.jit(run)(*arguments)
    with jax.default_device(jax.devices("cpu")[0]):
        jax.tree.map(np.testing.assert_array_equal, actual, jax.jit(run)(*arguments))


def test_offsets_past_two_to_the_31():
    rows, columns = 2**15 + 9, 2**16
    random = np.random.default_rng(0)
    down, across = (random.integers(-50, 50, n, np.int8) for n in (rows, columns))
    picked, places = np.int32([0, 2**15 - 1, 2**15, rows - 1]), np.arange(100, dtype=np.int32) % 50

    @partial(jax.jit, donate_argnums=0)
    def use(x, picked, places):
        x = x.at[rows - 1, places].add(np.int8(1))
        return x, x[picked], x[:, -40:].T, x[:, :300].sum(1), jnp.cumsum(x[-20:, :99], 1, np.int32)

    _, *results = use(jax.jit(lambda a, b: a[:, None] + b)(down, across), picked, places)
    first = down[:, None] + across[:300]
    first[-1, :50] += 2
    whole = down[picked, None] + across
    whole[-1, :50] += 2
    expected = whole, (down[:, None] + across[-40:]).T, first.sum(1), first[-20:, :99].cumsum(1)
    for result, values in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, values)
