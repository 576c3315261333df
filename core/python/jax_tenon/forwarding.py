"""What a backend implements if only another PJRT library can make its device's code."""

from jax_tenon.runtime.forwarding import Finding, ForwardingBackend, Rewritten, parse_module

__all__ = ["Finding", "ForwardingBackend", "Rewritten", "parse_module"]
