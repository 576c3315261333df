"""MFMA kernels that are written in FlyDSL."""

from jax_tenon_rocm.flydsl_kernels.library import FlyDslKernels

__all__ = ["FlyDslKernels"]
