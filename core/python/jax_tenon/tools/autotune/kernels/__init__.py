"""Tunes a user's own Pallas or Triton kernel. See docs/tuning-kernels.md."""
