"""Callbacks for each rewrite by a forwarding backend. Importing this does not import JAX."""

from collections.abc import Callable

from jax_tenon.runtime.forwarding import Rewritten

WATCHERS: list[Callable[[Rewritten], None]] = []
