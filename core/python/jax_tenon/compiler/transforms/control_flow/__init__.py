"""Rules for loops and branches."""

from jax_tenon.compiler.transforms.control_flow.rules import RULES

__all__ = ["RULES"]
