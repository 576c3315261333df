"""Drives FlyDSL with no GPU, PyTorch or ROCm. It fakes `torch`, so only a child process may import it."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from jax_tenon import TenonError

if TYPE_CHECKING:
    from jax_tenon_rocm.flydsl_kernels.toolchain import Source

_TOOLKIT = Path(__file__).parent / "toolkit"
LINKER = _TOOLKIT / "llvm/bin/ld.lld"
_TORCH_TYPES = "float16 bfloat16 float32 float64 bool uint8 int8 int16 int32 int64"
_ALIGNMENT = 16


def _fake_torch() -> ModuleType:
    """FlyDSL imports PyTorch for these names alone. The real one would take seconds to load."""
    torch = ModuleType("torch")
    vars(torch).update({name: object() for name in _TORCH_TYPES.split()})
    vars(torch).update(Tensor=type("Tensor", (), {}), cuda=SimpleNamespace(Stream=type("Stream", (), {})))
    return torch


def compile_source(source: Source, symbol: str, chip_name: str) -> bytes:
    """A relocatable object."""
    if "flydsl" not in sys.modules:
        sys.modules["torch"] = _fake_torch()
        for name in [name for name in os.environ if name.startswith("FLYDSL_") or name == "ARCH"]:
            del os.environ[name]
    os.environ["FLYDSL_GPU_ARCH"] = chip_name

    from flydsl._mlir import ir
    from flydsl._mlir.dialects import gpu
    from flydsl._mlir.passmanager import PassManager
    from flydsl.compiler.backends.rocm import RocmBackend

    backend = RocmBackend(RocmBackend.make_target(chip_name))
    passes, _ = backend.external_binary_pipeline_fragments(compile_hints={})
    # FlyDSL asks for code objects of version 6, which the first releases of ROCm 6 cannot load.
    passes = [each.replace("abi=600", "abi=500") for each in passes]
    passes.append(f'gpu-module-to-binary{{format=bin toolkit="{_TOOLKIT}"}}')
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        context.load_all_available_dialects()
        # Parsing puts attributes where the passes look for them.
        module = ir.Module.parse(_trace(source, symbol).operation.get_asm())
        manager = PassManager.parse(f"builtin.module({','.join(passes)})")
        manager.enable_verifier(False)
        try:
            manager.run(module.operation)
        except ir.MLIRError as error:  # whose text goes on to list the whole kernel
            raise TenonError("; ".join(each.message for each in error.error_diagnostics)) from None
        (binary,) = module.body.operations
        return bytes(gpu.ObjectAttr(binary.attributes["objects"][0]).object)


def _trace(source: Source, symbol: str) -> Any:
    import flydsl.expr as fx
    from flydsl._mlir import ir
    from flydsl._mlir.dialects import gpu
    from flydsl.compiler.kernel_function import create_gpu_func, create_gpu_module, get_gpu_module_body

    module_name, function_name = source.function.split(":")
    write = getattr(importlib.import_module(module_name), function_name)
    module = ir.Module.create()
    module.operation.attributes["gpu.container_module"] = ir.UnitAttr.get()
    with ir.InsertionPoint(module.body):
        kernels = create_gpu_module("kernels")
    types = [fx.PointerType.get(fx.Int8.ir_type, fx.AddressSpace.Global, _ALIGNMENT)] * source.pointers
    with ir.InsertionPoint(get_gpu_module_body(kernels)):
        signature = ir.TypeAttr.get(ir.FunctionType.get(types, []))
        function = create_gpu_func(symbol, signature, known_block_size=[source.threads, 1, 1])
    if source.waves_per_simd:
        function.attributes["rocdl.waves_per_eu"] = ir.StringAttr.get(str(source.waves_per_simd))
    entry = function.regions[0].blocks.append(*types)
    with ir.InsertionPoint(entry):
        write(*source.arguments, *entry.arguments)
        gpu.ReturnOp([])
    return module
