"""Modules and launches. The code comes from the backend's generator."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from jax_tenon.api.backend import Backend
from jax_tenon.executable.program import Launch, Program
from jax_tenon.runtime.driver import HOST_MEMORY, ON_DEVICE, Bytes, Handle, LaunchRequest, launch_request
from jax_tenon.tools.conformance.driver_checks.check import check, require, require_equal
from jax_tenon.tools.conformance.driver_checks.errors import BrokenPromiseError, NotApplicableError
from jax_tenon.tools.conformance.driver_checks.rig import PAGE, Rig, on_threads, refusal

Numbers: TypeAlias = NDArray[np.int32]

_FEW, _MANY = PAGE // 4, 129 * PAGE  # the second needs several groups, or several cores
_MEANINGS = {"add": np.add, "subtract": np.subtract}


@functools.cache
def _compiled(backend: Backend, target: str, op: str, count: int) -> Program:
    from jax_tenon.compiler.compilation import build_program
    from jax_tenon.compiler.frontend.module import read_program

    type = f"tensor<{count}xi32>"
    body = f"%z = stablehlo.{op} %x, %y : {type}\nreturn %z : {type}"
    text = f"func.func @main(%x: {type}, %y: {type}) -> {type} {{\n{body}\n}}"
    try:
        return build_program(read_program(text.encode()), backend.code_generator(target))
    except NotImplementedError:
        raise NotApplicableError("The backend has no code generator yet.") from None
    except Exception as error:
        raise BrokenPromiseError(
            f"The fault is the compiler half's, which cannot compile {op}: {error}"
        ) from None


class _Operation:
    """An elementwise operation on two arrays of integers, loaded on the rig's device."""

    def __init__(self, rig: Rig, op: str = "add", count: int = _FEW) -> None:
        if rig.backend is None:
            raise NotApplicableError("A driver without its backend has no code to run.")
        self._rig, self._count, self.meaning = rig, count, _MEANINGS[op]
        self.program = program = _compiled(rig.backend, rig.device.target, op, count)
        self.launches = [step for step in program.steps if isinstance(step, Launch)]
        if len(self.launches) != len(program.steps):
            raise NotApplicableError(f"The generator makes more than launches of {op}.")
        self._given = [x.slot for x in program.parameters] + [x.slot for x in program.outputs]
        self.load(program.objects)

    def load(self, objects: Sequence[bytes]) -> None:
        self.module = self._rig.device.load(*objects)
        self.kernels = [self._rig.device.kernel(self.module, launch.kernel) for launch in self.launches]

    def numbers(self) -> Numbers:
        return self._rig.data(4 * self._count).view(np.int32)

    def submit(
        self, x: Handle, y: Handle, result: Handle, stream: Handle | None = None
    ) -> list[LaunchRequest]:
        """The requests stay alive, so that only the check of their lifetime depends on it."""
        device, memories = self._rig.device, dict(zip(self._given, (x, y, result), strict=True))
        for index, slot in enumerate(self.program.slots):
            if index not in memories:
                memories[index] = device.allocate(max(slot.size, 1))
                if slot.constant:
                    device.write(memories[index], np.frombuffer(slot.constant, np.uint8), stream)
        requests = [
            launch_request(kernel, [memories[slot] for slot in launch.arguments], launch)
            for kernel, launch in zip(self.kernels, self.launches, strict=True)
        ]
        self._rig.kept.append(requests)
        for request in requests:
            device.driver.call("launch", stream or device.stream, ctypes.byref(request))
        return requests

    def require_right(self, situation: str) -> None:
        rig, x, y = self._rig, self.numbers(), self.numbers()
        result = rig.placed(np.zeros_like(x))
        self.submit(rig.placed(x), rig.placed(y), result)
        rig.device.wait()
        require_equal(rig.device.get(result, x), self.meaning(x, y), situation)


@check(
    "modules.bad_code",
    "Bytes that are no code are refused with a message.",
    needs="device.description",
)
def _bad_code(rig: Rig) -> None:
    def find_kernel(code: bytes) -> None:  # a driver may put the work off until a kernel is asked for
        rig.device.kernel(rig.device.load(code), "kernel")

    for junk in (b"This is not code.", rig.data().tobytes()):
        refusal(functools.partial(find_kernel, junk), "a kernel in a module of junk")


@check(
    "modules.empty", "A program with no kernels loads, as a module of no objects.", needs="device.description"
)
def _empty(rig: Rig) -> None:
    module = rig.device.load()
    refusal(lambda: rig.device.kernel(module, "absent"), "a kernel in a module of no objects")


@check(
    "launch.result",
    "A launch runs its kernel, which the backend's compiler made, over the whole grid.",
    needs="stream.order",
)
def _result(rig: Rig) -> None:
    for count in (_FEW, _MANY):
        add = _Operation(rig, count=count)
        add.require_right(f"After adding two arrays with a grid of {add.launches[-1].grid}")


