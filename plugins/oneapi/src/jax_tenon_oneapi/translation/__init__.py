"""Translates the core's LLVM IR to SPIR-V.

LLVM 22 has a generator for that, but it keeps state from one module to the next: from its second
module on, a process gets different code each time, and often invalid. It also ends the process on
whatever it does not support.
"""

from jax_tenon_oneapi.translation.functions import translate

__all__ = ["translate"]
