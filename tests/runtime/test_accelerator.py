"""What JAX gates on a platform's name, on a platform that reports its own.

The tests use the default device if it is such an accelerator, and otherwise the backend in `standin`.
"""

import ctypes
import gc
import importlib
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax
from jax._src import xla_bridge
from jax.errors import JaxRuntimeError
from jax.experimental import checkify, io_callback, serialize_executable, sparse

from jax_tenon.jax_bridge import registration

pytestmark = pytest.mark.filterwarnings("error")

HERE = Path(__file__).parent
assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
assert_equal = np.testing.assert_array_equal


def install_standin(folder):
    from jax_tenon_cpu import CpuBackend

    package, metadata = folder / "tenon_standin", folder / "tenon_standin-0.dist-info"
    package.mkdir()
    metadata.mkdir()
    shutil.copy(HERE / "standin/backend.py", package / "__init__.py")
    (metadata / "METADATA").write_text("Name: tenon-standin\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[jax_tenon.backends]\nstandin = tenon_standin:StandInBackend")
    options = ["-std=c++17", "-shared", "-fPIC", "-I", HERE / "../../core/include"]
    options += [
        f'-DCPU_DRIVER="{CpuBackend().driver_library()}"',
        "-o",
        package / "libtenon_standin_driver.so",
    ]
    subprocess.run([os.environ.get("CXX", "c++"), HERE / "standin/driver.cc", *options, "-ldl"], check=True)


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    if jax.default_backend() != "cpu":
        yield jax.default_backend()
        return
    folder = tmp_path_factory.mktemp("standin")
    install_standin(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        backend = importlib.import_module("tenon_standin").StandInBackend()
        registration.register(backend)
        factory = xla_bridge._backend_factories[backend.platform].factory
        patch.setitem(xla_bridge._backends, backend.platform, factory())
        yield backend.platform
    del xla_bridge._backend_factories[backend.platform]


@pytest.fixture(autouse=True)
def device(platform):
    with jax.default_device(jax.devices(platform)[0]):
        yield jax.devices(platform)[0]


def normal(*shape, dtype=np.float32):
    real, imaginary = np.random.default_rng(shape).normal(size=(2, *shape))
    return (real + 1j * imaginary if dtype == np.complex64 else real).astype(dtype)


def run(function, *arguments):
    """The results in NumPy, and the steps of the program."""
    compiled = jax.jit(function).lower(*arguments).compile()
    return jax.device_get(compiled(*arguments)), compiled.as_text()


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def test_donation_reuses_memory(device):
    x = jax.device_put(np.ones(256, np.float32), device)
    address = x.unsafe_buffer_pointer()
    y = jax.jit(lambda x: x + 1, donate_argnums=0)(x)
    assert x.is_deleted() and y.unsafe_buffer_pointer() == address and y.device == device
    assert_equal(y, 2)


def test_callbacks_run_in_order_inside_loops_and_branches(capsys):
    seen = []

    def step(i, x):
        io_callback(lambda i: seen.append(int(i)), None, i, ordered=True)
        lax.cond(i % 2, lambda: jax.debug.print("odd {}", x, ordered=True), lambda: None)
        return jax.pure_callback(lambda x: jnp.asarray(x) * 2, x, x)

    @jax.jit
    def program(count, x):
        x = lax.fori_loop(0, count, step, lax.fori_loop(0, 2, step, x))
        jax.debug.callback(lambda x, empty: seen.append((float(x), empty.shape)), x, jnp.zeros((0, 2)))
        return x

    assert program(3, np.float32(1)) == 32
    jax.effects_barrier()
    assert seen == [0, 1, 0, 1, 2, (32, (0, 2))]
    assert capsys.readouterr().out == "odd 2.0\nodd 8.0\n"


def test_equal_programs_keep_their_own_callbacks():
    def compile_with(callback):
        return jax.jit(lambda x: jax.pure_callback(callback, x, x)).lower(np.int32(0)).compile()

    def fail(x):
        raise ValueError("no such luck")

    negate, failing = compile_with(np.negative), compile_with(fail)
    jax.clear_caches()
    gc.collect()
    with pytest.raises(JaxRuntimeError, match="no such luck"):
        failing(np.int32(1)).block_until_ready()
    assert negate(np.int32(4)) == -4


def test_an_ffi_handler_for_the_cpu_runs_on_copies():
    from jax._src.lib import lapack

    name = lapack.prepare_lapack_call("gehrd_ffi", np.float32)
    jax.ffi.register_ffi_target("users_own", {n: c for n, c, _ in lapack.registrations()["cpu"]}[name])
    a = normal(4, 4)
    results = [jax.ShapeDtypeStruct(shape, t) for shape, t in (((4, 4), "f4"), ((3,), "f4"), ((), "i4"))]
    call = jax.ffi.ffi_call("users_own", results, input_output_aliases={0: 0})
    (reduced, _, _), _ = run(lambda a: call(2 * a.T, low=np.int32(1), high=np.int32(4)), a)
    assert_close(np.triu(reduced.T, -1), scipy.linalg.hessenberg(2 * a))
    with pytest.raises(JaxRuntimeError, match='platform="cpu"'):
        jax.ffi.ffi_call("absent", results)(a)


def test_checkify():
    def root(x):
        checkify.check(x >= 0, "{x} is negative", x=x)
        return jnp.sqrt(x)

    checked = jax.jit(checkify.checkify(root))
    assert checked(4.0)[0].get() is None and "-1.0 is negative" in checked(-1.0)[0].get()


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_common_factorisations_stay_on_the_device(dtype):
    def factorise(a, positive):
        factor = jnp.linalg.cholesky(positive)
        solved = lax.linalg.triangular_solve(factor, a, left_side=True, lower=True)
        return (
            factor,
            solved,
            lax.linalg.lu(a),
            jnp.linalg.qr(a),
            jnp.linalg.eigh(positive),
            jnp.linalg.svd(a),
        )

    a = normal(2, 9, 9, dtype=dtype)
    positive = a @ adjoint(a) / 9 + np.eye(9, dtype=dtype)
    (factor, solved, (lu, _, rows), (q, r), (w, v), (u, s, vh)), steps = run(factorise, a, positive)
    assert "lapack" not in steps
    assert_close(factor, np.linalg.cholesky(positive))
    assert_close(factor @ solved, a)
    assert_close((np.tril(lu, -1) + np.eye(9)) @ np.triu(lu), np.take_along_axis(a, rows[..., None], 1))
    assert_close(q @ np.triu(r), a)
    assert_close(v * w[:, None] @ adjoint(v), positive)
    assert_close(u * s[:, None] @ vh, a)
    assert_close(s, np.linalg.svd(a, compute_uv=False))


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_other_factorisations_run_on_the_host(dtype):
    def factorise(a, b):
        linalg = jax.scipy.linalg
        forms = linalg.schur(a), linalg.hessenberg(a, calc_q=True), lax.linalg.tridiagonal(a + adjoint(a))
        # With zeros on the diagonal, this needs pivoting.
        solved = lax.linalg.tridiagonal_solve(b.at[0].set(0), 0 * b, b.at[-1].set(0), a[0])
        return jnp.linalg.eig(a), linalg.qr(a, pivoting=True), *forms, solved

    a, b = normal(2, 4, 4, dtype=dtype), normal(4, dtype=dtype)
    ((w, v), (q, r, columns), (t, z), (h, p), (_, d, e, _), solved), steps = run(factorise, a, b)
    assert "lapack" in steps
    assert_close(a @ v, v * w[:, None])
    assert_close(q @ r, np.take_along_axis(a, columns[:, None], 2))
    assert_close(z @ t @ adjoint(z), a)
    assert_close(p @ h @ adjoint(p), a)
    assert_close(scipy.linalg.eigvalsh_tridiagonal(d[1], e[1]), np.linalg.eigvalsh(a + adjoint(a))[1])
    assert_close((np.diag(b[1:], -1) + np.diag(b[:-1], 1)) @ solved, a[0])


def test_a_rule_that_is_registered_late_for_the_cpu_is_borrowed():
    from jax.experimental.sparse.linalg import spsolve

    data, columns, starts = np.float32([2, 1, 4]), np.int32([0, 1, 1]), np.int32([0, 2, 3])
    assert_close(jax.jit(spsolve)(data, columns, starts, np.float32([4, 8])), [1, 2])
    product, steps = run(lambda x: sparse.BCSR((data, columns, starts), shape=(2, 2)) @ x, np.float32([1, 2]))
    assert_close(product, [4, 8])
    assert "cpu_csr" not in steps


def test_default_lowerings_agree_with_the_cpu(platform):
    def program(key, x):
        heads = x.reshape(1, 4, 2, 4)
        return (
            jax.random.bits(key, (5,)) % 1000,
            (jnp.cumsum(x, 1), lax.cummax(x, 0, reverse=True)),
            jax.nn.dot_product_attention(heads, heads, heads, is_causal=True),
            lax.approx_max_k(x, 2),
            jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (3, 3), (2, 2), "SAME").sum())(x),
            (lax.lgamma(abs(x)), lax.erfc(x)),
        )

    arguments = np.uint32([1, 2]), normal(4, 8)
    with jax.default_device(jax.devices("cpu")[0]):
        expected, _ = run(program, *arguments)
    jax.tree.map(assert_close, run(program, *arguments)[0], expected)
    choose = partial(lax.platform_dependent, cpu=lambda: 1, default=lambda: 2)
    assert jax.jit(lambda: choose() + choose(**{platform: lambda: 30}))() == 32


