"""Runs PyTorch graphs on Tenon, by lowering Core ATen to JAX. Only this package imports PyTorch."""
