"""Starting and compiling import only what the program needs: a module costs a fifth of a millisecond."""

import pytest

SCRIPT = """
import sys
jax.devices()
lowered = jax.jit({function}).lower(np.eye(40, dtype=np.float32))
print(*sys.modules)
lowered.compile()
print(*sys.modules)
"""
UNUSED_BY_A_PLAIN_PROGRAM = (
    "api.kernel_library",
    "complex_numbers",
    "control_flow.licm",
    "decompose.convolution",
    "decompose.linalg",
    "decompose.sorting",
    "fourier",
    "frontend.collectives",
    "library_calls",
    "math.gamma",
    "matmul.blocked",
    "parallel_sort",
    "partitioning",
    "printer",
    "scatter.listed",
    "targets.gpu",
    "targets.portable",
    "verifier",
)


@pytest.fixture
def imports(run_python):
    def run(function):
        settings = {
            "JAX_PLATFORMS": "tenon_cpu",
            "TENON_CACHE": "off",
            "TENON_VERIFY": "",
            "TENON_DUMP_DIR": "",
        }
        lines = run_python(SCRIPT.format(function=function), **settings).stdout.splitlines()
        started, compiled = (set(line.split()) for line in lines)
        return {name for name in started if name.startswith("jax_tenon.")}, compiled - started

    return run


def test_a_plain_program(imports):
    at_start, by_compile = imports("lambda x: jnp.maximum(x * 2, x.T).sum(0)")
    assert len(at_start) <= 45
    assert not [name for name in at_start if ".compiler." in name]
    assert len(by_compile) <= 194
    assert not [name for name in by_compile if not name.startswith("jax")]
    assert not [name for name in by_compile for part in UNUSED_BY_A_PLAIN_PROGRAM if part in name]


def test_one_family_of_rules_brings_no_other(imports):
    _, by_compile = imports("jnp.fft.fft")
    assert [name for name in by_compile if "fourier" in name]
    assert not [name for name in by_compile if "linalg" in name]
