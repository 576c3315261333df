"""What each process of a job runs: job_scripts.py FUNCTION COORDINATOR COUNT INDEX."""

import contextlib
import ipaddress
import os
import signal
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import transformer
from jax import P, lax
from jax.experimental import io_callback, multihost_utils


def is_tenon():
    return "tenon" in jax.devices()[0].client.platform_version


def spread(function, *shares, order=None):
    """Calls `function` with one row of each of `shares` on each device. Gives this process's rows."""
    assert is_tenon()
    devices = [jax.devices()[i] for i in order or range(jax.device_count())]
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "i"), P("i"))

    def on_device(*rows):
        return jax.tree.map(lambda y: y[None], function(*(x[0] for x in rows)))

    def local_rows(y):
        return {shard.index[0].start: np.asarray(shard.data)[0] for shard in y.addressable_shards}

    mapped = jax.shard_map(on_device, mesh=sharding.mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False)
    placed = [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in shares]
    return [local_rows(y) for y in jax.tree.leaves(jax.jit(mapped)(*placed))]


def check(name, rows, expected):
    assert len(rows) == jax.local_device_count()
    for rank, row in rows.items():
        np.testing.assert_array_equal(row, expected[rank], err_msg=name)
    print("passed", name)


def data(*shape):
    return np.random.default_rng(0).integers(-99, 99, (jax.device_count(), *shape)).astype(np.float32)


def check_collectives(name, groups, width, order=None):
    n, x = len(groups[0]), data(len(groups[0]), width)
    named = {"axis_name": "i", "axis_index_groups": groups}
    cases = {
        "all_gather": (lambda x: lax.all_gather(x, **named), lambda xs, _: xs),
        "all_reduce": (lambda x: lax.psum(x, **named), lambda xs, _: xs.sum(0)),
        "maximum": (lambda x: lax.pmax(x, **named), lambda xs, _: xs.max(0)),
        "reduce_scatter": (lambda x: lax.psum_scatter(x, **named), lambda xs, i: xs.sum(0)[i]),
        "all_to_all": (
            lambda x: lax.all_to_all(x, split_axis=0, concat_axis=0, **named),
            lambda xs, i: xs[:, i],
        ),
        "loop": (
            lambda x: lax.fori_loop(0, 3, lambda _, y: lax.psum(y, **named), x),
            lambda xs, _: xs.sum(0) * n * n,
        ),
    }
    results = spread(lambda x: [run(x) for run, _ in cases.values()], x, order=order)
    for (kind, (_, expect)), rows in zip(cases.items(), results, strict=True):
        expected = {rank: expect(x[group], i) for group in groups for i, rank in enumerate(group)}
        check(f"{kind} {name}", rows, expected)


def check_permute():
    x = data(1_100_000)
    (rows,) = spread(lambda x: lax.ppermute(x, "i", [(0, 1), (1, 2), (3, 0)]), x)
    check("permute", rows, [x[3], x[0], x[1], 0 * x[0]])


def check_long_message():
    """It has more pieces than may be under way at once."""

    def count_wrong(rank):
        steps = lax.iota(np.int32, 17 << 20)
        return jnp.sum(lax.ppermute(steps + rank, "i", [(1, 2)]) != (steps + 1) * (rank == 2))

    check("long message", *spread(count_wrong, np.arange(4, dtype=np.int32)), [0] * 4)


def check_ragged():
    count = jax.device_count()
    x, expected = data(3 * count, 2), np.full((count, 3 * count, 2), -1, np.float32)
    sizes = np.random.default_rng(1).integers(0, 4, (count, count), np.int32)
    starts, targets = (np.cumsum(sizes, axis, np.int32) - sizes for axis in (1, 0))
    given = (x, expected.copy(), starts, sizes, targets, sizes.T)
    (rows,) = spread(lambda *parts: lax.ragged_all_to_all(*parts, axis_name="i"), *given)
    for (i, j), size in np.ndenumerate(sizes):
        expected[j, targets[i, j] :][:size] = x[i, starts[i, j] :][:size]
    check("ragged_all_to_all", rows, expected)


def check_same_bits():
    for width in (50, 100_001):
        x = np.random.default_rng(0).standard_normal((jax.device_count(), width), np.float32)
        (rows,) = spread(lambda x: lax.all_gather(lax.psum(x, "i"), "i"), x)
        for sums in rows.values():
            assert len({each.tobytes() for each in sums}) == 1
            np.testing.assert_allclose(sums[0], x.sum(0), atol=1e-5)
    print("passed same bits")


def check_devices():
    index = jax.process_index()
    assert [(d.id, d.process_index) for d in jax.devices()] == [(0, 0), (1, 0), (2, 1), (3, 1)]
    assert [(d.id, d.local_hardware_id) for d in jax.local_devices()] == [(2 * index, 0), (2 * index + 1, 1)]
    assert (jnp.arange(3) + index).devices() == {jax.local_devices()[0]}
    print("passed devices")

    multihost_utils.sync_global_devices("here")
    assert multihost_utils.process_allgather(np.array([index + 5])).tolist() == [[5], [6]]
    assert multihost_utils.broadcast_one_to_all(np.int32(index + 7)) == 7
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), P("i"))
    x = jax.make_array_from_process_local_data(sharding, np.arange(4.0) + 4 * index)
    if index == 1:  # with no collective, a program needs no other process
        assert (x + 1).addressable_data(0).tolist() == [5, 6]
    assert x.sum() == 28
    print("passed multihost_utils")


