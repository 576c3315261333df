"""MFMA kernels that are written in FlyDSL."""
