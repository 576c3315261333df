"""Searches for faster kernels, with the device in the loop. See docs/tuning.md.

Every start of JAX looks for records, so what a search needs is imported only when it is asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from jax_tenon.choices import Candidate, choose
from jax_tenon.tuning.records import Record, search_seconds
from jax_tenon.tuning.trial import Proposer, Space, Trial

__all__ = [
    "Bench",
    "Candidate",
    "ChatProposer",
    "Contender",
    "KernelReport",
    "Outcome",
    "Proposer",
    "Record",
    "Report",
    "Space",
    "Subject",
    "Trial",
    "TritonCompiler",
    "TunedKernel",
    "Worker",
    "choose",
    "search",
    "search_seconds",
    "tune",
    "tune_kernel",
]

_HOMES = {
    "Bench": "tuning.bench",
    "ChatProposer": "tuning.kernels.chat",
    "Contender": "tuning.subject",
    "KernelReport": "tuning.report",
    "Outcome": "tuning.searching",
    "Report": "tuning.report",
    "Subject": "tuning.subject",
    "TritonCompiler": "tuning.triton_compiler",
    "TunedKernel": "tuning.kernels.tuned",
    "Worker": "worker",
    "search": "tuning.searching",
    "tune": "tuning.programs.function",
    "tune_kernel": "tuning.kernels.function",
}

if TYPE_CHECKING:
    from jax_tenon.tuning.bench import Bench
    from jax_tenon.tuning.kernels.chat import ChatProposer
    from jax_tenon.tuning.kernels.function import tune_kernel
    from jax_tenon.tuning.kernels.tuned import TunedKernel
    from jax_tenon.tuning.programs.function import tune
    from jax_tenon.tuning.report import KernelReport, Report
    from jax_tenon.tuning.searching import Outcome, search
    from jax_tenon.tuning.subject import Contender, Subject
    from jax_tenon.tuning.triton_compiler import TritonCompiler
    from jax_tenon.worker import Worker
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"jax_tenon.{_HOMES[name]}"), name)
