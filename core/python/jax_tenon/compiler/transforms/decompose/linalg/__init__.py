"""Portable linear algebra, and tables that put it in the place of LAPACK calls."""

from jax_tenon.compiler.transforms.decompose.linalg.rules import SMALL_LAPACK, WITHOUT_LAPACK

__all__ = ["SMALL_LAPACK", "WITHOUT_LAPACK"]
