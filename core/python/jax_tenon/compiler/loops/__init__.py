"""Kernels as loop nests, and their schedules."""
