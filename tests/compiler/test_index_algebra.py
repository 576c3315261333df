"""Index expressions agree with Python's integers, and their ranges hold."""

import itertools
import random

import pytest

from jax_tenon.compiler.loops.index import ZERO, Axis, row_major
from jax_tenon.compiler.loops.substitution import Substitution


def random_index(rng, axes, depth):
    """An index, and the same as a Python function of the axes' values."""
    if depth == 0:
        axis = rng.choice(axes)
        return axis.index, lambda at: at[axis]
    x, f = random_index(rng, axes, depth - 1)
    y, g = random_index(rng, axes, rng.randrange(depth))
    n, k = rng.choice([2, 3, 4, 6, 8, 12]), rng.randint(-9, 9)
    return rng.choice(
        [
            (x + y * k, lambda at: f(at) + g(at) * k),
            (x * n + y + k, lambda at: f(at) * n + g(at) + k),
            (x // n, lambda at: f(at) // n),
            (x % n, lambda at: f(at) % n),
            (x.clamp(n), lambda at: min(max(f(at), 0), n)),
            (x // n * n + x % n, f),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_values_and_ranges(seed):
    rng = random.Random(seed)
    for _ in range(60):
        axes = [Axis(rng.randint(1, 8)) for _ in range(2)]
        index, function = random_index(rng, axes, 4)
        for point in itertools.product(*(range(axis.extent) for axis in axes)):
            at = dict(zip(axes, point))
            assert Substitution({axis: ZERO + n for axis, n in at.items()}).index(index) == ZERO + function(
                at
            )
            assert index.low <= function(at) <= index.high


def test_a_reshape_and_its_inverse_cancel():
    flat = Axis(3 * 5 * 7).index
    rest, last = flat.divmod(7)
    assert row_major([*rest.divmod(5), last], [3, 5, 7]) == flat
