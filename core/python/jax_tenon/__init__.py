"""Tenon: hardware backends for JAX that install with pip.

JAX finds this package by itself, so programs need not import it. It is loaded at every start of JAX:
keep heavy imports out.
"""

from jax_tenon.backend import Backend
from jax_tenon.errors import InvalidProgramError, TenonError, UnsupportedError

__all__ = ["Backend", "InvalidProgramError", "TenonError", "UnsupportedError"]
