"""Finds the XLA FFI handlers that were registered for the CPU."""

from __future__ import annotations

import functools
from typing import Any

from jaxlib import _jax, xla_client

from jax_tenon.api.errors import UnsupportedError
from jax_tenon.runtime.pjrt_status import UnknownTargetError

_HOST = "Host"  # XLA's name for the CPU
_TYPED_FFI = 1

# jaxlib's own registry does not give back a handler's instantiate stage, so registrations are
# recorded on their way to it.
_recorded: dict[str, dict[str, object]] = {}


@functools.cache
def watch_registrations() -> None:
    """Sees all registrations, since jaxlib queues them until the first CPU client is made."""
    xla_client.register_custom_type_handler("cpu", _register_type)
    xla_client.register_custom_call_handler("cpu", _register_handler)
    # Those two calls do nothing if the stock client came first.
    xla_client._custom_type_id_handler[_HOST] = _register_type
    xla_client._custom_callback_handler[_HOST] = _register_handler


def _register_handler(
    name: str | bytes, handler: Any, platform: str, /, api_version: int = 0, traits: Any = 0
) -> None:
    _jax.register_custom_call_target(name, handler, platform, api_version, traits)
    if api_version == _TYPED_FFI:
        stages = dict(handler) if isinstance(handler, dict) else {"execute": handler}
        _recorded[name.decode() if isinstance(name, bytes) else name] = stages


def _register_type(name: str, capsules: Any, /) -> None:
    from jax_tenon import _core

    _jax.register_custom_type(name, capsules)
    _core.register_ffi_type(name, capsules["type_id"], capsules.get("type_info"))


def find_handler(name: str) -> tuple[object | None, object]:
    """The capsules of a handler's instantiate and execute stages."""
    if name.startswith("lapack_"):
        # JAX does this while lowering, which a deserialised program has not been through.
        from jaxlib.cpu import _lapack

        _lapack.initialize()
    stages = _recorded.get(name) or _jax.custom_call_targets(_HOST).get(name)
    if stages is None:
        raise UnknownTargetError(
            f"No FFI handler registered for {name} on a platform {_HOST}. "
            'Register it with jax.ffi.register_ffi_target(..., platform="cpu").'
        )
    if not isinstance(stages, dict) or "execute" not in stages:
        raise UnsupportedError(
            f"The custom call {name} has no typed FFI handler (api_version=1) with an execute stage."
        )
    return stages.get("instantiate"), stages["execute"]