def test_ragged_dot_stays_whole():
    x, weights, sizes = normal(5, 3), normal(2, 3, 4), np.int32([2, 3])
    assert "tenon.ragged_dot" in jax.jit(lax.ragged_dot).lower(x, weights, sizes).as_text()
    assert_close(lax.ragged_dot(x, weights, sizes), np.concatenate([x[:2] @ weights[0], x[2:] @ weights[1]]))


@pytest.mark.parametrize("values", [normal(3, 5).T, np.zeros((0, 2), np.int8), np.array([1, -2], jnp.int4)])
def test_arrays_move_between_all_devices(platform, values):
    x = values
    for device in (*jax.devices(platform)[:2], jax.devices("cpu")[0], jax.devices(platform)[0]):
        x = jax.device_put(x, device)
        assert x.device == device
    assert_equal(x, values)


def test_a_numpy_array_may_change_once_it_has_been_passed():
    values, results = np.zeros(1024, np.float32), []
    for i in range(20):
        values[:] = i
        results.append(jax.device_put(values))
    assert [np.asarray(x)[-1] for x in results] == list(range(20))


@pytest.fixture
def emulator():
    """The library that stands for the vendor's. It counts the copies that have waited for their stream."""
    libraries = {"rocm": "libamdhip64.so.7", "oneapi": os.environ.get("ZE_ENABLE_ALT_DRIVERS")}
    if (library := libraries.get(os.environ.get("STANDIN_BACKEND"))) is None:
        pytest.skip("Only the GPUs' emulators count them.")
    return library


