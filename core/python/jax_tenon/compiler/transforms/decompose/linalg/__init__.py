"""Portable linear algebra, and the rule tables that replace LAPACK calls with it."""

from jax_tenon.compiler.transforms.decompose.linalg.rules import SMALL_LAPACK, WITHOUT_LAPACK

__all__ = ["SMALL_LAPACK", "WITHOUT_LAPACK"]
