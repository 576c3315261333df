"""Programs in which fusion puts together what is usually apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

_rng = np.random.default_rng(0)


def whole(*shape, dtype=np.float32):
    return _rng.integers(-3, 4, shape).astype(dtype)


def riffle(_xp, x):
    for _ in range(40):
        x = x.reshape(6, 35).T.reshape(-1)
    return x


def rolls(xp, x):
    for _ in range(200):
        x = xp.roll(x, 1)
    return x


def padded_runs(xp, x):
    p = xp.pad(x, 1)
    return p[0:24:3] + 10 * p[0:16:2]


def one_ragged_group(xp, x, w, mask):
    if xp is np:
        return (x @ w[0]) * (np.arange(len(x)) < mask.sum())[:, None]
    return lax.ragged_dot(x, w, mask.sum()[None])


CASES = {
    "sum in a factor": (lambda xp, x, w: (x - x.sum(1, keepdims=True)) @ w, whole(32, 32), whole(32, 32)),
    "maximum in a factor": (
        lambda xp, x, w: (x * x.max(1, keepdims=True)) @ w,
        whole(64, 200),
        whole(200, 48),
    ),
    "sum beside a product": (lambda xp, x, w: x @ w - x.sum(1, keepdims=True), whole(90, 70), whole(70, 70)),
    "iota as a factor": (lambda xp: xp.arange(1024).reshape(32, 32) @ xp.ones((32, 32), xp.int32),),
    "scan of gathered rows": (
        lambda xp, t, i: xp.cumsum(t[i], 0),
        whole(40_000, 32),
        whole(20, 30, dtype=np.int32),
    ),
    "chain of reshapes": (riffle, np.arange(210.0, dtype=np.float32)),
    "chain of rolls": (rolls, np.arange(300.0, dtype=np.float32)),
    "padded runs from one start": (padded_runs, np.arange(1.0, 31, dtype=np.float32)),
    "computed group size": (one_ragged_group, whole(16, 8), whole(1, 8, 8), np.int32(np.arange(16) % 2)),
}


@pytest.mark.parametrize("case", CASES)
def test_agrees_with_numpy(case):
    function, *arguments = CASES[case]
    actual = jax.jit(lambda *a: function(jnp, *a))(*arguments)
    np.testing.assert_array_equal(actual, function(np, *arguments))
