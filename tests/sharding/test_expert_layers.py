"""The expert-parallel layer on four CPU devices, against an all-to-all version and NumPy."""

import functools

import expert_layers
import jax
import numpy as np
import pytest


def in_numpy(x, choices, shares, gate, up, down):
    gated, raised = (np.einsum("th,tkhw->tkw", x, weight[choices]) for weight in (gate, up))
    return np.einsum("tk,tkw,tkwh->th", shares, gated / (1 + np.exp(-gated)) * raised, down[choices])


@pytest.mark.parametrize("way", ["all-reduce", "all-to-all"])
def test_both_ways_give_the_dense_result(way):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), expert_layers.AXIS)
    x, choices, *rest = expert_layers.arguments(tokens=20, hidden=24, width=9, experts=12, top=3)
    layer = jax.jit(functools.partial(expert_layers.LAYERS[way], mesh))
    for routing in (choices, np.full_like(choices, 7)):  # the second leaves three devices idle
        placed = expert_layers.placed(way, mesh, (x, routing, *rest))
        np.testing.assert_allclose(layer(*placed), in_numpy(x, routing, *rest), atol=2e-5)
