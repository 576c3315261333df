"""The oneAPI driver with no waits of its own, and small SPIR-V kernels for it."""

from jax_tenon.compiler.llvm.objects import simplified
from jax_tenon.executable.program import Launch
from jax_tenon.runtime.driver import Device, Driver
from jax_tenon_oneapi import OneapiBackend
from jax_tenon_oneapi.translation import translate
from jax_tenon_oneapi.translation.codes import Code, Mode
from jax_tenon_oneapi.triton_gemm import spirv as editing

FIXES_GROUP_SIZE = Code.EXECUTION_MODE, Mode.LOCAL_SIZE


class Gpu(Device):
    def __init__(self, ordinal=0):
        super().__init__(Driver(OneapiBackend().driver_library()), ordinal)

    def start(self, module, name, arguments, groups=1, threads=16, shared_bytes=0, stream=None):
        shape = Launch(name, (), (groups, 1, 1), (threads, 1, 1), shared_bytes)
        self.launch(self.kernel(module, name), arguments, shape, stream)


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
