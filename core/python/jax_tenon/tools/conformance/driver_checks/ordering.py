"""Streams and events. Each check runs behind a backlog, so that a fault shows without luck."""

from __future__ import annotations

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jax_tenon.runtime.driver import ON_DEVICE, SYNCHRONOUS, TO_DEVICE, TO_HOST, Handle
from jax_tenon.tools.conformance.driver_checks.check import check, require, require_equal
from jax_tenon.tools.conformance.driver_checks.errors import NotApplicableError
from jax_tenon.tools.conformance.driver_checks.rig import PAGE, THREADS, Data, Rig, on_threads

_SIZES = (8, PAGE, 64 * PAGE)  # a driver may send small copies by another road
_SECONDS_TO_POLL = 0.25  # a driver may put work off until something waits for it


@check(
    "events.wait",
    "event_wait returns only when all that was submitted before the event has finished.",
    needs="copies.round_trip",
)
def _wait(rig: Rig) -> None:
    device, early = rig.device, "event_wait returned while a copy submitted before the event"
    device.wait()  # with nothing to wait for
    for _ in rig.rounds():
        sent, received = rig.data(), rig.pinned_blank()
        memory = rig.placed(sent)
        with rig.behind_backlog():
            device.read(memory, received)
            event = device.record()
        rig.driver.call("event_wait", event)
        require(received.all(), f"{early} had yet to reach the host. The event completes too early.")
        rig.driver.call("event_wait", event)  # a second wait must return too

        source = rig.pinned_blank()
        source[:] = expected = rig.data()
        with rig.behind_backlog():
            device.write(memory, source)
        device.wait()
        source[:] = 0
        require_equal(device.get(memory, expected), expected, f"{early} had yet to read its source")


@check(
    "events.query",
    "event_query says that an event is complete only when it is, and always after a wait.",
    needs="events.wait",
)
def _query(rig: Rig) -> None:
    device = rig.device
    memory = rig.placed(rig.data())
    for _ in rig.rounds():
        received = rig.pinned_blank()
        with rig.behind_backlog():
            device.read(memory, received)
            event = device.record()
        deadline = time.monotonic() + _SECONDS_TO_POLL
        while not (complete := device.is_complete(event)) and time.monotonic() < deadline:
            time.sleep(0.001)
        require(received.all() or not complete, "It said complete while an earlier copy had yet to finish.")
        rig.driver.call("event_wait", event)
        require(device.is_complete(event), "It said not complete after event_wait had returned.")


@check(
    "stream.order",
    "Work on a stream runs in the order of its submission.",
    needs="copies.to_device copies.to_host copies.on_device",
)
def _order(rig: Rig) -> None:
    device = rig.device
    contents = [rig.data(_SIZES[-1]) for _ in range(3)]
    memories = [rig.placed(array) for array in contents]
    for number in rig.rounds():
        # A copy with a host side may block until the backlog is over, so some rounds put those last.
        kinds = rig.random.choice([TO_DEVICE, TO_HOST, ON_DEVICE], 60)
        blank = rig.blank if number % 4 < 2 else rig.pinned_blank
        copies, reads = [], []
        for kind in map(int, np.sort(kinds)[::-1] if number % 2 else kinds):
            (to, source), size = rig.random.permutation(3)[:2], int(rig.random.choice(_SIZES))
            if kind == TO_HOST:
                reads.append((received := blank(size), contents[source][:size].copy()))
                copies.append((kind, received.ctypes.data, memories[source], size))
            elif kind == TO_DEVICE:
                sent = blank(size)
                contents[to][:size] = sent[:] = rig.data(size)
                copies.append((kind, memories[to], sent.ctypes.data, size))
            else:
                contents[to][:size] = contents[source][:size]
                copies.append((kind, memories[to], memories[source], size))
        with rig.behind_backlog():
            for copy in copies:
                device.copy(*copy)
        device.wait()
        wrong = sum(not np.array_equal(found, expected) for found, expected in reads)
        require(
            not wrong,
            f"Among {len(kinds)} copies queued on one stream, {wrong} of the {len(reads)} to the host saw "
            "data from the wrong moment. Each kind is right when it runs alone, so they ran out of order.",
        )


@check(
    "stream.wait",
    "After stream_wait, a stream's later work starts only when the event is complete.",
    needs="stream.order",
)
def _stream_wait(rig: Rig) -> None:
    device = rig.device
    producer, consumer = device.stream, device.new_stream()
    for _ in rig.rounds():
        fresh = rig.data()
        origin, shared, result = rig.placed(fresh), rig.placed(rig.blank()), rig.placed(rig.blank())
        with rig.behind_backlog(producer):
            device.copy(ON_DEVICE, shared, origin, PAGE, producer)
            event = device.record(producer)
            rig.driver.call("stream_wait", consumer, event)
            device.copy(ON_DEVICE, result, shared, PAGE, consumer)
        require(
            np.array_equal(device.get(result, fresh, consumer), fresh),
            "A stream that was told to wait for another's event read memory before the other had written it.",
        )
        for stream in (producer, consumer):  # an event that is complete holds nothing up
            rig.driver.call("stream_wait", stream, event)
            device.wait(stream)
        producer, consumer = consumer, producer


@check(
    "stream.synchronous",
    "With TENON_DEVICE_SYNCHRONOUS, work is complete when the call that submitted it returns.",
    needs="copies.round_trip",
)
def _synchronous(rig: Rig) -> None:
    if not rig.device.info.flags & SYNCHRONOUS:
        raise NotApplicableError("The device does not have that flag.")
    memory = rig.placed(rig.data())
    for _ in rig.rounds():
        with rig.behind_backlog():
            received = rig.device.read(memory, rig.blank())
            require(received.all(), "copy returned before its data had reached the host.")


@check(
    "threads.streams",
    "Threads allocate, copy and wait at the same time, each on a stream of its own.",
    needs="stream.order memory.alignment",
)
def _streams_on_threads(rig: Rig) -> None:
    device, together = rig.device, threading.Barrier(THREADS)

    def work(thread: int) -> None:
        together.wait()
        random, stream = np.random.default_rng(thread), device.new_stream()
        for _ in range(100):
            sent = random.integers(1, 256, PAGE, np.uint8)
            first, second = device.put(sent, stream), device.allocate(PAGE)
            device.copy(ON_DEVICE, second, first, PAGE, stream)
            require_equal(device.get(second, sent, stream), sent, "A thread got back other data than it sent")
            device.release(first, PAGE)
            device.release(second, PAGE)

    on_threads(work)


@check(
    "threads.events",
    "Any thread may wait for an event, while another goes on submitting to its stream.",
    needs="stream.order",
)
def _events_on_threads(rig: Rig) -> None:
    device = rig.device
    memory = device.allocate(PAGE)

    def receive(event: Handle, received: Data, sent: Data) -> None:
        rig.driver.call("event_wait", event)
        require_equal(received, sent, "After event_wait on another thread than the one that recorded it")
        rig.driver.call("event_destroy", event)

    with ThreadPoolExecutor(THREADS) as pool:
        waits = []
        with rig.behind_backlog():
            for _ in range(100):
                sent = rig.data()
                received = device.read(device.write(memory, sent), rig.blank())
                waits.append(
                    pool.submit(receive, rig.driver.create("event_record", device.stream), received, sent)
                )
        for wait in waits:
            wait.result()
