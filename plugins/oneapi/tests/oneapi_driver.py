"""The oneAPI driver through ctypes, with no waits of its own, and small SPIR-V kernels for it."""

import ctypes as c

import numpy as np

from jax_tenon.llvm.objects import simplified
from jax_tenon.tuning.device import DriverTable, _Bytes, _Info, _Launch
from jax_tenon_oneapi import OneapiBackend
from jax_tenon_oneapi.translation import translate
from jax_tenon_oneapi.translation.codes import Code, Mode
from jax_tenon_oneapi.triton_gemm import spirv as editing

TO_DEVICE, TO_HOST, ON_DEVICE = range(3)
FIXES_GROUP_SIZE = Code.EXECUTION_MODE, Mode.LOCAL_SIZE


class DriverError(Exception):
    pass


class Driver:
    """One device and a stream. Closing it frees all that was made through it."""

    def __init__(self, ordinal=0):
        get_driver = c.CDLL(str(OneapiBackend().driver_library())).TenonGetDriver
        get_driver.restype = c.POINTER(DriverTable)
        self.table = get_driver().contents
        self.device = self.create("device_open", ordinal)
        self.info = _Info(c.sizeof(_Info))
        self.call("device_describe", self.device, c.byref(self.info))
        self.streams, self.events, self.modules, self.blocks, self.sources = [], [], [], [], []
        self.stream = self.new_stream()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stream in self.streams:
            self.table.stream_destroy(stream)
        for event in self.events:
            self.table.event_destroy(event)
        for module in self.modules:
            self.table.module_unload(module)
        for block in self.blocks:
            self.table.release(self.device, *block)
        self.table.device_close(self.device)

    def call(self, name, *arguments):
        if status := getattr(self.table, name)(*arguments):
            raise DriverError(f"status {status}: {self.table.last_error().decode(errors='replace')}")

    def create(self, name, *arguments):
        handle = c.c_void_p()
        self.call(name, *arguments, c.byref(handle))
        return handle.value

    def new_stream(self):
        self.streams.append(stream := self.create("stream_create", self.device))
        return stream

    def allocate(self, size):
        self.blocks.append((memory := self.create("allocate", self.device, size), size))
        return memory

    def write(self, memory, array, stream=None):
        self.sources.append(array)
        self.call("copy", stream or self.stream, TO_DEVICE, memory, array.ctypes.data, array.nbytes)
        return memory

    def put(self, array, stream=None):
        return self.write(self.allocate(array.nbytes), array, stream)

    def get(self, memory, like, stream=None):
        array = np.zeros_like(like)
        self.call("copy", stream or self.stream, TO_HOST, array.ctypes.data, memory, array.nbytes)
        self.call("event_wait", self.record(stream))
        return array

    def record(self, stream=None):
        self.events.append(event := self.create("event_record", stream or self.stream))
        return event

    def load(self, *objects):
        array = (_Bytes * len(objects))(*(_Bytes(data, len(data)) for data in objects))
        self.modules.append(module := self.create("module_load", self.device, array, len(objects)))
        return module

    def launch(self, module, name, arguments, groups=1, threads=16, shared_bytes=0, stream=None):
        kernel = self.create("module_kernel", module, name.encode())
        pointers = (c.c_void_p * len(arguments))(*arguments)
        shape = (groups, 1, 1), (threads, 1, 1), shared_bytes
        launch = _Launch(c.sizeof(_Launch), kernel, pointers, len(arguments), *shape)
        self.call("launch", stream or self.stream, c.byref(launch))


def spirv(name, pointers, body, declarations="", local=None):
    """A module of one kernel. `body` is LLVM IR, and has the named pointers and the global index %i."""
    parameters = [f"ptr addrspace(1) %{pointer}" for pointer in pointers]
    parameters += [f"ptr addrspace(3) %{local}"] if local else []
    text = f"""
        declare spir_func i64 @_Z13get_global_idj(i32)
        {declarations}
        define spir_kernel void @{name}({", ".join(parameters)}) {{
          %i = call spir_func i64 @_Z13get_global_idj(i32 0)
          {body}
          ret void
        }}"""
    module = editing.read(translate(simplified(text), threads=16, subgroup=16))
    # The tests choose the size of a group at each launch.
    kept = (x for x in module.instructions if (x.opcode, *x.operands[1:2]) != FIXES_GROUP_SIZE)
    return editing.write(editing.Module(module.header, tuple(kept)))


def load(value, kind, pointer):
    """LLVM IR that reads element %i, and leaves its address in %POINTER.at."""
    return f"""
        %{pointer}.at = getelementptr {kind}, ptr addrspace(1) %{pointer}, i64 %i
        %{value} = load {kind}, ptr addrspace(1) %{pointer}.at
    """


def adder(name="add", amount=1):
    """A kernel that adds to each int32 of its one argument."""
    add = f"%sum = add i32 %value, {amount}\n store i32 %sum, ptr addrspace(1) %x.at"
    return spirv(name, ["x"], load("value", "i32", "x") + add)


def matrix_mad(element):
    """A kernel `mad`, which applies the DPAS builtin to each lane's part of a, b and c."""
    builtin = f"intel_sub_group_{element}_{element}_matrix_mad_k16"
    function = f"spir_func <8 x float> @_Z{len(builtin)}{builtin}Dv8_sDv8_iDv8_f"
    body = load("left", "<8 x i16>", "a") + load("right", "<8 x i32>", "b") + load("sum", "<8 x float>", "c")
    body += f"""
        %result = call {function}(<8 x i16> %left, <8 x i32> %right, <8 x float> %sum)
        store <8 x float> %result, ptr addrspace(1) %c.at"""
    return spirv("mad", "abc", body, f"declare {function}(<8 x i16>, <8 x i32>, <8 x float>) convergent")
