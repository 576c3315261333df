"""The CPU driver through ctypes, and code objects for it, with nothing of the core in between."""

import ctypes as c
from importlib import metadata

import llvmlite.binding as llvm
import numpy as np

POINTER = c.c_void_p


class Info(c.Structure):
    _fields_ = (
        ("struct_size", c.c_size_t),
        ("kind", c.c_char_p),
        ("target", c.c_char_p),
        ("memory_bytes", c.c_uint64),
        ("flags", c.c_uint32),
    )


class Bytes(c.Structure):
    _fields_ = (("data", c.c_char_p), ("size", c.c_size_t))


class Launch(c.Structure):
    _fields_ = (
        ("struct_size", c.c_size_t),
        ("kernel", POINTER),
        ("arguments", POINTER),
        ("argument_count", c.c_size_t),
        ("grid", c.c_uint32 * 3),
        ("block", c.c_uint32 * 3),
        ("shared_bytes", c.c_uint32),
        ("stop", POINTER),
    )


FUNCTIONS = (
    *("device_count", "device_open", "device_close", "device_describe", "allocate", "release"),
    *("stream_create", "stream_destroy", "copy", "launch"),
    *("event_record", "event_query", "event_wait", "stream_wait", "event_destroy"),
    *("module_load", "module_kernel", "module_unload"),
)


class Table(c.Structure):
    _fields_ = (
        ("struct_size", c.c_size_t),
        ("abi_version", c.c_uint32),
        ("last_error", c.CFUNCTYPE(c.c_char_p)),
        *((name, c.CFUNCTYPE(c.c_int)) for name in FUNCTIONS),
    )


class DriverError(Exception):
    pass


def library_path():
    return str(metadata.distribution("jax-tenon-cpu").locate_file("jax_tenon_cpu/libtenon_cpu_driver.so"))


class Driver:
    def __init__(self):
        get_driver = c.CDLL(library_path()).TenonGetDriver
        get_driver.restype = c.POINTER(Table)
        self.table = get_driver().contents
        self.device = self.create("device_open", 0)
        self.stream = self.create("stream_create", self.device)
        self.info = Info(c.sizeof(Info))
        self.call("device_describe", self.device, c.byref(self.info))
        self.target = dict(pair.split("=") for pair in self.info.target.decode().split(";"))

    def call(self, name, *arguments):
        if status := getattr(self.table, name)(*arguments):
            raise DriverError(f"status {status}: {self.table.last_error().decode(errors='replace')}")

    def create(self, name, *arguments):
        handle = POINTER()
        self.call(name, *arguments, c.byref(handle))
        return handle

    def load(self, objects):
        array = (Bytes * len(objects))(*(Bytes(data, len(data)) for data in objects))
        return self.create("module_load", self.device, array, c.c_size_t(len(objects)))

    def unload(self, module):
        self.table.module_unload(module)

    def launch(self, module, name, arrays, tasks=1, workers=1):
        kernel = self.create("module_kernel", module, name.encode())
        pointers = (POINTER * len(arrays))(*(array.ctypes.data for array in arrays))
        launch = Launch(
            c.sizeof(Launch), kernel, c.addressof(pointers), len(arrays), (tasks, 1, 1), (workers, 1, 1)
        )
        self.call("launch", self.stream, c.byref(launch))

    def run(self, objects, name, arrays, tasks=1, workers=1):
        """Returns the arrays as the kernel left its copies of them."""
        arrays = [np.array(array) for array in arrays]
        module = self.load(objects)
        try:
            self.launch(module, name, arrays, tasks, workers)
        finally:
            self.unload(module)
        return arrays


def compile_object(text, arch, features=""):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(f"{arch}-unknown-linux-gnu")
    machine = target.create_target_machine(features=features, reloc="pic", codemodel="small")
    module = llvm.parse_assembly(text)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    return machine.emit_object(module)


def kernel(name, pointers, body):
    """LLVM IR for a kernel, whose `body` has %task, %worker and the named pointers."""
    loads = "".join(
        f"%{pointer}.slot = getelementptr ptr, ptr %arguments, i64 {index}\n"
        f"%{pointer} = load ptr, ptr %{pointer}.slot\n"
        for index, pointer in enumerate(pointers)
    )
    signature = f"void @{name}(ptr %arguments, i64 %task, i64 %worker, ptr %stop)"
    return f"define {signature} {{\n{loads}{body}\nret void\n}}\n"
