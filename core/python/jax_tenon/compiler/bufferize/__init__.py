"""Gives arrays buffers: in-place updates, buffer reuse, and the steps of the executable."""
