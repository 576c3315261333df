"""GEMM on CPUs: blocking, packing and microkernels."""
