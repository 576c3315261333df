"""Makes each backend a JAX platform."""

from __future__ import annotations

import logging
import os
from typing import Any

from jax._src import xla_bridge

from jax_tenon.api.backend import Backend, BaseBackend
from jax_tenon.api.errors import TenonError
from jax_tenon.jax_bridge import features, ffi, host, version_check
from jax_tenon.jax_bridge.clients import DriverPlatform, Platform, requested_platforms
from jax_tenon.jax_bridge.simulators import only_by_name
from jax_tenon.runtime.entry_points import backend_entries
from jax_tenon.runtime.forwarding import ForwardingBackend
from jax_tenon.runtime.registry import BACKENDS

_logger = logging.getLogger("jax_tenon")

# JAX's default is the platform of highest priority. Stock CPU has 0, TPU 300, and plugins 400 unless they
# choose. The GPU vendors' own take 500, and keep the default that whoever installed one expects of it.
_CPU_PRIORITY = 1
_ACCELERATOR_PRIORITY = 450


def register_installed_backends() -> None:
    for entry in backend_entries().values():
        try:
            backend = entry.load()()
            with version_check.explained():
                register(backend)
        except version_check.JaxVersionError:
            raise
        except Exception as error:
            _logger.warning("Tenon's backend %r is broken and will not be used: %r", entry.name, error)
            _register_broken(f"tenon_{entry.name}", error)


def register(backend: BaseBackend) -> None:
    """Adds a platform. Its driver or library is not loaded until JAX asks for the client."""
    backend._tenon_visit(_register_compiling, _register_forwarding)


def _register_compiling(backend: Backend) -> None:
    platform = DriverPlatform(backend)
    if backend.replaces_stock_cpu:
        _add(platform, _CPU_PRIORITY)
        _replace_stock_cpu(platform)
    else:
        _add_accelerator(platform)
        features.enable_lowering(backend.platform)
    host.COMPILING[backend.name] = backend


def _register_forwarding(backend: ForwardingBackend) -> None:
    from jax_tenon.jax_bridge.forwarded_clients import ForwardedPlatform

    platform = ForwardedPlatform(backend)
    _add_accelerator(platform)
    platform.share_with_stock()
    host.FORWARDING[backend.name] = backend


def _add(platform: Platform, priority: int) -> None:
    backend = platform.backend
    factory = only_by_name(backend.platform, platform.client) if backend.simulated else platform.client
    xla_bridge.register_backend_factory(
        backend.platform, factory, priority=priority, make_topology=platform.topology
    )
    BACKENDS[backend.name] = backend


def _add_accelerator(platform: Platform) -> None:
    _add(platform, _ACCELERATOR_PRIORITY)
    if not (requested := requested_platforms()) or platform.backend.platform in requested:
        ffi.watch_registrations()  # before a stock CPU client takes the queue


def _register_broken(platform: str, cause: Exception) -> None:
    """Registers a factory that raises, so that asking for the platform by name gives the cause."""

    def fail() -> Any:
        raise TenonError(f"its Python package failed to load: {cause!r}") from cause

    xla_bridge.register_backend_factory(platform, fail)


def _wants_stock_cpu(own_name: str) -> bool:
    """A library that sets `jax_platforms` to `cpu` in code asks for the processor, not for a compiler."""
    requested = requested_platforms()
    is_from_user = "cpu" in os.environ.get("JAX_PLATFORMS", "").split(",")
    return "cpu" in requested and (is_from_user or own_name in requested)


def _replace_stock_cpu(platform: Platform) -> None:
    registration = xla_bridge._backend_factories["cpu"]
    make_stock_client = registration.factory

    def make_client() -> Any:
        if _wants_stock_cpu(platform.backend.platform):
            if platform.backend.platform in requested_platforms():
                ffi.watch_registrations()  # before the stock client takes the queue
            return make_stock_client()
        try:
            return platform.client()
        except version_check.JaxVersionError:
            return make_stock_client()
        except Exception as error:
            _logger.warning(
                "%s cannot start, so JAX uses its stock CPU: %s", platform.backend.platform, error
            )
            return make_stock_client()

    registration.factory = make_client
