"""Checks a driver against its header, and a platform against the StableHLO interpreter and NumPy."""
