"""What a backend's compiler half builds on."""

from jax_tenon.llvm.machine import Machine
from jax_tenon.loops.cpu.target import CpuTarget
from jax_tenon.passes.generator import CodeGenerator, CpuCodeGenerator

__all__ = ["CodeGenerator", "CpuCodeGenerator", "CpuTarget", "Machine"]
