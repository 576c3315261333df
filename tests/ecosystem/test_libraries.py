"""Libraries that are built on JAX run unmodified, and agree with stock JAX."""

import os
import subprocess
import sys

import jax
import library_tasks
import numpy as np
import pytest


@pytest.mark.parametrize(
    "name, tolerance",
    [
        ("flax_classifier", 1e-3),
        ("sparse_poisson", 1e-4),
        pytest.param("equinox_sequence_model", 1e-3, marks=pytest.mark.slow),
        pytest.param("diffrax_predators", 1e-7, marks=pytest.mark.slow),
        pytest.param("diffrax_stiff_kinetics", 1e-7, marks=pytest.mark.slow),
        pytest.param("numpyro_regression", 1e-5, marks=pytest.mark.slow),
    ],
)
def test_agrees_with_stock(name, tolerance, tmp_path):
    assert "tenon" in jax.devices()[0].client.platform_version
    path = tmp_path / "stock.npz"
    command = [sys.executable, library_tasks.__file__, name, path]
    with subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}) as child:
        results = getattr(library_tasks, name)()
    assert child.returncode == 0
    with np.load(path) as saved:
        stock = dict(saved)
    assert "tenon" not in str(stock.pop("platform"))
    assert results.keys() == stock.keys()
    for key, expected in stock.items():
        np.testing.assert_allclose(results[key], expected, rtol=tolerance, atol=tolerance, err_msg=key)
