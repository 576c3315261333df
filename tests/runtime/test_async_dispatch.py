"""Long calls on the CPU return at once, and nothing else about them changes."""

import contextlib
import ctypes
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators have their own queue")


@pytest.fixture(autouse=True)
def leave_no_error_for_other_tests():
    yield
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()


class Gate:
    """The identity, as a long program whose callback waits to be let through and then calls `action`."""

    def __init__(self, example):
        self._opened = threading.Event()
        self._opened.set()
        self.action = lambda: time.sleep(0.03)
        self.program = jax.jit(lambda x: jax.pure_callback(self._pass, x, x))
        for _ in range(2):
            self.program(example).block_until_ready()
        self.action = lambda: None
        self._opened.clear()

    def _pass(self, x):
        assert self._opened.wait(30), "the call did not return"
        self.action()
        return x

    def open(self):
        self._opened.set()


def aligned(values):
    """A copy that `device_put` shares."""
    memory = np.zeros(values.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    array = memory[start : start + values.nbytes].view(values.dtype)
    array[:] = values
    return array


X = np.arange(16, dtype=np.int32)
add = jax.jit(jnp.add)
increment_in_place = jax.jit(lambda x: x + 1, donate_argnums=0)


def test_only_what_depends_on_a_long_call_waits_for_it():
    gate = Gate(X)
    y = gate.program(X)
    dependent, independent = add(y, X), add(X, X)
    copy, narrow = jax.device_put(y, may_alias=False), y.astype(jnp.uint4)
    narrow.copy_to_host_async()
    assert [x.is_ready() for x in (y, dependent, copy, independent)] == [False, False, False, True]
    threading.Timer(0.02, gate.open).start()
    assert ctypes.c_int32.from_address(dependent.unsafe_buffer_pointer() + 4).value == 2 * X[1]
    for result, expected in ((dependent, 2 * X), (copy, X), (narrow, X)):
        np.testing.assert_array_equal(np.asarray(result).astype(np.int32), expected)


@pytest.mark.parametrize("share", [np.asarray, jax.device_put, jnp.from_dlpack])
def test_numpy_may_change_an_argument_at_once(share):
    gate, host = Gate(X), aligned(X)
    y = add(gate.program(X), share(host))
    host[:] = -1
    gate.open()
    np.testing.assert_array_equal(y, 2 * X)


def test_a_short_call_with_a_large_shared_argument_runs_inline():
    gate, host = Gate(X), aligned(np.ones(2**22, np.int32))
    pick = jax.jit(lambda indices, table: table[indices])
    pick(X, host)
    indices = gate.program(X)
    threading.Timer(0.02, gate.open).start()
    picked = pick(indices, host)
    assert picked.is_ready()
    np.testing.assert_array_equal(picked, 1)


def test_donation_waits_for_a_queued_reader_and_copies_nothing():
    gate, x = Gate(X), add(X, 0 * X)
    increment_in_place(add(X, X))
    address = x.unsafe_buffer_pointer()
    read = add(gate.program(X), x)
    updated = increment_in_place(increment_in_place(x))
    assert x.is_deleted()
    gate.open()
    assert updated.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(read, 2 * X)
    np.testing.assert_array_equal(updated, X + 2)


def test_an_error_reaches_whoever_reads():
    gate = Gate(X)
    gate.action = lambda: 1 / 0
    y = gate.program(X)
    results = y, add(y, y), jax.device_put(y, may_alias=False)
    gate.open()
    for result in results:
        with pytest.raises(Exception, match="division by zero"):
            np.asarray(result)
    gate.action = lambda: None
    np.testing.assert_array_equal(gate.program(X), X)


@pytest.mark.parametrize("ordered", [False, True])
def test_effects_keep_their_order(ordered):
    seen = []
    note = jax.jit(lambda x: io_callback(lambda x: seen.append(int(x)), None, x, ordered=ordered))
    note(np.int32(0))
    gate = Gate(np.int32(1))
    late = gate.program(np.int32(1))
    threading.Timer(0.05, gate.open).start()
    note(late)
    note(np.int32(2))
    jax.effects_barrier()
    assert seen == [0, 1, 2]


@pytest.mark.parametrize("read", [np.asarray, jax.block_until_ready, jnp.negative])
def test_a_callback_may_read_what_is_queued_behind_it_but_not_its_own_result(read):
    first, second = Gate(X), Gate(X)
    y, later = first.program(X), second.program(X)
    assert not later.is_ready()
    first.action = lambda: read(later)
    second.open()
    first.open()
    np.testing.assert_array_equal(y, X)

    third = Gate(X)
    own = add(third.program(X), X)
    assert not own.is_ready()
    third.action = lambda: read(own)
    third.open()
    with pytest.raises(Exception, match="until the callback returns"):
        np.asarray(own)
    third.action = lambda: None
    third.program(X).block_until_ready()


def poll(x):
    deadline = time.monotonic() + 30
    while not x.is_ready():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def read_in_a_helper(x):
    helper = threading.Thread(target=np.asarray, args=[x], daemon=True)
    helper.start()
    helper.join(30)
    assert not helper.is_alive()


@pytest.mark.parametrize("read", [poll, read_in_a_helper, np.asarray])
def test_independent_work_overtakes_a_callback_however_it_waits(read):
    long = jax.jit(lambda x: jax.lax.fori_loop(0, 40, lambda _, a: jnp.tanh(a @ a), x).astype(jnp.int4))
    gate, zeros = Gate(X), jnp.zeros((256, 256))
    long(zeros).block_until_ready()
    y = add(gate.program(X), X)
    later = long(zeros)
    later.copy_to_host_async()
    gate.action = lambda: read(later)
    gate.open()
    np.testing.assert_array_equal(y, 2 * X)


def test_a_call_with_callbacks_overtakes_in_the_end():
    first, second = Gate(X), Gate(X)
    y, later = first.program(X), second.program(X)
    first.action = lambda: poll(later)
    second.open()
    first.open()
    np.testing.assert_array_equal(y, X)


@pytest.mark.parametrize(
    "read", [np.asarray, np.from_dlpack, jax.block_until_ready, jnp.negative, lambda x: x[0], str]
)
def test_a_callback_that_reads_its_own_result_fails_only_that_read(read):
    gate, refused = Gate(X), []

    def try_to_read():
        try:
            read(state)
        except Exception as error:
            refused.append(error)

    state = gate.program(X)
    gate.action = try_to_read
    gate.open()
    np.testing.assert_array_equal(state.block_until_ready(), X)
    assert refused


def test_a_callback_spoils_no_host_copy_of_its_own_result():
    gate, answers = Gate(X), []

    def look():
        answers.append(state.is_ready())
        state.copy_to_host_async()
        for read in (np.asarray, jax.device_get):
            with pytest.raises(jax.errors.JaxRuntimeError, match="until the callback returns"):
                read(state)

    state = gate.program(X).astype(jnp.uint4)  # which, like a sharded array, is read through a copy
    gate.action = look
    gate.open()
    np.testing.assert_array_equal(np.asarray(state.block_until_ready()).astype(np.int32), X)
    assert answers == [False]


@pytest.mark.parametrize("ordered", [False, True])
def test_an_error_that_nobody_reads_is_reported_once(ordered):
    check = jax.jit(lambda x: io_callback(lambda x: [6 // int(x)].clear(), None, x, ordered=ordered))
    check(np.int32(1))
    gate = Gate(np.int32(0))
    zero = gate.program(np.int32(0))
    threading.Timer(0.05, gate.open).start()
    check(zero)
    check(np.int32(1))
    with pytest.raises(jax.errors.JaxRuntimeError, match="by zero"):
        jax.effects_barrier()
    jax.effects_barrier()


@pytest.mark.parametrize("read", [None, np.asarray, jax.block_until_ready])
def test_the_barrier_raises_an_error_unless_a_read_has(read):
    gate = Gate(X)
    gate.action = lambda: 1 / 0
    y = add(gate.program(X), X)
    gate.open()
    if not read:
        poll(y)
    with pytest.raises(Exception, match="by zero"):
        read(y) if read else jax.effects_barrier()
    jax.effects_barrier()


def test_copies_of_an_unfinished_array_are_bounded_in_number_and_threads():
    gate, passed = Gate(X), []
    gate.action = lambda: passed.append(True)
    y = gate.program(X)
    threads = len(os.listdir("/proc/self/task"))
    copies = [jax.device_put(y, may_alias=False) for _ in range(1024)]
    assert not y.is_ready()
    threading.Timer(0.05, gate.open).start()
    copies.append(jax.device_put(y, may_alias=False))
    assert passed
    jax.block_until_ready(copies)
    assert len(os.listdir("/proc/self/task")) <= threads + max(16, os.cpu_count()) + 2


def test_a_dlpack_export_waits_for_queued_readers_and_asarray_does_not():
    gate, x, other = Gate(X), add(X, 0 * X), add(X, 0 * X)
    y = add(add(gate.program(X), x), other)
    np.asarray(other)
    assert not y.is_ready()
    threading.Timer(0.05, gate.open).start()
    exported = np.from_dlpack(x)
    ctypes.memset(exported.ctypes.data, 0, X.nbytes)
    np.testing.assert_array_equal(y, 3 * X)


@pytest.mark.parametrize("kind", ["pure", "buffer"])
def test_a_callback_has_its_callers_transfer_guard(kind):
    def guarded():
        try:
            add(X, X)
        except Exception as error:
            return np.full_like(X, "Disallowed" in str(error))
        return 0 * X

    def fill(_context, out, _x):
        np.asarray(out)[...] = guarded()

    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    calls = {
        "pure": lambda x: jax.pure_callback(lambda _: guarded(), shape, x),
        "buffer": buffer_callback(fill, shape),
    }
    ask, gate = jax.jit(calls[kind]), Gate(X)
    x = gate.program(X)
    with jax.transfer_guard_host_to_device("disallow"):
        y = ask(x)
    gate.open()
    np.testing.assert_array_equal(y, 1)
    np.testing.assert_array_equal(ask(gate.program(X)), 0)


def test_ordered_effects_go_on_after_one_fails():
    seen = []
    note = jax.jit(lambda x: io_callback(lambda x: seen.append(6 // int(x)), None, x, ordered=True))
    note(np.int32(6))
    gate = Gate(np.int32(0))
    note(gate.program(np.int32(0)))
    gate.open()
    with pytest.raises(Exception, match="by zero"):
        jax.effects_barrier()
    note(np.int32(3))
    jax.effects_barrier()
    assert seen == [1, 2]


def test_a_callback_has_its_callers_settings():
    with jax.enable_x64():
        x = np.float64(1 + 2**-40)
        gate = Gate(x)
        y = gate.program(x)
    gate.open()
    assert np.asarray(y) == x


# From 0.12 on, JAX itself hides the mesh from its other callbacks.
@pytest.mark.parametrize("kind", ["buffer", "io"] if jax.__version_info__ < (0, 12) else ["buffer"])
def test_a_callback_sees_the_chip_that_its_caller_names(kind):
    def note(*_):
        seen.append(jax.sharding.get_abstract_mesh().abstract_device)

    seen, gate = [], Gate(X)
    chip = jax.sharding.Mesh(jax.devices()[:1], "x").abstract_mesh.abstract_device
    calls = {"buffer": buffer_callback(note, jax.typeof(X)), "io": lambda x: (io_callback(note, None, x), x)}
    x = gate.program(X)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        y = jax.jit(calls[kind])(x)
    gate.open()
    jax.block_until_ready(y)
    assert chip is not None
    assert seen == [chip]


def test_a_slow_first_callback_does_not_delay_the_second_calls_error():
    actions = iter([lambda: time.sleep(0.05), lambda: 1 / 0])
    program = jax.jit(lambda x: jax.debug.callback(lambda _: next(actions)(), x))
    program(X)
    with pytest.raises(Exception, match="by zero"):
        program(X)


def test_the_callbacks_of_a_thread_have_run_once_it_is_joined():
    gate, seen = Gate(X), []
    gate.action = lambda: seen.append(time.sleep(0.05))
    gate.open()
    thread = threading.Thread(target=gate.program, args=[X])
    thread.start()
    thread.join()
    assert seen


def test_threads_do_not_wait_for_each_other():
    first, second = Gate(X), Gate(X)
    y = first.program(X)
    second.open()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: second.program(X).block_until_ready()).result()
    assert not y.is_ready()
    first.open()
    y.block_until_ready()


@pytest.mark.parametrize("seed", [0, 1])
def test_threads_donation_callbacks_errors_and_overwritten_arguments(seed):
    def slowly(x, fails):
        time.sleep(0.002)
        if fails:
            raise ValueError("as asked")
        return add(x, x)

    double = jax.jit(lambda x, fails: jax.pure_callback(slowly, x, x, fails))
    shared = [(jnp.asarray(X), X)]  # an expected value of None stands for an error

    def check(array, expected):
        if expected is None:
            with pytest.raises(Exception, match="as asked"):
                np.asarray(array)
        else:
            np.testing.assert_array_equal(array, expected)

    def work(number):
        random, host = np.random.default_rng([seed, number]), aligned(X)
        x, expected = add(X, X), 2 * X
        for _ in range(100):
            action = random.integers(6)
            host[:] = operand = random.integers(100, size=16, dtype=np.int32)
            try:
                if action == 0:
                    fails = random.random() < 0.15
                    before, expected = expected, None
                    x, expected = double(x, fails), None if fails or before is None else 2 * before
                    continue
                if action == 1:
                    x, operand = increment_in_place(x), 1
                elif action == 2:
                    x = add(x, host)
                elif action == 3:
                    other, operand = shared[random.integers(len(shared))]
                    x = add(x, other)
                elif action == 4 and expected is not None:
                    shared.append((add(x, host), expected + operand))
                    continue
                else:
                    check(x, expected)
                    x, expected = add(X, host), X
                expected = None if expected is None else expected + operand
            except (jax.errors.JaxRuntimeError, ValueError) as error:  # a call that ran inline
                assert expected is None and "as asked" in str(error)
                x, expected = add(X, X), 2 * X
        double(X, False).block_until_ready()

    double(X, False)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    for pair in shared:
        check(*pair)


SLOW = """
    import os, signal, threading, time
    def say(x):
        time.sleep(0.03)
        print(int(x), threading.current_thread() is threading.main_thread(), flush=True)
        return x + 1
    step = jax.jit(lambda x: jax.pure_callback(say, x, x))
    x = step(step(np.int32(0))).block_until_ready()
"""


def test_ctrl_c_fork_and_exit_let_queued_calls_finish(run_python):
    script = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        x = step(x)
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        x = step(x)
    if os.fork() == 0:
        signal.alarm(120)
        step(x).block_until_ready()
        os._exit(0)
    assert os.wait()[1] == 0
    step(step(x))
    """
    assert run_python(SLOW + script).stdout.splitlines()[2:] == [f"{n} False" for n in (2, 3, 4, 4, 5)]


def test_ctrl_c_stops_an_endless_queued_loop(run_python):
    script = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > -9, jnp.cos, x.astype(float)))
    endless = endless.lower(x).compile()
    y = endless(step(x))
    try:
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        y.block_until_ready()
    except KeyboardInterrupt:
        try:
            np.asarray(y)
        except Exception as error:
            print(error)
    endless(step(x))  # which must not keep the process alive
    """
    done = run_python(SLOW + script)
    assert "CANCELLED" in done.stdout and not done.stderr


def test_jax_can_turn_it_off(run_python):
    script = "    jax.config.update('jax_cpu_enable_async_dispatch', False)" + SLOW + "    step(x)"
    assert run_python(script).stdout.splitlines() == [f"{n} True" for n in range(3)]


def test_a_failed_ordered_callback_leaves_other_devices_alone(run_python):
    script = """
    from jax.experimental import io_callback
    divide = jax.jit(lambda x: io_callback(lambda x: np.int32(6 // int(x)), x, x, ordered=True))
    try:
        divide(jax.device_put(step(x) * 0, jax.devices()[0])).block_until_ready()
    except Exception as error:
        print("by zero" in str(error))
    print(divide(jax.device_put(np.int32(2), jax.devices()[1])))
    jax.effects_barrier()
    """
    assert run_python(SLOW + script, JAX_NUM_CPU_DEVICES="2").stdout.split()[-2:] == ["True", "3"]


def test_threads_may_queue_collectives_on_the_same_devices(run_python):
    script = """
    from concurrent.futures import ThreadPoolExecutor
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    def work(devices):
        mesh = Mesh(devices, "i")
        average = lambda x: jax.lax.fori_loop(0, 8, lambda _, x: x / 2 + jax.lax.psum(x, "i") / 4, x)
        step = jax.jit(jax.shard_map(average, mesh=mesh, in_specs=P("i"), out_specs=P("i")), donate_argnums=0)
        x = jax.device_put(np.repeat(np.float32([1, 3]), 2**20), NamedSharding(mesh, P("i")))
        for _ in range(6):
            x = step(x)
        return np.allclose(x, 2)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(work, [jax.devices(), jax.devices()[::-1]]))
    """
    run_python(script, JAX_NUM_CPU_DEVICES="2")
