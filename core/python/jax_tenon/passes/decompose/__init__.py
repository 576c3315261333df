"""Portable forms of every op that is not a primitive. Importing a module registers its rules."""

from jax_tenon.passes.decompose import (  # noqa: F401
    elementwise,
    fft,
    linalg,
    random_bits,
    sorting,
    variadic,
    windows,
)
from jax_tenon.passes.decompose.table import DECOMPOSITIONS

__all__ = ["DECOMPOSITIONS"]
