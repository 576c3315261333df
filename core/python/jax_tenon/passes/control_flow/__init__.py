"""Rules for loops and branches."""

from jax_tenon.passes.control_flow.rules import RULES

__all__ = ["RULES"]
