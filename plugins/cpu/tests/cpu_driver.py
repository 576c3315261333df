"""The CPU driver, and code objects for it, with nothing of the runtime in between."""

import llvmlite.binding as llvm
import numpy as np

from jax_tenon.executable.program import Launch
from jax_tenon.runtime.driver import Device, Driver
from jax_tenon_cpu import CpuBackend


def library_path():
    return CpuBackend().driver_library()


class Cpu(Device):
    def __init__(self):
        super().__init__(Driver(library_path()))
        self.facts = dict(pair.split("=") for pair in self.target.split(";"))

    def start(self, module, name, arrays, tasks=1, workers=1):
        shape = Launch(name, (), (tasks, 1, 1), (workers, 1, 1))
        self.launch(self.kernel(module, name), [array.ctypes.data for array in arrays], shape)

    def call(self, objects, name, arrays, tasks=1, workers=1):
        """Returns the arrays as the kernel left its copies of them."""
        arrays = [np.array(array) for array in arrays]
        module = self.load(*objects)
        try:
            self.start(module, name, arrays, tasks, workers)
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