@check(
    "modules.missing_kernel",
    "A name that a module lacks is refused with a message, and the module still works.",
    needs="launch.result",
)
def _missing_kernel(rig: Rig) -> None:
    add = _Operation(rig)
    refusal(lambda: rig.device.kernel(add.module, "no_such_kernel"), "a kernel that its module lacks")
    add.require_right("After a missing kernel was asked for")


@check(
    "modules.independence",
    "Each module keeps its own code, whatever else is loaded or unloaded.",
    needs="launch.result",
)
def _independence(rig: Rig) -> None:
    add, subtract, twin = _Operation(rig), _Operation(rig, "subtract"), _Operation(rig)
    for operation in (add, subtract, twin):
        operation.require_right("With three modules loaded")
    rig.device.unload(add.module)
    twin.require_right("After another module of the same code was unloaded")
    rig.device.unload(twin.module)
    _Operation(rig, "subtract").require_right("In a module loaded after others were unloaded")


@check(
    "modules.export",
    "What module_export gives loads in place of the objects, and device_compiler names its maker.",
    needs="launch.result",
)
def _export(rig: Rig) -> None:
    driver = rig.driver
    if not (driver.has("module_export") and driver.has("device_compiler")):
        raise NotApplicableError("The driver does not have these optional entries.")
    require(driver.table.device_compiler(rig.device.handle) is not None, "device_compiler returned null.")
    add, objects = _Operation(rig), []
    for index, original in enumerate(add.program.objects):
        native = Bytes()
        driver.call("module_export", add.module, index, ctypes.byref(native))
        objects.append(ctypes.string_at(native.data, native.size) if native.size else original)
    rig.device.unload(add.module)
    add.load(objects)
    add.require_right("In a module loaded from its native form")


@check(
    "launch.order",
    "Launches keep their place among a stream's copies, and events wait for them.",
    needs="launch.result",
)
def _order(rig: Rig) -> None:
    device, add, other = rig.device, _Operation(rig), rig.device.new_stream()
    for _ in rig.rounds():
        x, y = add.numbers(), add.numbers()
        step, total, following = rig.placed(y), rig.placed(x), rig.placed(np.zeros_like(x))
        with rig.behind_backlog():
            for _ in range(8):
                add.submit(total, step, following)
                device.copy(ON_DEVICE, total, following, x.nbytes)
        require_equal(device.get(total, x), x + 8 * y, "After launches and copies that each need the last")
        with rig.behind_backlog():
            add.submit(total, step, following)
        device.wait()
        require_equal(device.get(following, x, other), x + 9 * y, "After the event that follows a launch")


@check(
    "launch.arguments",
    "launch copies what it needs of its TenonLaunch and the arguments before it returns.",
    needs="launch.order",
)
def _arguments(rig: Rig) -> None:
    device, add = rig.device, _Operation(rig)
    for _ in rig.rounds():
        x, y = add.numbers(), add.numbers()
        decoy, *memories = (rig.placed(array) for array in (np.zeros_like(x), x, y, np.zeros_like(x)))
        with rig.behind_backlog():
            for request in add.submit(*memories):
                request.grid[0] = 0
                for index in range(request.argument_count):
                    request.arguments[index] = decoy
        require_equal(device.get(memories[2], x), x + y, "When they were overwritten after launch returned")


@check(
    "launch.host_pointers",
    "With TENON_DEVICE_HOST_MEMORY, kernels take any host pointer that is aligned to its element.",
    needs="launch.order",
)
def _host_pointers(rig: Rig) -> None:
    if not rig.device.info.flags & HOST_MEMORY:
        raise NotApplicableError("The device does not have that flag.")
    add = _Operation(rig)
    x, y, result = (rig.data(PAGE + 4 * skipped).view(np.int32)[skipped:] for skipped in (1, 2, 3))
    add.submit(x.ctypes.data, y.ctypes.data, result.ctypes.data)
    rig.device.wait()
    require_equal(result, x + y, "After a launch on the host's own arrays")


@check(
    "threads.launches",
    "Threads launch one kernel at the same time, each with arguments and a stream of its own.",
    needs="launch.order threads.streams",
)
def _launches_on_threads(rig: Rig) -> None:
    device, add = rig.device, _Operation(rig)

    def work(_: int) -> None:
        stream, x, y = device.new_stream(), add.numbers(), add.numbers()
        step, total, following = (device.put(array, stream) for array in (y, x, x))
        for _ in range(50):
            add.submit(total, step, following, stream)
            total, following = following, total
        require_equal(device.get(total, x, stream), x + 50 * y, "After one thread's 50 launches")

    on_threads(work)