def test_no_copy_blocks_in_the_vendors_driver(emulator, device):
    blocking_copies, constant = ctypes.CDLL(emulator).standinBlockingCopies, normal(100)

    @jax.jit
    def step(x):
        x = lax.while_loop(lambda x: x[0] < 100, lambda x: jax.pure_callback(np.square, x, x), x)
        return x + constant

    before = blocking_copies()
    assert_close(step(np.full(100, 2, np.float32)), 256 + constant)
    large = np.arange((9 << 18) + 1, dtype=np.int32)  # it takes several chunks
    for values in (large, large[::-7], large[:3]):
        for other in device.client.devices():
            assert_equal(jax.device_put(jax.device_put(values, device), other), values)
    assert blocking_copies() == before


def test_copies_go_on_if_nothing_can_be_pinned(emulator, run_python, platform):
    script = f"""
        import ctypes
        print(jax.device_put(np.arange(3)).tolist(), ctypes.CDLL({emulator!r}).standinBlockingCopies())"""
    assert run_python(script, JAX_PLATFORMS=platform, STANDIN_PINNED_MEMORY="0").stdout == "[0, 1, 2] 2\n"


def test_arrays_can_be_offloaded_to_the_host(device):
    values = normal(1024)
    on_device = jax.device_put(values, device).block_until_ready()
    host = on_device.sharding.with_memory_kind("pinned_host")
    in_use = device.memory_stats()["bytes_in_use"]
    x = jax.device_put(on_device, host)
    assert x.sharding.memory_kind == "pinned_host" and device.memory_stats()["bytes_in_use"] <= in_use

    @partial(jax.jit, out_shardings=host, donate_argnums=0)
    def double(x):
        return jax.device_put(2 * jax.device_put(x, jax.memory.Space.Device), jax.memory.Space.Host)

    y = double(x)
    assert y.sharding.memory_kind == "pinned_host" and x.is_deleted()
    assert_equal(y, 2 * values)
    assert_equal(jax.device_put(y, host.with_memory_kind("device")), 2 * values)


