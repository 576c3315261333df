"""The backends that this process has registered with JAX. Importing this does not import JAX."""

from jax_tenon.api.backend import BaseBackend

BACKENDS: dict[str, BaseBackend] = {}  # by name
