import jax
import numpy as np
import pytest

from jax_tenon_template import _driver

pytest_plugins = ["jax_tenon.pytest_plugin"]
PLATFORM = "tenon_template"


def test_driver(tenon_driver_check):
    tenon_driver_check(PLATFORM)


def test_operation(tenon_operation_check):
    tenon_operation_check(PLATFORM, sample=0.01)  # tools/ci runs every case


@pytest.mark.parametrize("shape", [(1, 2, 16, 5), (1, 37, 70, 19), (3, 8, 33, 64)])
def test_the_library_multiplies(shape):
    batch, rows, columns, depth = shape
    random = np.random.default_rng(0)
    left = random.integers(-9, 9, (batch, rows, depth)).astype(np.float32)
    right = random.integers(-9, 9, (batch, depth, columns)).astype(np.float32)
    factors = jax.device_put((left, right), jax.devices(PLATFORM)[0])
    product = jax.jit(lambda x, y: x @ y).lower(*factors).compile()
    assert f"product_{batch}_{rows}_{columns}_{depth}" in product.as_text()

    before = _driver.kernels_run()
    np.testing.assert_array_equal(product(*factors), left @ right)
    assert _driver.kernels_run() == before + 1
