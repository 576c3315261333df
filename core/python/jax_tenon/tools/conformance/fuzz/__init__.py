"""Seeded random JAX programs, checked against the oracles and shrunk on failure."""
