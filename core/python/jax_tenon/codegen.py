"""What a backend's compiler half builds on."""

from jax_tenon.compiler_command import CompilerCommand
from jax_tenon.kernel_library import (
    Arrangement,
    Attention,
    Convolution,
    Declined,
    EpilogueStep,
    GroupedProduct,
    KernelLibrary,
    LibraryKernel,
    MatrixProduct,
    Pattern,
    ScaledProduct,
)
from jax_tenon.llvm.machine import Machine
from jax_tenon.llvm.objects import compile_object
from jax_tenon.loops.cpu.target import CpuTarget
from jax_tenon.loops.gpu.target import GpuTarget, MatrixInstruction
from jax_tenon.passes.cpu_generator import CpuCodeGenerator
from jax_tenon.passes.generator import CodeGenerator
from jax_tenon.passes.gpu_generator import GpuCodeGenerator
from jax_tenon.passes.portable_generator import PortableCodeGenerator, PortableTarget

__all__ = [
    "Arrangement",
    "Attention",
    "CodeGenerator",
    "CompilerCommand",
    "Convolution",
    "CpuCodeGenerator",
    "CpuTarget",
    "Declined",
    "EpilogueStep",
    "GpuCodeGenerator",
    "GpuTarget",
    "GroupedProduct",
    "KernelLibrary",
    "LibraryKernel",
    "Machine",
    "MatrixInstruction",
    "MatrixProduct",
    "Pattern",
    "PortableCodeGenerator",
    "PortableTarget",
    "ScaledProduct",
    "compile_object",
]
