"""What a backend's compiler half builds on."""

from jax_tenon.api.kernel_library import (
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
from jax_tenon.compiler.llvm.machine import Machine
from jax_tenon.compiler.llvm.objects import compile_object
from jax_tenon.compiler.llvm.text import (
    LlvmFunction,
    LlvmInstruction,
    LlvmOperand,
    llvm_functions,
    llvm_operands,
    llvm_types,
)
from jax_tenon.compiler.targets.cpu.generator import CpuCodeGenerator
from jax_tenon.compiler.targets.cpu.target import CpuTarget
from jax_tenon.compiler.targets.generator import CodeGenerator
from jax_tenon.compiler.targets.gpu.generator import GpuCodeGenerator
from jax_tenon.compiler.targets.gpu.target import GpuTarget, MatrixInstruction
from jax_tenon.compiler.targets.portable.command import CompilerCommand
from jax_tenon.compiler.targets.portable.generator import PortableCodeGenerator, PortableTarget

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
    "LlvmFunction",
    "LlvmInstruction",
    "LlvmOperand",
    "Machine",
    "MatrixInstruction",
    "MatrixProduct",
    "Pattern",
    "PortableCodeGenerator",
    "PortableTarget",
    "ScaledProduct",
    "compile_object",
    "llvm_functions",
    "llvm_operands",
    "llvm_types",
]
