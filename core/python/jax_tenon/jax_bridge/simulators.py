"""Starts a simulated device only when it is asked for by name, so that it costs other programs nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax._src import xla_bridge

from jax_tenon.api.errors import TenonError
from jax_tenon.jax_bridge.clients import requested_platforms


def only_by_name(platform: str, make_client: Callable[[], Any]) -> Callable[[], Any]:
    """The factory to register. JAX calls every one as it starts, so this declines until it is named."""
    declined = f"it is simulated, so it starts only by name, as in JAX_PLATFORMS={platform}"
    canonicalize = xla_bridge.canonicalize_platform

    def make_if_requested() -> Any:
        if platform not in requested_platforms():
            raise TenonError(declined)
        return make_client()

    def start_if_declined() -> None:
        with xla_bridge._backend_lock:
            if xla_bridge._backend_errors.get(platform) == declined:
                try:
                    xla_bridge._backends[platform] = make_client()
                    del xla_bridge._backend_errors[platform]
                except Exception as error:
                    xla_bridge._backend_errors[platform] = str(error)

    # JAX passes every name through this, between starting its backends and looking one up.
    def start_and_canonicalize(name: str) -> str:
        if name == platform:
            start_if_declined()
        return canonicalize(name)

    vars(xla_bridge)["canonicalize_platform"] = start_and_canonicalize
    return make_if_requested
