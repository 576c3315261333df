"""Every benchmark program, by name."""

from programs import others  # noqa: F401  (importing a module registers its programs)
from programs.core import WORKLOADS, reseed

__all__ = ["WORKLOADS", "reseed"]
