"""Searches for faster kernels, with the device in the loop. See docs/tuning.md.

Every start of JAX looks for records, so what a search needs is imported only when it is asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from jax_tenon.choices.options import Candidate, choose
from jax_tenon.choices.records import Record, search_seconds
from jax_tenon.choices.trial import Proposer, Space, Trial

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
    "Bench": "tools.autotune.bench",
    "ChatProposer": "tools.autotune.kernels.chat",
    "Contender": "tools.autotune.subject",
    "KernelReport": "tools.autotune.report",
    "Outcome": "tools.autotune.searching",
    "Report": "tools.autotune.report",
    "Subject": "tools.autotune.subject",
    "TritonCompiler": "tools.autotune.triton_compiler",
    "TunedKernel": "tools.autotune.kernels.tuned",
    "Worker": "support.worker",
    "search": "tools.autotune.searching",
    "tune": "tools.autotune.programs.function",
    "tune_kernel": "tools.autotune.kernels.function",
}

if TYPE_CHECKING:
    from jax_tenon.support.worker import Worker
    from jax_tenon.tools.autotune.bench import Bench
    from jax_tenon.tools.autotune.kernels.chat import ChatProposer
    from jax_tenon.tools.autotune.kernels.function import tune_kernel
    from jax_tenon.tools.autotune.kernels.tuned import TunedKernel
    from jax_tenon.tools.autotune.programs.function import tune
    from jax_tenon.tools.autotune.report import KernelReport, Report
    from jax_tenon.tools.autotune.searching import Outcome, search
    from jax_tenon.tools.autotune.subject import Contender, Subject
    from jax_tenon.tools.autotune.triton_compiler import TritonCompiler
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"jax_tenon.{_HOMES[name]}"), name)
