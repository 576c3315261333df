"""Portable forms of every op that is not a primitive. Importing a module registers its rules."""

from jax_tenon.passes.decompose import elementwise, fft, linalg, random_bits, scatter  # noqa: F401
from jax_tenon.passes.decompose.table import DECOMPOSITIONS

__all__ = ["DECOMPOSITIONS"]
