"""Collects a program's kernels into modules, each of which a driver can load by itself."""

from __future__ import annotations

import hashlib
from collections.abc import Callable

from jax_tenon.api.errors import UnsupportedError
from jax_tenon.compiler.graph.types import F64
from jax_tenon.compiler.llvm.function import Function, Module
from jax_tenon.compiler.llvm.machine import ANY_GPU
from jax_tenon.compiler.llvm.objects import simplified
from jax_tenon.compiler.llvm.values import DEVICE_POINTER, Value, type_text
from jax_tenon.compiler.targets.gpu.target import GpuTarget
from jax_tenon.compiler.targets.gpu.values import MAX_ACCESS_BYTES
from jax_tenon.compiler.targets.gpu.workgroup import Workgroup
from jax_tenon.support.dump import dump

_UNNAMED = "tenon.unnamed"
# A driver pays for each module that it builds, but LLVM's time grows faster than a module's length.
_TEXT_PER_MODULE = 150_000


class Modules:
    def __init__(self, target: GpuTarget) -> None:
        self._target = target
        self._modules: list[Module] = []
        self._symbols: set[str] = set()
        self._room = 0

    def define(self, arguments: int, body: Callable[[Workgroup, list[Value]], None]) -> str:
        """Returns the kernel's symbol, which is a hash of its code."""
        target = self._target
        function = Function(Module(ANY_GPU), _UNNAMED, [DEVICE_POINTER] * arguments)
        workgroup = Workgroup(function, target)
        body(workgroup, function.parameters)
        assert workgroup.shared_bytes <= target.shared_bytes, workgroup.shared_bytes
        function.finish(linkage=target.convention, attributes=target.attributes)
        text = function.module.definitions.pop(_UNNAMED)
        if not target.has_float64 and type_text(F64) in text:
            raise UnsupportedError(
                "This GPU has no float64, which the program uses. Turn jax_enable_x64 off, convert the "
                "arrays to float32 or complex64 before the call, or run it on the CPU."
            )
        if workgroup.shared_bytes:
            memory = f"[{workgroup.shared_bytes // 4} x i32] undef, align {MAX_ACCESS_BYTES}"
            text = f"{workgroup.shared_symbol} = internal addrspace(3) global {memory}\n{text}"
        symbol = "tenon_" + hashlib.blake2b(f"{target.threads} {text}".encode(), digest_size=12).hexdigest()
        if symbol not in self._symbols:
            self._symbols.add(symbol)
            self._add(symbol, text.replace(_UNNAMED, symbol), function.module)
        return symbol

    def _add(self, symbol: str, text: str, helpers: Module) -> None:
        if self._room <= 0:
            self._modules.append(Module(ANY_GPU))
            self._room = _TEXT_PER_MODULE
        module = self._modules[-1]
        module.declarations |= helpers.declarations
        for name, helper in helpers.definitions.items():
            inlined = self._target.inlines_all
            module.definitions[name] = helper.replace(") #0", ") #0 alwaysinline", 1) if inlined else helper
        module.definitions[symbol] = text
        self._room -= len(text)

    def objects(self) -> tuple[bytes, ...]:
        return tuple(self._compile(f"{self._target.prelude}\n{module.text()}") for module in self._modules)

    def _compile(self, text: str) -> bytes:
        dump("kernels.ll", lambda: text)
        return self._target.compile(simplified(text))
