"""Checks a driver alone against the promises of tenon/driver.h."""

from jax_tenon.tools.conformance.driver_checks import copies, devices, kernels, memory, ordering
from jax_tenon.tools.conformance.driver_checks.check import CHECKS

__all__ = ["CHECKS", "copies", "devices", "kernels", "memory", "ordering"]
