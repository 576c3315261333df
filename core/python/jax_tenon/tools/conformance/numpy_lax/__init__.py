"""A NumPy implementation of `jax.lax`, which is the fuzzer's oracle.

Its floats hold whole numbers so small that no order of evaluation rounds them. Where a platform could rightly
give another answer, it raises `AmbiguousError`. So results compare exactly, and there are no false alarms.
"""

from jax_tenon.tools.conformance.numpy_lax import control, elementwise, indexing, reductions
from jax_tenon.tools.conformance.numpy_lax.exact import AmbiguousError, lax

__all__ = ["AmbiguousError", "control", "elementwise", "indexing", "lax", "reductions"]
