"""Tenon compiles wherever stock JAX can, however few frames or little stack its caller has left."""

import sys
import threading

import jax
import jaxlib.version
import numpy as np
import pytest

from jax_tenon._core import call_with_headroom
from jax_tenon.compiler import compilation

PRELUDE = """
    import sys, threading
    from jax import lax
    x = np.full(4, 0.5, np.float32)
    def chain(x):
        for _ in range(400):
            x = lax.max(lax.neg(x), x)
        return x
    def branches(x, depth=30):
        return lax.cond(x[0] > 0, lambda x: branches(x, depth - 1), lax.neg, x) if depth else chain(x)
    def loops(x, depth=20):
        return lax.while_loop(lambda x: x[0] < 0, lambda x: loops(x, depth - 1), x) if depth else chain(x)
    def calls(x, depth=50):
        return jax.jit(lambda x: calls(x, depth - 1))(x) if depth else chain(x)
    def factor(x):
        return jnp.diag(jnp.linalg.cholesky(jnp.diag(x * x)))
    def lower_all():
        return [jax.jit(f).lower(x) for f in (chain, branches, loops, calls, factor)]
    def with_spare(frames, function):
        def descend(levels):
            return descend(levels - 1) if levels else function()
        return descend(sys.getrecursionlimit() - frames)
    def check(results):
        assert "tenon" in jax.devices()[0].client.platform_version
        np.testing.assert_allclose(results, 0.5, 1e-6)
"""


@pytest.mark.parametrize("limit", [1000, 60])
def test_compiling_needs_no_more_frames_than_stock(run_python, limit):
    script = f"""
    programs = lower_all()
    sys.setrecursionlimit({limit})
    results = [with_spare(30, program.compile)(x) for program in programs]
    assert sys.getrecursionlimit() == {limit}
    sys.setrecursionlimit(1000)
    check(results)
    """
    run_python(PRELUDE + script, TENON_CACHE="off")


def test_jax_may_start_deep_in_a_recursion(run_python):
    run_python(PRELUDE + "    check(with_spare(60, lambda: jax.jit(lax.abs)(x)))", TENON_CACHE="off")


def test_a_thread_with_a_small_stack_compiles_in_its_own_context(run_python):
    script = """
    import contextvars
    from concurrent.futures import ThreadPoolExecutor
    from jax_tenon.compiler import compilation
    variable, seen = contextvars.ContextVar("variable", default=False), set()
    build = compilation.build_program
    def through_c(levels):
        return levels and max(map(through_c, [levels - 1]))
    compilation.build_program = lambda *given: through_c(600) or seen.add(variable.get()) or build(*given)
    def run(program):
        variable.set(True)
        return program.compile()(x)
    programs = lower_all()
    threading.stack_size(128 << 10)
    with ThreadPoolExecutor(3) as pool:
        check(list(pool.map(run, programs)))
    assert sys.getrecursionlimit() == 1000
    print(*seen)
    """
    on_callers_thread = jaxlib.version.__version_info__ >= (0, 12)
    assert run_python(PRELUDE + script, TENON_CACHE="off").stdout == f"{on_callers_thread}\n"


def reachable_depth():
    try:
        return 1 + reachable_depth()
    except RecursionError:
        return 0


def test_a_failed_compile_leaves_the_limit_as_it_was(monkeypatch):
    before = sys.getrecursionlimit(), reachable_depth()

    def endless(*_):
        endless()

    monkeypatch.setattr(compilation, "compile_program", endless)
    with pytest.raises(Exception, match="RecursionError"):
        jax.jit(lambda x: x * 52.5)(np.float32(2))
    assert (sys.getrecursionlimit(), reachable_depth()) == before


def test_headroom_lasts_until_each_thread_is_done():
    before = sys.getrecursionlimit()
    entered, done = threading.Event(), threading.Event()
    other = threading.Thread(target=call_with_headroom, args=[lambda: entered.set() or done.wait()])
    other.start()
    entered.wait()
    assert call_with_headroom(lambda: done.set() or other.join() or reachable_depth()) > before
    assert sys.getrecursionlimit() == before


def test_a_limit_set_meanwhile_stays_and_a_forked_child_gets_the_users(run_python):
    run_python("""
        import os, sys, threading
        from jax_tenon._core import call_with_headroom
        call_with_headroom(lambda: sys.setrecursionlimit(1234))
        assert sys.getrecursionlimit() == 1234
        entered, done = threading.Event(), threading.Event()
        threading.Thread(target=call_with_headroom, args=[lambda: entered.set() or done.wait()]).start()
        entered.wait()
        if os.fork() == 0:
            os._exit(sys.getrecursionlimit() != 1234)
        done.set()
        assert os.wait()[1] == 0
    """)
