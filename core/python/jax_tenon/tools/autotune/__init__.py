"""Searches for faster kernels, with the device in the loop. `jax_tenon.tuning` is its public face."""
