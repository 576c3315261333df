"""Pallas kernels that compute a whole MLP with its intermediate in VMEM."""
