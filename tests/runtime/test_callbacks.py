"""Python callbacks from compiled programs."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError
from jax.experimental import checkify, io_callback


def through_python(function, x):
    return jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def test_debug_print(capsys):
    jax.jit(lambda x: jax.debug.print("x = {}", x + 1))(2)
    jax.effects_barrier()
    assert capsys.readouterr().out == "x = 3\n"


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int4, jnp.bool_, jnp.complex64])
def test_a_strided_result(dtype):
    x = (np.arange(9).reshape(3, 3) % 5).astype(dtype)
    y = jax.jit(lambda x: through_python(lambda a: np.asarray(a).T[::-1], x))(x)
    np.testing.assert_array_equal(y, x.T[::-1])


def test_empty_arrays():
    assert jax.jit(lambda x: through_python(np.transpose, x))(np.zeros((0, 0))).shape == (0, 0)


def test_ordered_callbacks_in_loops_keep_their_arguments():
    seen = []

    @jax.jit
    def count(start, stop):
        def body(i):
            io_callback(seen.append, None, jnp.full(64, i), ordered=True)
            return i + 1

        return jax.lax.while_loop(lambda i: i < stop, body, start)

    count(0, 3)
    count(3, 7)
    jax.effects_barrier()
    assert [int(x[63]) for x in seen] == list(range(7))


def test_hundreds_of_callbacks_in_one_program():
    seen = []

    def program():
        for i in range(270):
            io_callback(lambda i=i: seen.append(i), None, ordered=True)

    jax.jit(program)()
    jax.effects_barrier()
    assert seen == list(range(270))


def test_a_callback_may_run_the_program_that_called_it():
    @jax.jit
    def triangle(n):
        doubled = through_python(lambda n: 2 * np.asarray(n), n)
        rest = through_python(lambda n: triangle(np.asarray(n) - 1) if n else np.int32(0), n)
        return doubled // 2 + rest

    assert triangle(np.int32(1)) == 1  # JAX refuses to re-enter a call that it is still compiling for
    assert triangle(np.int32(12)) == 78


def test_an_exception_reaches_the_caller_and_the_device_goes_on():
    def root(x):
        if x < 0:
            raise ValueError("no root of a negative")
        return np.sqrt(x)

    f = jax.jit(lambda x: through_python(root, x) + 1)
    for _ in range(2):
        with pytest.raises((JaxRuntimeError, ValueError), match="no root of a negative"):
            f(np.float32(-1)).block_until_ready()
        assert f(np.float32(9)) == 4


def test_checkify():
    def safe_log(x):
        checkify.check(x > 0, "{x} is not positive", x=x)
        return jnp.log(x)

    checked = jax.jit(checkify.checkify(safe_log))
    assert checked(1.0)[0].get() is None
    assert "-2.0 is not positive" in checked(-2.0)[0].get()


def test_callbacks_from_many_threads():
    f = jax.jit(lambda x: through_python(np.negative, x + 1) * (x + 2))
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda i: int(f(np.int32(i))), range(100)))
    assert results == [-(i + 1) * (i + 2) for i in range(100)]


def test_tenon_alone_and_a_clean_exit(run_python):
    done = run_python(
        """
        import threading
        f = jax.jit(lambda x: (jax.debug.print("{}", x, ordered=True), x + 1)[1])
        kept = f(1), np.asarray(f(2)), jnp.from_dlpack(np.ones(3, "f"))
        threading.Timer(0.05, f, [3]).start()
        """,
        JAX_PLATFORMS="tenon_cpu",
    )
    assert (done.stdout, done.stderr) == ("1\n2\n3\n", "")
