"""Compiling, running, donating, and what JAX asks of an executable."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError

from jax_tenon import InvalidProgramError, UnsupportedError
from jax_tenon.compiler import compilation

increment = jax.jit(lambda x: x + 1, donate_argnums=0)


def fresh(count=1000):
    return jnp.arange(count, dtype=jnp.float32)


def test_donation_reuses_memory():
    x = fresh()
    address = x.unsafe_buffer_pointer()
    y = increment(x)
    assert x.is_deleted()
    assert y.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(y, np.arange(1000) + 1)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        increment(x)


def test_donation_leaves_a_numpy_view_alone():
    x = fresh()
    view = np.asarray(x)
    np.testing.assert_array_equal(increment(x), np.arange(1000) + 1)
    np.testing.assert_array_equal(view, np.arange(1000))


def test_donation_leaves_borrowed_memory_alone():
    host = np.arange(1000, dtype=np.float32)
    np.testing.assert_array_equal(increment(jnp.from_dlpack(host)), np.arange(1000) + 1)
    np.testing.assert_array_equal(host, np.arange(1000))


@pytest.mark.parametrize(("donated", "words"), [((0, 1), "twice"), (0, "use and donate")])
def test_a_donated_buffer_is_passed_once(donated, words):
    x = fresh()
    with pytest.raises((JaxRuntimeError, ValueError), match=words):
        jax.jit(lambda a, b: (a + b, a - b), donate_argnums=donated)(x, x)
    np.testing.assert_array_equal(x, np.arange(1000))


def test_wrong_arguments_are_errors():
    executable = jax.jit(jnp.sin).lower(fresh()).compile().runtime_executable()
    with pytest.raises(JaxRuntimeError, match=r"float32\[3\], but it was compiled for float32\[1000\]"):
        executable.execute_sharded([fresh(3)])
    with pytest.raises(JaxRuntimeError, match="supplied 2 arguments"):
        executable.execute_sharded([fresh(), fresh()])


def test_a_result_too_large_for_memory_is_an_error():
    with pytest.raises((JaxRuntimeError, ValueError), match="RESOURCE_EXHAUSTED"):
        jnp.zeros((2**24, 2**24)).block_until_ready()


def test_the_same_program_is_compiled_once(monkeypatch):
    calls = []
    compile_program = compilation.compile_program
    monkeypatch.setattr(compilation, "compile_program", lambda *a: calls.append(a) or compile_program(*a))
    for _ in range(3):
        assert float(jax.jit(lambda x: x * 41.5)(np.float32(2))) == 83
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (UnsupportedError("no such op"), "^UNIMPLEMENTED: no such op"),
        (InvalidProgramError("bad \udc80 module"), r"^INVALID_ARGUMENT: bad \\udc80 module"),
        (KeyError("slip"), "(?s)^INTERNAL: Traceback.*KeyError: 'slip'"),
    ],
)
def test_compiler_errors_keep_their_kind(monkeypatch, error, expected):
    def fail(*_):
        raise error

    monkeypatch.setattr(compilation, "compile_program", fail)
    with pytest.raises(JaxRuntimeError, match=expected):
        jax.jit(lambda x: x * 43.5)(np.float32(2))


def test_a_malformed_program_is_an_error(monkeypatch):
    monkeypatch.setattr(compilation, "compile_program", lambda *_: b"TENONPRG\x04\0\0\0\xff\xff")
    with pytest.raises(JaxRuntimeError, match="cut short"):
        jax.jit(lambda x: x * 44.5)(np.float32(2))


def test_what_jax_asks_of_an_executable():
    x = np.ones((128, 128), np.float32)
    compiled = jax.jit(lambda x: x @ x @ x @ x, donate_argnums=0).lower(x).compile()
    memory = compiled.memory_analysis()
    assert memory.argument_size_in_bytes == memory.output_size_in_bytes == x.nbytes
    assert memory.alias_size_in_bytes == x.nbytes
    assert memory.temp_size_in_bytes >= x.nbytes
    assert f"arena of {memory.temp_size_in_bytes} bytes" in compiled.as_text()
    assert "\n      launch " in compiled.as_text()
    assert compiled.cost_analysis()["flops"] >= 3 * 2 * 128**3
    assert compiled.output_formats.layout.major_to_minor == (0, 1)
    assert compiled.input_formats[0][0].layout.major_to_minor == (0, 1)


def test_a_result_in_host_memory():
    sharding = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    y = jax.jit(lambda x: x + 1, out_shardings=sharding)(fresh())
    assert y.sharding.memory_kind == "pinned_host"
    np.testing.assert_array_equal(y, np.arange(1000) + 1)


def test_programs_without_arguments_or_results():
    assert jax.jit(lambda: jnp.int32(3))() == 3
    assert jax.jit(lambda x: None).lower(1.0).compile()(1.0) is None


def test_tokens_cross_the_boundary():
    token = jax.jit(jax.lax.create_token)()
    _, y = jax.jit(lambda token, x: (jax.lax.after_all(token), x + 1))(token, 1)
    assert y == 2


def test_many_threads():
    @jax.jit
    def step(x):
        return (x @ x @ x).sum(0)

    def work(value):
        x = jnp.full((32, 32), value, jnp.float32)
        for _ in range(30):
            np.testing.assert_array_equal(increment(step(x)), np.full(32, (32 * value) ** 3 + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, [i % 5 for i in range(24)]))
