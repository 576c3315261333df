"""Runs one elementwise primitive over NumPy arrays, for the tests and for measuring errors."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import I32, I64, DType
from jax_tenon.compiler.llvm import memory
from jax_tenon.compiler.llvm.arithmetic import apply
from jax_tenon.compiler.llvm.function import Function, Module
from jax_tenon.compiler.llvm.machine import Machine
from jax_tenon.compiler.llvm.objects import compile_object
from jax_tenon.compiler.llvm.values import POINTER, Value

_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = frozenset({"sse4.1", "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "popcnt"})
_AVX512 = _AVX2 | {"avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd"}
MACHINES = {
    "baseline": Machine(_X86, "x86-64", frozenset(), 16, 16),
    "avx2": Machine(_X86, "x86-64", _AVX2, 32, 16),
    "avx512": Machine(_X86, "x86-64", _AVX512, 64, 32),
    "aarch64": Machine("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}), 16, 32),
}
Body = Callable[..., Sequence[Value]]


def runs_here(machine: Machine) -> bool:
    host = llvm.get_host_cpu_features()
    return machine.triple.startswith(platform.machine()) and all(host.get(f) for f in machine.features)


def _flush_subnormals(f: Function) -> Callable[[], None]:
    """Sets the mode that kernels run in, and returns what restores the caller's."""
    if not f.machine.is_x86:
        mode = f.effect(f.declare("llvm.aarch64.get.fpcr", "i64", ()), I64)
        f.call("llvm.aarch64.set.fpcr", mode | 1 << 24)
        return lambda: f.call("llvm.aarch64.set.fpcr", mode)
    saved, changed = f.allocate("i32"), f.allocate("i32")
    f.call("llvm.x86.sse.stmxcsr", saved)
    memory.store(changed, memory.load(saved, I32) | 0x8040)
    f.call("llvm.x86.sse.ldmxcsr", changed)
    return lambda: f.call("llvm.x86.sse.ldmxcsr", saved)


class Kernel:
    """A loop that calls `body` on `lanes` elements of each input, and stores each of its results."""

    def __init__(self, machine: Machine, lanes: int, inputs: Sequence[DType], body: Body) -> None:
        module = Module(machine)
        f = Function(module, "kernel", [POINTER, I64])
        table, count = f.parameters

        def element(array: int, position: Value, dtype: DType) -> Value:
            start = memory.load(memory.advance(table, array, POINTER), POINTER, steady=True)
            return memory.advance(start, position, dtype)

        restore = _flush_subnormals(f)
        with f.loop(0, count, lanes) as i:
            results = body(*(memory.load(element(n, i, t), t, lanes) for n, t in enumerate(inputs)))
            for n, result in enumerate(results, len(inputs)):
                memory.store(element(n, i, result.dtype), result.splat(lanes))
        restore()
        f.finish(linkage="hidden")
        self.machine = machine
        self.lanes = lanes
        self.outputs = [result.dtype for result in results]
        self.object = compile_object(module.text(), machine)
        self._engine: Any = None

    def run(self, arrays: Sequence[NDArray[Any]], count: int) -> None:
        """Runs on the inputs followed by the outputs, whose length is a multiple of the lanes."""
        if self._engine is None:
            target = llvm.Target.from_default_triple().create_target_machine()
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(self.object))
            self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        table = np.array([array.ctypes.data for array in arrays], np.uintp)
        signature(self._engine.get_function_address("kernel"))(table.ctypes.data, count)

    def __call__(self, *inputs: NDArray[Any]) -> list[NDArray[Any]]:
        count = len(inputs[0])
        spare = -count % self.lanes
        padded = [np.resize(x, count + spare) if spare else np.ascontiguousarray(x) for x in inputs]
        outputs = [np.empty(count + spare, dtype.numpy) for dtype in self.outputs]
        self.run([*padded, *outputs], count + spare)
        return [output[:count] for output in outputs]


def single(machine: Machine, lanes: int, op: Op, inputs: Sequence[DType]) -> Kernel:
    """A kernel of one primitive whose result has its operands' type."""
    return Kernel(machine, lanes, inputs, lambda *xs: [apply(op, xs, xs[0].dtype)])
