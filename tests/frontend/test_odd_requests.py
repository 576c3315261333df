"""What XLA refuses with a clear error, Tenon does too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest


def test_an_unknown_compile_option_is_refused_and_xlas_own_are_ignored():
    lowered = jax.jit(jnp.negative).lower(1.0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option: 'fast'"):
        lowered.compile(compiler_options={"fast": True})
    assert lowered.compile(compiler_options={"xla_cpu_enable_fast_math": False})(1.0) == -1


@pytest.mark.parametrize("routine", ["getrf", "potrf", "trsm", "geqrf", "orgqr", "syevd", "gesdd", "gtsv"])
@pytest.mark.parametrize("shapes", [[], [()], [(3,)], [(3, 3)] * 3])
def test_a_lapack_call_with_odd_operands_gets_the_handlers_error(routine, shapes):
    jnp.linalg.cholesky(jnp.eye(2))  # which registers the handlers
    call = jax.ffi.ffi_call(f"lapack_s{routine}_ffi", jax.ShapeDtypeStruct((3, 2), np.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match="INVALID_ARGUMENT"):
        call(*(np.ones(shape, np.float32) for shape in shapes)).block_until_ready()


def test_a_control_dependency_is_only_a_hint():
    def function(x):
        jax.ffi.ffi_call("control_dep", (), has_side_effect=True)(x, x + 1)
        return x + 1

    assert jax.jit(function)(2) == 3
