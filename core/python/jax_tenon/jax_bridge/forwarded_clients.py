"""Makes the client of a backend that forwards to another PJRT library."""

from __future__ import annotations

import functools
import logging
import os
from importlib import metadata
from typing import Any

import jax
from jax._src import cloud_tpu_init, distributed, lib, xla_bridge
from jaxlib import xla_client

from jax_tenon.api.errors import TenonError
from jax_tenon.jax_bridge import clients, compiling, host, version_check
from jax_tenon.runtime.forwarded_kernels import LISTENERS
from jax_tenon.runtime.forwarding import ForwardingBackend, InnerLibrary, inner_library

_logger = logging.getLogger("jax_tenon")


class ForwardedPlatform(clients.Platform):
    """A library starts once in a process, so JAX's stock platform for it is given the same table."""

    backend: ForwardingBackend

    def __init__(self, backend: ForwardingBackend) -> None:
        super().__init__(backend)
        self._plugin = backend.stock_platform or backend.platform
        self._stock = xla_bridge._backend_factories.get(backend.stock_platform or "")
        self._make_stock_client = self._stock and self._stock.factory

    def share_with_stock(self) -> None:
        if self._stock is not None:
            self._stock.factory = self._client_for_stock_name

    def topology(self, name: str = "", **options: Any) -> Any:
        if self._library.backend is not None:
            return clients.driver_topology(self._library.backend, self._api, name, **options)
        return xla_client.make_c_api_device_topology(self._api, name, **options)

    def _create_client(self) -> Any:
        if missing := self.backend.missing_hardware():
            raise TenonError(missing)
        if self._library.backend is not None:
            return clients.driver_client(self._library.backend, self.backend.platform, self._api)
        clients.load_plugin(self._plugin, self._api)
        if self._make_stock_client:
            return self._make_stock_client()
        return xla_client.make_c_api_client(self._plugin, {}, distributed.global_state.client)

    def _client_for_stock_name(self) -> Any:
        assert self._make_stock_client
        if _user_wants_stock(self.backend) or self.backend.missing_hardware():
            return self._make_stock_client()
        try:
            client = xla_bridge._backends[self.backend.platform] = self.client()
        except version_check.JaxVersionError:
            return self._make_stock_client()
        except Exception as error:
            _logger.warning("%s cannot start, so JAX uses its own: %s", self.backend.platform, error)
            return self._make_stock_client()
        return client

    @functools.cached_property
    def _library(self) -> InnerLibrary:
        return inner_library(self.backend)

    @functools.cached_property
    def _api(self) -> Any:
        from jax_tenon import _core

        if LISTENERS:  # the tuner would miss a program that JAX found in its own cache
            jax.config.update("jax_enable_compilation_cache", False)
        name = self.backend.name
        # JAX's own cache is keyed by the platform's version, so that must change with the rewrite.
        digest = host.compiler_version(name).decode()[:16]
        version = f"{self.backend.platform} {metadata.version('jax-tenon')} ({digest})"
        if self._library.backend is not None:
            return _core.forward(clients.own_api(), name, version)
        if xla_client.pjrt_plugin_loaded(self._plugin):
            raise TenonError(f"JAX's own platform {self._plugin} has already started {self._library.file}.")
        api: Any = _core.forward(_core.load_pjrt_library(os.fsencode(self._library.file)), name, version)
        clients.load_plugin(self._plugin, api)
        lib._profiler.register_plugin_profiler(api)
        compiling.install()
        return api


def forwarding_by_default() -> ForwardingBackend | None:
    """The backend of JAX's default device, if it forwards. This starts JAX's backends."""
    default, started = xla_bridge.get_backend(), xla_bridge.backends()
    for backend in host.FORWARDING.values():
        if started.get(backend.platform) is default:
            return backend
    return None


def _user_wants_stock(backend: ForwardingBackend) -> bool:
    requested = clients.requested_platforms()
    # On a TPU, JAX itself makes this list if the user gave none.
    is_default = (
        cloud_tpu_init.running_in_cloud_tpu_vm
        and requested == ["tpu", "cpu"]
        and "JAX_PLATFORMS" not in os.environ
    )
    return bool(requested) and backend.platform not in requested and not is_default
