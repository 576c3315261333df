"""Schedules for CPUs: vectors, cache blocks and threads."""
