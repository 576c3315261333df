"""Schedules for GPUs: each stage becomes kernels whose threads work in groups."""
