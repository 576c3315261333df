"""Whether JAX has opened its devices. Every public way to ask would open them."""

from jax._src import xla_bridge


def has_started() -> bool:
    return xla_bridge.backends_are_initialized()
