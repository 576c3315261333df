"""Tenon: hardware backends for JAX that install with pip.

JAX finds this package by itself, so programs need not import it. It is loaded at every start of JAX:
keep heavy imports out.
"""

from typing import TYPE_CHECKING

from jax_tenon.api.backend import Backend
from jax_tenon.api.errors import InvalidProgramError, TenonError, UnsupportedError
from jax_tenon.api.target_string import target_fields

__all__ = [
    "Backend",
    "InvalidProgramError",
    "TenonError",
    "UnsupportedError",
    "mxfp4_matmul",
    "target_fields",
]

if TYPE_CHECKING:
    from jax_tenon.ops.mxfp4 import mxfp4_matmul
else:

    def __getattr__(name: str) -> object:
        if name != "mxfp4_matmul":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from jax_tenon.ops.mxfp4 import mxfp4_matmul

        return mxfp4_matmul
