"""Gives a platform with a name of its own what JAX reserves for the names that it knows."""

from __future__ import annotations

import functools
from typing import Any

from jax._src import compilation_cache
from jax._src.interpreters import mlir

from jax_tenon.jax_bridge import callbacks, dlpack, lowerings
from jax_tenon.jax_bridge.platforms import OWN_NAMES, Disguised


@functools.cache
def enable_lowering(platform: str) -> None:
    """Lets JAX lower and export for the platform with no device. Other platforms are unaffected."""
    OWN_NAMES.add(platform)
    mlir._platforms_with_donation.append(platform)
    lowerings.borrow_from_cpu(platform)
    lowerings.install(platform)


@functools.cache
def enable_running() -> None:
    """Wraps functions of JAX, so it waits until such a platform is really used."""
    callbacks.install()
    dlpack.export_through_host()
    _allow_persistent_cache()


def _allow_persistent_cache() -> None:
    is_cache_used: Any = compilation_cache.is_cache_used

    def is_used_for(backend: Any) -> Any:
        return is_cache_used(Disguised(backend, platform="cpu") if backend.platform in OWN_NAMES else backend)

    vars(compilation_cache)["is_cache_used"] = is_used_for
