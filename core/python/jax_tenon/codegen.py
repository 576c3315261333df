"""What a backend's compiler half builds on."""

from jax_tenon.kernel_library import (
    Convolution,
    Declined,
    KernelLibrary,
    LibraryKernel,
    MatrixProduct,
    Pattern,
)
from jax_tenon.llvm.machine import Machine
from jax_tenon.loops.cpu.target import CpuTarget
from jax_tenon.passes.generator import CodeGenerator, CpuCodeGenerator

__all__ = [
    "CodeGenerator",
    "Convolution",
    "CpuCodeGenerator",
    "CpuTarget",
    "Declined",
    "KernelLibrary",
    "LibraryKernel",
    "Machine",
    "MatrixProduct",
    "Pattern",
]
