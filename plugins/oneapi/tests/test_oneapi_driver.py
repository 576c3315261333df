"""The shipped driver on the stand-in, with nothing of the core in between."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from oneapi_driver import Gpu, adder, load, matrix_mad, spirv

from jax_tenon.runtime.driver import ON_DEVICE, DriverError, Status

pytestmark = pytest.mark.standin

COUNT = np.arange(32, dtype=np.int32)


@pytest.fixture
def driver():
    with Gpu() as opened:
        yield opened


def test_devices_describe_themselves(driver):
    assert driver.driver.device_count() == 2
    assert b"stand-in" in driver.info.kind
    assert (driver.info.memory_bytes, driver.info.flags) == (32 << 30, 0)
    assert driver.target == (
        "device=0xe223;ip=20.2.0;subgroup=16;threads=1024;shared=131072;units=32;dpas=1;f64=1;"
        "argument_bytes=2048"
    )
    with pytest.raises(DriverError, match="no Intel GPU 2"):
        Gpu(2)


def test_kernels_of_several_objects_run_in_order_on_parts_of_a_buffer(driver):
    module = driver.load(adder("one", 1), adder("ten", 10), adder("hundred", 100))
    memory = driver.put(COUNT)
    driver.start(module, "ten", [memory], groups=2)
    driver.copy(ON_DEVICE, memory, memory + 64, 64)
    driver.start(module, "hundred", [memory + 64])
    driver.start(module, "one", [None], groups=0)
    assert (driver.get(memory, COUNT) == np.r_[COUNT[16:] + 10, COUNT[16:] + 110]).all()


def test_local_memory_is_a_last_argument_and_an_empty_buffer_is_null(driver):
    reverse = f"""{load("value", "i32", "x")}
        %mine = getelementptr i32, ptr addrspace(3) %shared, i64 %i
        store i32 %value, ptr addrspace(3) %mine
        call spir_func void @_Z7barrierj(i32 1)
        %j = sub i64 31, %i
        %other = getelementptr i32, ptr addrspace(3) %shared, i64 %j
        %result = load i32, ptr addrspace(3) %other
        store i32 %result, ptr addrspace(1) %x.at"""
    barrier = "declare spir_func void @_Z7barrierj(i32) convergent"
    module = driver.load(spirv("reverse", ["empty", "x"], reverse, barrier, local="shared"))
    memory = driver.put(COUNT)
    driver.start(module, "reverse", [None, memory], threads=32, shared_bytes=128)
    assert (driver.get(memory, COUNT) == COUNT[::-1]).all()
    with pytest.raises(DriverError, match="asks for 1048576 bytes of local memory"):
        driver.start(module, "reverse", [None, memory], shared_bytes=1 << 20)


@pytest.mark.parametrize(("element", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_the_matrix_builtin_multiplies(driver, element, dtype):
    random = np.random.default_rng(0)
    a, b, total = (random.integers(-9, 9, (rows, 16)).astype(np.float32) for rows in (8, 16, 8))
    # A lane holds a column of each.
    lanes = [np.ascontiguousarray(x.T) for x in (a.astype(dtype), b.astype(dtype), total)]
    memories = [driver.put(x) for x in lanes]
    driver.start(driver.load(matrix_mad(element)), "mad", memories)
    assert (a @ b + total == driver.get(memories[2], lanes[2]).T).all()


def test_an_allocation_may_pass_four_gigabytes(driver):
    size = 5 << 30
    end = driver.write(driver.allocate(size) + size - COUNT.nbytes, COUNT)
    driver.start(driver.load(adder()), "add", [end], groups=2)
    assert (driver.get(end, COUNT) == COUNT + 1).all()


def test_memory_that_others_hold_is_out_of_memory_too(driver, monkeypatch):
    monkeypatch.setenv("STANDIN_FREE_MEMORY", "0")
    with pytest.raises(DriverError, match=r"Out of memory on the GPU: .* 64 bytes") as raised:
        driver.allocate(64)
    assert raised.value.status == Status.RESOURCE_EXHAUSTED


def test_bad_modules_and_launches_are_named(driver):
    unresolved = spirv("k", ["x"], "call spir_func void @absent()", "declare spir_func void @absent()")
    with pytest.raises(DriverError, match=r"(?s)cannot build a kernel.*Its log:.*absent"):
        driver.load(adder(), unresolved, adder("other"))
    for rubbish in (b"", b"\x7fELF"):
        with pytest.raises(DriverError, match="neither SPIR-V"):
            driver.load(rubbish)
    with pytest.raises(DriverError, match="rejects a native binary"):
        driver.load(b"TenonZeN and rubbish")
    module, memory = driver.load(adder()), driver.put(COUNT)
    with pytest.raises(DriverError, match="no kernel named subtract"):
        driver.start(module, "subtract", [memory])
    with pytest.raises(DriverError, match="add takes 1 arguments, but was given 2"):
        driver.start(module, "add", [memory, memory])
    with pytest.raises(DriverError, match="groups of that size"):
        driver.start(module, "add", [memory], threads=2048)


def test_a_small_copy_of_pageable_memory_drains_the_list(driver):
    memory, pinned = driver.put(COUNT), driver.pinned(COUNT.nbytes).view(np.int32)
    pinned[:] = 0
    assert not driver.read(memory, pinned).any()
    driver.put(COUNT)
    assert (pinned == COUNT).all()


def test_nothing_runs_until_a_wait_and_then_only_its_stream(driver):
    sent, copied = driver.pinned(2 * COUNT.nbytes).view(np.int32).reshape(2, -1)
    sent[:], copied[:] = COUNT, 0
    memory = driver.put(sent)
    driver.read(memory, copied)
    event, other = driver.record(), driver.new_stream()
    assert not driver.is_complete(event)
    assert (driver.get(memory, COUNT, other) == -1).all()
    assert not copied.any()

    driver.driver.call("stream_wait", other, event)
    assert (driver.get(memory, COUNT, other) == COUNT).all()
    assert driver.is_complete(event)
    assert (copied == COUNT).all()


def test_a_stream_waits_for_another_devices_event(driver):
    memory, copied = driver.put(COUNT), driver.pinned(COUNT.nbytes).view(np.int32)
    copied[:] = 0
    driver.read(memory, copied)
    with Gpu(1) as second:
        second.driver.call("stream_wait", second.stream, driver.record())
        assert (second.get(second.put(copied), COUNT) == COUNT).all()


def test_threads_share_a_kernel_and_events_in_any_pattern(driver):
    module = driver.load(adder())

    def work(seed):
        random = np.random.default_rng(seed)
        stream, other = driver.new_stream(), driver.new_stream()
        memory = driver.put(COUNT, stream)
        for _ in range(300):
            driver.start(module, "add", [memory], *((2, 16), (1, 32))[seed % 2], stream=stream)
            choice = random.integers(4)
            event = driver.record(stream) if choice == 2 else driver.driver.create("event_record", stream)
            if choice == 0:
                driver.driver.call("event_wait", event)
            elif choice == 1:
                driver.driver.call("stream_wait", other, event)
                stream, other = other, stream
            if choice != 2:
                driver.driver.call("event_destroy", event)
        return driver.get(memory, COUNT, stream)

    with ThreadPoolExecutor(4) as pool:
        assert all((result == COUNT + 300).all() for result in pool.map(work, range(4)))
