"""Custom calls through the XLA FFI."""

import ctypes
import os
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError
from jax.experimental.buffer_callback import buffer_callback

REGISTER_COUNTER = """
import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
library.counter_id.restype = library.counter_info.restype = ctypes.c_void_p
capsule = jax.ffi.pycapsule
counter = {"type_id": capsule(library.counter_id()), "type_info": capsule(library.counter_info())}
jax.ffi.register_ffi_type("counter", counter)
stages = {"instantiate": capsule(library.start_counter), "execute": capsule(library.count)}
jax.ffi.register_ffi_target("count", stages)
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("ffi") / "handlers.so"
    source = Path(__file__).with_name("handlers.cc")
    options = ["-std=c++17", "-shared", "-fPIC", "-w", "-I", jax.ffi.include_dir()]
    subprocess.run([os.environ.get("CXX", "c++"), *options, source, "-o", path], check=True)
    loaded = ctypes.CDLL(path)
    for name in ("attributes", "reverse", "square_later", "swap_pairs"):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(loaded, name)))
    return path


def call(name, x, **options):
    return jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x)


def test_every_kind_of_attribute(library):
    read = jax.ffi.ffi_call("attributes", jax.ShapeDtypeStruct((5,), np.float32))
    values = read(
        scalar=np.float32(1.5), flag=True, text="xyA", array=np.array([7, 8]), nested={"inner": np.int32(9)}
    )
    np.testing.assert_array_equal(values, [1.5, 1, ord("A"), 8, 9])
    with pytest.raises(JaxRuntimeError, match="Wrong number of attributes"):
        read(scalar=np.float32(1)).block_until_ready()


@pytest.mark.parametrize("aliases", [{}, {0: 0}])
def test_scratch_memory_and_aliases(library, aliases):
    x = jnp.arange(5.0)
    np.testing.assert_array_equal(call("reverse", x, input_output_aliases=aliases), [4, 3, 2, 1, 0])
    np.testing.assert_array_equal(x, [0, 1, 2, 3, 4])


def test_futures_and_the_thread_pool(library):
    x = np.arange(50, dtype=np.float32)
    np.testing.assert_array_equal(call("square_later", x), x * x)
    with pytest.raises((JaxRuntimeError, ValueError), match="INVALID_ARGUMENT: negative"):
        call("square_later", x - 1).block_until_ready()


def test_the_thread_pool_follows_tenons_setting(library, run_python):
    script = """
    import ctypes, sys
    jax.ffi.register_ffi_target("threads", jax.ffi.pycapsule(ctypes.CDLL(sys.argv[1]).count_threads))
    print(jax.ffi.ffi_call("threads", jax.ShapeDtypeStruct((), np.float32))(np.float32(0)))
    """
    assert run_python(script, library, TENON_CPU_THREADS="5").stdout == "5.0\n"


def test_handlers_see_narrow_types_packed(library):
    swapped = call("swap_pairs", np.array([1, -2, 3, -4], jnp.int4))
    np.testing.assert_array_equal(np.asarray(swapped).astype(int), [-2, 1, -4, 3])


@pytest.mark.parametrize(("start_first", "platforms"), [(False, "cpu,tenon_cpu"), (True, "")])
def test_state(library, run_python, start_first, platforms):
    script = """
import pytest
count = jax.ffi.ffi_call("count", jax.ShapeDtypeStruct((), np.float32), has_side_effect=True)
with jax.default_device(jax.devices("tenon_cpu")[1]):
    f = jax.jit(lambda: count(start=np.int32(5)))
    assert [float(f()) for _ in range(3)] == [1005, 1006, 1007]
    with pytest.raises(jax.errors.JaxRuntimeError, match="below zero"):
        count(start=np.int32(-1))
"""
    start = "jax.devices()" if start_first else ""
    run_python(start + REGISTER_COUNTER + script, library, JAX_PLATFORMS=platforms, JAX_NUM_CPU_DEVICES="2")


def test_an_unknown_target_fails_to_compile():
    lowered = jax.jit(lambda x: call("nobody_registered_this", x)).lower(np.float32(1))
    with pytest.raises(JaxRuntimeError, match=r"NOT_FOUND.*nobody_registered_this"):
        lowered.compile()


def test_lapack():
    a = np.random.default_rng(0).normal(size=(3, 20, 20)).astype(np.float32)
    a = a @ a.transpose(0, 2, 1) + np.eye(20, dtype=np.float32)
    np.testing.assert_allclose(jnp.linalg.eigvalsh(a), np.linalg.eigvalsh(a), rtol=1e-3)
    np.testing.assert_allclose(jnp.linalg.inv(a), np.linalg.inv(a), atol=1e-4)


def test_buffer_callback():
    def double(context, out, x):
        assert context.stream == 0
        np.asarray(out)[...] = 2 * np.asarray(x)

    x = jnp.arange(4.0)
    y = jax.jit(buffer_callback(double, jax.ShapeDtypeStruct(x.shape, x.dtype)))(x)
    np.testing.assert_array_equal(y, [0, 2, 4, 6])


@pytest.mark.parametrize("first", ["jax", "scipy.linalg"])
def test_openblas_is_told_to_spin_briefly_and_nothing_else(run_python, first):
    run_python(
        f"""
        import {first}, ctypes, subprocess
        a = np.eye(300) + 1
        jnp.linalg.cholesky(a)
        import scipy.linalg
        assert ctypes.CDLL(scipy.linalg.cython_blas.__file__).openblas_thread_timeout() == 23
        np.testing.assert_allclose(scipy.linalg.inv(a) @ a, np.eye(300), atol=1e-9)
        assert b"THREAD_TIMEOUT" not in subprocess.check_output("env")
        """
    )