def test_dlpack_goes_through_the_host(device):
    values, cpu = normal(4, 3), jax.devices("cpu")[0]
    x = jnp.from_dlpack(values, device=device)
    assert x.device == device and jnp.from_dlpack(values).device == cpu
    assert x.__dlpack_device__() == values.__dlpack_device__()
    for options in ({}, {"copy": True}, {"device": "cpu"}):
        assert_equal(np.from_dlpack(x, **options), values)
    with pytest.raises(BufferError, match="only be exported as a copy"):
        np.from_dlpack(x, copy=False)
    with pytest.raises(BufferError, match="only be exported to the CPU"):
        x.__dlpack__(dl_device=(14, 0))

    same, copied, moved = (
        jnp.from_dlpack(x, **o) for o in ({"copy": False}, {"copy": True}, {"device": cpu})
    )
    assert same.unsafe_buffer_pointer() == x.unsafe_buffer_pointer() != copied.unsafe_buffer_pointer()
    assert (copied.device, moved.device) == (device, cpu)
    assert_equal(np.stack([same, copied, moved]), [values] * 3)
    with pytest.raises(ValueError, match="needs a copy"):
        jnp.from_dlpack(x, device=cpu, copy=False)


def test_exported_and_serialised_programs(platform, device):
    solve, a = jax.jit(lambda a: jnp.linalg.solve(a, a[0])), normal(2, 2)
    expected = np.linalg.solve(a, a[0])
    for platforms in ([platform], ["cpu", platform]):
        result = jax.export.export(solve, platforms=platforms)(a).call(a)
        assert result.device == device
        assert_close(result, expected)
    saved = serialize_executable.serialize(solve.lower(a).compile())
    loaded = serialize_executable.deserialize_and_load(*saved, backend=platform, execution_devices=[device])
    assert_close(loaded(a), expected)


def test_it_is_the_default_uses_jaxs_cache_and_releases_everything(platform, run_python, tmp_path):
    script = """
        import ctypes, os, sys
        platform, folder = sys.argv[1:]
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        hits = []
        jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))

        f = jax.jit(lambda x: jax.pure_callback(np.negative, x, x + 1))
        x = jax.jit(lambda x: 2 * x)(f(np.int32(1)))
        assert x.device.platform == jax.default_backend() == platform
        on_cpu = jax.device_put(x, jax.devices("cpu")[0])
        cpu_is_tenon = "tenon" in on_cpu.device.client.platform_version
        print(int(jax.device_put(on_cpu, x.device)), any(hits), cpu_is_tenon)

        unfinished = x + 1
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((f, x, unfinished)))  # Python will never free these
    """
    for platforms, expected in (
        ("", "-4 False True"),
        (platform, "-4 True True"),
        (f"{platform},cpu", "-4 True False"),
    ):
        done = run_python(script, platform, tmp_path / "cache", JAX_PLATFORMS=platforms)
        assert done.stdout.splitlines()[0] == expected
        assert "leaked" not in done.stderr and "Warning" not in done.stderr
