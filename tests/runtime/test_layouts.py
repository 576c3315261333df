"""Arrays whose axes lie in another order than row-major."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.experimental.layout import Format, Layout

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ORDERS = list(itertools.permutations(range(3)))


def format_of(order):
    layout = Layout(order) if isinstance(order, tuple) else order
    return Format(layout, jnp.zeros(()).sharding)


@pytest.mark.parametrize("order", ORDERS)
def test_an_array_keeps_its_values_and_lies_as_asked(order):
    x = jax.device_put(X, format_of(order))
    assert (x.shape, x.format.layout.major_to_minor) == (X.shape, order)
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(x[1] + x.sum(0), X[1] + X.sum(0))
    shared = np.from_dlpack(x)
    np.testing.assert_array_equal(shared, X)
    assert shared.transpose(order).flags.c_contiguous


@pytest.mark.parametrize(("taken", "given"), [(ORDERS[n], ORDERS[n - 2]) for n in range(6)])
def test_a_program_takes_and_gives_any_layout_also_once_saved(taken, given):
    function = jax.jit(
        lambda x: x.cumsum(1), in_shardings=format_of(taken), out_shardings=format_of(given), donate_argnums=0
    )
    compiled = function.lower(X).compile()
    for each in (
        compiled,
        serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled)),
    ):
        y = each(jax.device_put(X, format_of(taken)))
        assert y.format.layout.major_to_minor == given
        np.testing.assert_array_equal(y, X.cumsum(1))


def test_auto_gives_a_transpose_the_layout_that_moves_nothing():
    y = jax.jit(lambda x: x.transpose(2, 0, 1), out_shardings=format_of(Layout.AUTO)).lower(X).compile()(X)
    assert y.format.layout.major_to_minor == (1, 2, 0)
    np.testing.assert_array_equal(y, X.transpose(2, 0, 1))


def test_auto_chooses_a_layout_for_an_argument_that_the_program_then_takes():
    function = jax.jit(lambda x: x.transpose(2, 0, 1) + 1, in_shardings=format_of(Layout.AUTO))
    compiled = function.lower(jax.ShapeDtypeStruct(X.shape, X.dtype)).compile()
    (chosen,), _ = compiled.input_formats
    assert chosen.layout.major_to_minor in ORDERS
    np.testing.assert_array_equal(compiled(jax.device_put(X, chosen)), X.transpose(2, 0, 1) + 1)


def test_tiles_are_refused_by_name():
    with pytest.raises(jax.errors.JaxRuntimeError, match="no tiles"):
        jax.device_put(jnp.ones((8, 128)), format_of(Layout((0, 1), ((8, 128),))))
