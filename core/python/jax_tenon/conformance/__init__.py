"""Checks a JAX platform against the StableHLO reference interpreter and NumPy."""
