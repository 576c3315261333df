"""Tenon's backend for TPUs. JAX imports this at every start, so it must stay light."""

from __future__ import annotations

from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING

from jax_tenon import Backend, TenonError
from jax_tenon.forwarding import ForwardingBackend, Rewritten
from jax_tenon_tpu import hardware
from jax_tenon_tpu.chips import chip_of, standin_chip

__all__ = ["TpuBackend", "expert_parallel_mlp"]


class TpuBackend(ForwardingBackend):
    name = "tpu"
    stock_platform = "tpu"

    def missing_hardware(self) -> str | None:
        return None if standin_chip() else hardware.missing_hardware()

    def library(self) -> Path | Backend:
        if not standin_chip():
            return hardware.libtpu()
        for entry in entry_points(group="jax_tenon.backends", name="cpu"):
            cpu: Backend = entry.load()()
            return cpu
        raise TenonError("The TPU's stand-in needs jax-tenon-cpu.")

    def cache_key(self) -> str:
        return repr(standin_chip())

    def rewrite(self, code: bytes, device_kind: str) -> Rewritten:
        chip = standin_chip() or chip_of(device_kind)
        if chip is None:
            return Rewritten(code)
        from jax_tenon_tpu.rewriting import rewrite

        return rewrite(code, chip, interpret=standin_chip() is not None)


if TYPE_CHECKING:
    from jax_tenon_tpu.experts import expert_parallel_mlp
else:

    def __getattr__(name: str) -> object:
        if name != "expert_parallel_mlp":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from jax_tenon_tpu.experts import expert_parallel_mlp

        return expert_parallel_mlp