def print_listeners():
    """The addresses of this process's TCP listeners and UDP sockets."""
    own = set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            own.add(os.readlink(link))
    found = []
    for table in ("tcp", "tcp6", "udp", "udp6"):
        for row in map(str.split, Path("/proc/net", table).read_text().splitlines()[1:]):
            if f"socket:[{row[9]}]" in own and (row[3] == "0A" or "udp" in table):
                words = np.frombuffer(bytes.fromhex(row[1].partition(":")[0]), ">u4")
                address = ipaddress.ip_address(words.astype("=u4").tobytes())
                found.append(str(getattr(address, "ipv4_mapped", None) or address))
    print("listens on", sorted(set(found)))


def collectives():
    check_devices()
    check_collectives("of all", [[0, 1, 2, 3]], 3)
    check_collectives("of much", [[0, 1, 2, 3]], 300_001, order=[2, 0, 3, 1])
    check_collectives("in pairs", [[2, 0], [1, 3]], 5)
    check_collectives("within processes", [[0, 1], [3, 2]], 5)
    check_permute()
    check_long_message()
    check_ragged()
    check_same_bits()
    print_listeners()


def uneven():
    check_collectives("of all", [[3, 0, 2, 1]], 30_001)
    check_ragged()
    check_same_bits()


def training():
    assert is_tenon()
    results = []
    # The second mesh has the tensor-parallel axis across the processes.
    crossed = [jax.devices()[i] for i in (0, 2, 1, 3)]
    for devices, shape in ((jax.local_devices(), (1, 1)), (jax.devices(), (2, 2)), (crossed, (2, 2))):
        mesh = transformer.mesh_of(devices, *shape)
        step, (weights, tokens) = transformer.training_step(mesh), transformer.inputs(mesh)
        first, _, weights = step(weights, tokens)
        results.append([float(first), float(step(weights, tokens)[0])])
    assert results[0][1] < results[0][0]
    np.testing.assert_allclose(results[1:], results[:1] * 2, rtol=1e-5)
    print("passed training in", os.readlink("/proc/self/ns/net"))
    print_listeners()


def sum_for_ever(act=lambda step: None, pairs=None, width=1000):
    """One program that never ends. It calls `act` on each device before each exchange."""

    def call(step):
        if step == 0 and jax.local_device_count() == 1:  # a short timeout must not count compiling
            jax._src.distributed.global_state.client.wait_at_barrier("compiled", 200_000)
        if step == 3:
            print("in mid-step")
        if step <= 3:
            act(int(step))
        return np.float32(0)

    def body(state):
        step, x = state
        x += io_callback(call, jax.ShapeDtypeStruct((), np.float32), step)
        return step + 1, lax.ppermute(x, "i", pairs) if pairs else lax.pmean(x, "i")

    spread(lambda x: lax.while_loop(lambda state: state[0] >= 0, body, (0, x))[1], data(width))


def sum_much_for_ever():
    sum_for_ever(width=4 << 20)


def hang_in_last():
    """Process 0 hears only from process 1, which in turn waits for process 2."""
    hangs = jax.process_index() == 2
    sum_for_ever(lambda step: time.sleep(600 * (hangs and step == 3)), [(2, 1), (1, 0)])


def hang_in_second():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sum_for_ever(lambda step: time.sleep(600 * (jax.process_index() == 1 and step == 3)))


def interrupt_second():
    """Process 1 gets Ctrl-C in a kernel that never ends, while process 0 waits for its result."""
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt():
        time.sleep(0.3)  # for process 0 to get there
        os.kill(os.getpid(), signal.SIGINT)
        return np.float32(1)

    def step(rank):
        # The last device does not run on Python's main thread, which would raise in the callback.
        is_last = rank == lax.pmax(rank, "i")
        x = lax.cond(is_last, lambda: io_callback(interrupt, np.float32(1)), lambda: np.float32(1))
        return lax.psum(lax.while_loop(lambda x: (x > 0) & (rank >= 2), lambda x: x + 1, x), "i")

    print("got", spread(step, np.arange(4, dtype=np.int32)))


def raise_in_second():
    def act(step):
        if jax.process_index() == 1 and step == 3:
            raise ValueError("a bad batch")

    try:
        sum_for_ever(act)
    except jax.errors.JaxRuntimeError as error:
        print("first:", error)
    assert jnp.arange(3).sum() == 3
    multihost_utils.sync_global_devices("again")


def exit_in_second():
    multihost_utils.sync_global_devices("both")
    if jax.process_index() == 0:
        multihost_utils.sync_global_devices("one")


def differ():
    spread(lambda x: lax.psum(x, "i"), data(5 + jax.process_index()))


def name_backend():
    print("Tenon" if is_tenon() else "stock", "with", jax.device_count(), "devices")


def lack_mpi_in_second():
    from jax_tenon.jax_bridge import mpi

    if jax._src.distributed.global_state.process_id == 1:
        mpi._LIBRARY = "libabsent.so"
    # Gloo would listen at the address of the host's name.
    jax.config.update("jax_cpu_collectives_implementation", None)
    name_backend()


if __name__ == "__main__":
    script, coordinator, count, index = sys.argv[1:]
    jax.distributed.initialize(
        coordinator,
        int(count),
        int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )
    globals()[script]()
