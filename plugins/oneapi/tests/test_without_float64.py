"""Arc A-series and Iris Xe GPUs, which have no float64. Each runs in a process of its own."""

import pytest
from gpu_compiler import compiled_kernels
from test_oneapi_driver_processes import DRIVER, python

pytestmark = pytest.mark.standin
CHIPS = pytest.mark.parametrize("chip", ["a770", "iris_xe"])

FLOAT32 = """
import jax, jax.numpy as jnp, numpy as np

x = np.float32([0.3, 7, 1e6, 1e30])
def agree(function):
    np.testing.assert_allclose(jax.jit(lambda x: function(jnp, x))(x), function(np, x.astype(float)), 1e-6)

agree(lambda xp, x: xp.stack([xp.sin(x), xp.cos(x), xp.tan(x), x ** (x[0] + 0 * x), xp.sqrt(x) / x]))
agree(lambda xp, x: xp.prod(xp.tile(xp.stack([x[0] * 0 + 2, x[0] * 0 + 0.5]), 999)))
assert jax.ops.segment_sum(jnp.ones(9999), jnp.zeros(9999, int), 2).tolist() == [9999, 0]
assert (jnp.ones((200, 600), jnp.bfloat16) @ jnp.ones((600, 200), jnp.bfloat16) == 600).all()
with jax.enable_x64():
    assert jax.jit(lambda x: jnp.multiply(x, 0.1))(x)[1] == np.float32(0.1) * 7
    assert jnp.int64([(1 << 60) + (1 << 52) + 1]).astype(jnp.bfloat16)[0] == (1 << 60) + (1 << 53)
"""


@CHIPS
def test_float32_programs_run_and_intels_compiler_takes_them(chip, tmp_path):
    done = python("-c", FLOAT32, STANDIN_CHIP=chip, TENON_DUMP_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert compiled_kernels("--chip", chip, tmp_path)


FLOAT64 = """
import jax, numpy as np
jax.config.update("jax_enable_x64", True)
try:
    jax.numpy.sin(np.ones(3, np.{}))
except jax.errors.JaxRuntimeError as error:
    print(error, jax.numpy.float32(2) + 1)
"""


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_float64_program_gets_a_clear_error_and_work_goes_on(dtype):
    printed = python("-c", FLOAT64.format(dtype), STANDIN_CHIP="a770").stdout
    assert printed.startswith("UNIMPLEMENTED: This GPU has no float64")
    assert printed.endswith(" 3.0\n")


def test_the_driver_reads_the_log_of_a_build_that_claims_success():
    """A saved executable or a library's kernel does not pass through the compiler."""
    kernel = """spirv("k", ["x"], load("value", "double", "x"))"""
    done = python("-c", f"{DRIVER}driver.load({kernel})", emulate=True, STANDIN_CHIP="a770")
    assert "cannot build a kernel" in done.stderr
    assert "Double type is not supported" in done.stderr
    assert "would crash" not in done.stderr
