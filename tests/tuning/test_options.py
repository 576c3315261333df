"""Whatever a tuner picks, the results stay right. `make test-choices` puts more tests to that use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_tenon.choices.options import Choices, Chooser, choose, choosing, part


def grouped(rows, matrices, ends):
    pieces = np.split(rows, ends[:-1])
    return np.concatenate([piece @ matrix for piece, matrix in zip(pieces, matrices, strict=True)])


def chain(xp, a, b, c):
    scores = xp.maximum(a @ b, 0)
    return (scores - scores.max(1, keepdims=True)) @ c


# For each: a function of NumPy's or JAX's names, and the shapes of its arguments.
PROGRAMS = {
    "product": (lambda xp, a, b, c: xp.maximum(a @ b + c, 0), [(97, 701), (701, 131), (131,)]),
    "transposed": (lambda xp, a, b: a.T @ b.T, [(303, 150), (77, 303)]),
    "batched": (lambda xp, a, b: a @ b, [(5, 33, 70), (5, 70, 45)]),
    "vector": (lambda xp, a, b: (a @ b, b @ b[0]), [(999,), (999, 1301)]),
    "chain": (chain, [(401, 16), (16, 333), (333, 24)]),
    "columns": (lambda xp, a: (a.sum(0), (a * a).sum((0, 2)), a.max(1)), [(301, 23, 67)]),
    "stencil": (lambda xp, a: xp.pad(a, 1)[2:, 1:-1] + xp.pad(a, 1)[1:-1, :-2] - a.T, [(203, 203)]),
    "running": (lambda xp, a: (a.cumsum(0), a.cumsum(1), a.argmax(1)), [(67, 301)]),
    "ragged": (
        lambda xp, a, b: (
            grouped(a, b, [50, 50, 61, 140]) if xp is np else lax.ragged_dot(a, b, jnp.array([50, 0, 11, 79]))
        ),
        [(140, 90), (4, 90, 75)],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_random_choices_give_exact_results(choose_at_random, name):
    function, shapes = PROGRAMS[name]
    random = np.random.default_rng(0)
    arguments = [random.integers(-3, 4, shape).astype(np.float32) for shape in shapes]
    expected, taken = function(np, *arguments), choose_at_random(name)
    for attempt in range(4):

        def program(*arguments):
            return function(jnp, *arguments)

        program.__name__ = f"{name}_{attempt}"  # or it would come from the client's cache
        jax.tree.map(np.testing.assert_array_equal, jax.jit(program)(*arguments), expected)
    assert len(set(taken)) > 4


def test_only_what_is_on_offer_is_taken():
    choices = Choices({"tile": 1 << 40, "left: tile": 8.0, "order": "ba", "other": 1})
    assert choose("tile", 4, [8]) == 4
    with choosing(Chooser("kernel", choices)):
        assert choose("tile", 4, [8, 2]) == 4
        assert choose("order", "ab", ["ba"]) == "ba"
        with part("left"):
            assert repr(choose("tile", 4, [8])) == "8"
    assert choices.space["tile"] == [2, 4, 8]
    assert choices.applied == {"order": "ba", "left: tile": 8}
