"""Assembles small kernels and runs them on the stand-in through HIP's own calls, with no driver between."""

import ctypes
import subprocess
from contextlib import ExitStack
from ctypes import byref, c_size_t, c_void_p

import numpy as np

TO_DEVICE, TO_HOST = 1, 2

# The body starts with the buffer's address in s[4:5], the thread in v0 and four times that in v1.
_SOURCE = """
.text
.globl probe
.p2align 8
.type probe,@function
probe:
  s_load_dwordx2 s[4:5], s[0:1], 0
  v_lshlrev_b32 v1, 2, v0
  s_waitcnt lgkmcnt(0)
  {body}
  s_endpgm
.rodata
.p2align 6
.amdhsa_kernel probe
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_next_free_vgpr 48
  .amdhsa_accum_offset 32
  .amdhsa_next_free_sgpr 24
  .amdhsa_group_segment_fixed_size 1024
  .amdhsa_private_segment_fixed_size 16
  .amdhsa_enable_private_segment 1
  .amdhsa_float_denorm_mode_32 3
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - .name: probe
    .symbol: probe.kd
    .args: [{{.offset: 0, .size: 8, .value_kind: global_buffer}}]
    .kernarg_segment_size: 8
    .kernarg_segment_align: 8
    .group_segment_fixed_size: 1024
    .private_segment_fixed_size: 16
    .wavefront_size: 64
    .sgpr_count: 24
    .vgpr_count: 48
    .max_flat_workgroup_size: 128
.end_amdgpu_metadata
"""


class HipError(Exception):
    pass


def assemble(body, chip, *, link=True):
    """`body` has semicolons between its instructions."""
    source = _SOURCE.format(body=body.replace(";", "\n")).encode()
    command = ["llvm-mc-22", "-triple=amdgcn-amd-amdhsa", f"-mcpu={chip}", "-filetype=obj"]
    code = subprocess.check_output(command, input=source)
    return (
        subprocess.check_output(["ld.lld-22", "-shared", "/dev/stdin", "-o", "-"], input=code)
        if link
        else code
    )


class Hip(ExitStack):
    """Destroys what it made when it is closed."""

    def __init__(self):
        super().__init__()
        self.library = ctypes.CDLL("libamdhip64.so.7")
        self.library.hipGetErrorName.restype = ctypes.c_char_p
        self.stream = self.create("StreamCreateWithFlags", "StreamDestroy", 1)

    def call(self, name, *arguments):
        if result := self.library["hip" + name](*arguments):
            raise HipError(self.library.hipGetErrorName(result).decode())

    def create(self, maker, destroyer, argument):
        handle = c_void_p()
        self.call(maker, byref(handle), argument)
        self.callback(self.call, destroyer, handle)
        return handle

    def allocate(self, size):
        return self.create("Malloc", "Free", c_size_t(size))

    def pinned(self, size):
        """Zeroed words of host memory, whose copies do not wait."""
        memory = c_void_p()
        self.call("HostMalloc", byref(memory), c_size_t(size), 0)
        self.callback(self.call, "HostFree", memory)
        ctypes.memset(memory, 0, size)
        return np.frombuffer((ctypes.c_char * size).from_address(memory.value), "u4")

    def copy(self, buffer, array, direction):
        ends = (buffer, c_void_p(array.ctypes.data))[:: 1 if direction == TO_DEVICE else -1]
        self.call("MemcpyAsync", *ends, c_size_t(array.nbytes), direction, self.stream)

    def wait(self):
        self.call("StreamSynchronize", self.stream)

    def run(self, code, data, *, threads=64, lds=0):
        """Returns what one workgroup leaves in a buffer that held `data`."""
        kernel, data = c_void_p(), np.array(data)
        self.call(
            "ModuleGetFunction", byref(kernel), self.create("ModuleLoadData", "ModuleUnload", code), b"probe"
        )
        buffer = self.allocate(data.nbytes)
        self.copy(buffer, data, TO_DEVICE)
        arguments = byref(ctypes.pointer(buffer))
        try:
            self.call("ModuleLaunchKernel", kernel, 1, 1, 1, threads, 1, 1, lds, self.stream, arguments, None)
            self.copy(buffer, data, TO_HOST)
        finally:
            self.wait()
        return data
