"""Compiles a Triton kernel for an AMD GPU, and launches it through the backend's driver."""

from __future__ import annotations

import atexit
import functools
import struct
import time
from contextlib import ExitStack
from typing import Any

from jax_tenon.api.errors import TenonError
from jax_tenon.api.kernel_library import LibraryKernel
from jax_tenon.api.target_string import target_fields
from jax_tenon.jax_bridge.host import COMPILING
from jax_tenon.runtime.driver import TO_DEVICE, Device, Driver, Handle
from jax_tenon.tools.autotune.kernels.inputs import Arrays
from jax_tenon.tools.autotune.kernels.place import Place
from jax_tenon.tools.autotune.kernels.runner import Runner
from jax_tenon.tools.autotune.kernels.triton_launches import Launch, Operand, pointer_type
from jax_tenon.tools.autotune.kernels.triton_memory import GUARD_BYTES, blocks_for, read_blocks
from jax_tenon.tools.autotune.triton_compiler import TritonCompiler

_WAVE = 64
_ALIGNMENT = 16
_HIDDEN_POINTERS = 2  # to Triton's own scratch memory
_PACKING = {"i8": "b", "i16": "h", "i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}
_PACKING |= {"u8": "B", "u16": "H", "u32": "I", "u64": "Q"}


class Compiled(Runner):
    def __init__(self, launches: list[Launch], inputs: Arrays, results: Arrays, place: Place) -> None:
        device, self._results = amd_device(place), results
        self._device, self._steps = device, []
        with ExitStack() as held:
            self._memory = [held.enter_context(device.holding(x)) for x in blocks_for(inputs, results)]
            for launch in launches:
                kernel, passed = _compile(launch, target_fields(device.target)["chip"])
                held.callback(device.unload, module := device.load(kernel.code))
                self._steps.append(
                    (device.kernel(module, kernel.symbol), _words(passed, self._memory), kernel)
                )
            self._held = held.pop_all()

    def run(self, inputs: Arrays) -> tuple[Arrays, str | None]:
        """It is timed on the inputs of the last check, which are the examples."""
        blocks = blocks_for(inputs, self._results)
        for memory, block in zip(self._memory, blocks, strict=True):
            self._device.copy(TO_DEVICE, memory, block.ctypes.data, block.nbytes)
        self.time(1)
        return read_blocks(list(map(self._device.get, self._memory, blocks)), inputs, self._results)

    def time(self, runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            try:
                for step in self._steps:
                    self._device.launch(*step)
            finally:
                self._device.wait()  # as for a JAX function, so that a port is timed alike
        return time.perf_counter() - start

    def close(self) -> None:
        self._held.close()


@functools.cache
def amd_device(place: Place) -> Device:
    backend = next((x for x in COMPILING.values() if x.platform == place.platform), None)
    if backend is not None and not backend.replaces_stock_cpu:
        device = Device(Driver(backend.driver_library()), place.ordinal)
        atexit.register(device.close)
        if "chip=gfx" in device.target:
            return device
    raise TenonError(
        "The kernel takes more arrays than the inputs, and so is taken for a Triton launcher. "
        f"Tenon launches those only on AMD GPUs, and this is {place.device} ({place.platform}). "
        "TRITON_INTERPRET=1 checks its results anywhere, but says nothing of its speed."
    )


def _compile(launch: Launch, chip: str) -> tuple[LibraryKernel, list[tuple[str, Any]]]:
    """Also gives the type and value of each argument that is left to pass. It specialises as Triton does."""
    import triton
    from triton.backends.compiler import GPUTarget

    types = {x.name: _type_of(x, launch.arguments[x.name]) for x in launch.kernel.params}
    constants = {name: launch.arguments[name] for name, kind in types.items() if kind == "constexpr"}
    hints: dict[tuple[int], list[list[object]]] = {}
    for x in launch.kernel.params:
        value = launch.arguments[x.name]
        is_multiple = isinstance(value, int) and value % _ALIGNMENT == 0 and types[x.name][0] in "iu"
        if (isinstance(value, Operand) or is_multiple) and not x.do_not_specialize:
            hints[x.num,] = [["tt.divisibility", _ALIGNMENT]]
            if isinstance(value, Operand) and value.numel() * value.dtype.itemsize < 1 << 31:
                hints[x.num,].append(["tt.pointer_range", 32])
    with TritonCompiler(ignored_settings=("AMDGCN_",)):
        target = GPUTarget("hip", chip, _WAVE)
        known = vars(triton.compiler.make_backend(target).parse_options({}))
        if unknown := launch.options.keys() - known:
            raise TenonError(f"{min(unknown)} is neither a parameter of the kernel nor an option of Triton")
        source = triton.compiler.ASTSource(launch.kernel, types, constants, hints)
        compiled = triton.compile(source, target, launch.options)
        facts, code = compiled.metadata, compiled.asm["hsaco"]
    if getattr(facts, "global_scratch_size", 0) or getattr(facts, "profile_scratch_size", 0):
        raise TenonError("it needs Triton's scratch memory, which Tenon does not give")
    kernel = LibraryKernel(code, facts.name, launch.grid, (facts.num_warps * _WAVE, 1, 1), facts.shared)
    return kernel, [(kind, launch.arguments[name]) for name, kind in types.items() if name not in constants]


def _type_of(parameter: Any, value: Any) -> str:
    if isinstance(value, Operand):
        return pointer_type(value)
    if parameter.is_constexpr or value is None or isinstance(value, bool):
        return "constexpr"
    if parameter.annotation_type in _PACKING:
        return str(parameter.annotation_type)
    if isinstance(value, int):
        is_folded = value == 1 and not parameter.do_not_specialize
        return "constexpr" if is_folded else "i32" if -(1 << 31) <= value < 1 << 31 else "i64"
    if isinstance(value, float):
        return "fp32"
    raise TenonError(
        f"{parameter.name} is a {type(value).__name__}, not an array, a number or a tl.constexpr"
    )


def _words(passed: list[tuple[str, Any]], memory: list[Handle]) -> list[Handle]:
    """The driver hands a launch's pointers on as the kernel's argument buffer, so numbers may ride there."""
    layout = "".join(_PACKING.get(kind, "P") for kind, _ in passed) + "P" * _HIDDEN_POINTERS
    values = [memory[x.number] + GUARD_BYTES if isinstance(x, Operand) else x for _, x in passed]
    return list(memoryview(struct.pack(layout, *values, *[0] * _HIDDEN_POINTERS)).cast("Q"))
