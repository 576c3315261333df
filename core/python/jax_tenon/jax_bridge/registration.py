"""Makes each backend a JAX platform."""

from __future__ import annotations

import functools
import logging
import os
import re
import weakref
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

import jax
from jax._src import distributed, lib, xla_bridge
from jaxlib import xla_client
from jaxlib.mlir.dialects import stablehlo

from jax_tenon.backend import Backend
from jax_tenon.errors import TenonError
from jax_tenon.jax_bridge import compiling, dlpack, exiting, features, ffi, host, lowerings

_logger = logging.getLogger("jax_tenon")

# JAX's default is the platform of highest priority. Stock CPU has 0, TPU 300 and plugins 400.
_CPU_PRIORITY = 1
_ACCELERATOR_PRIORITY = 450


def register_installed_backends() -> None:
    for entry in entry_points(group="jax_tenon.backends"):
        try:
            register(entry.load()())
        except Exception as error:
            _logger.warning("Tenon's backend %r is broken and will not be used: %r", entry.name, error)
            _register_broken(f"tenon_{entry.name}", error)


def register(backend: Backend) -> None:
    """Adds a platform. Its driver is not loaded until JAX asks for the client."""
    platform = _Platform(backend)
    priority = _CPU_PRIORITY if backend.replaces_stock_cpu else _ACCELERATOR_PRIORITY
    xla_bridge.register_backend_factory(
        backend.platform, platform.client, priority=priority, make_topology=platform.topology
    )
    host.BACKENDS[backend.name] = backend
    if backend.replaces_stock_cpu:
        _replace_stock_cpu(platform)
        return
    features.enable_lowering(backend.platform)
    if backend.platform in (_requested_platforms() or [backend.platform]):
        ffi.watch_registrations()  # before a stock CPU client takes the queue


def _register_broken(platform: str, cause: Exception) -> None:
    """Whoever asks for the platform by name then learns why it is missing."""

    def fail() -> Any:
        raise TenonError(f"its Python package failed to load: {cause!r}") from cause

    xla_bridge.register_backend_factory(platform, fail)


def _requested_platforms() -> list[str]:
    requested: str | None = jax.config.values["jax_platforms"]
    return requested.split(",") if requested else []


@functools.cache
def _pjrt_api() -> Any:
    """One table, and so one profiler, serves every backend."""
    from jax_tenon import _core

    api: Any = _core.pjrt_api(*map(int, stablehlo.get_current_version().split(".")))
    lib._profiler.register_plugin_profiler(api)
    return api


class _Platform:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        # Weak, so that `clear_backends` really frees the client.
        self._client: Callable[[], Any] = lambda: None
        self._generation: object = None

    def client(self) -> Any:
        """One client serves every name that the backend answers to, until JAX clears its backends."""
        client = self._client() if self._generation is xla_bridge._backends else None
        if client is None:
            client = self._create_client()
            self._client = weakref.ref(client)
            self._generation = xla_bridge._backends
            if self.backend.replaces_stock_cpu and _only_name_for_cpu():
                xla_bridge._backends["cpu"] = client
            elif _only_name_for_cpu():
                xla_bridge._backends["cpu"] = xla_bridge._backends.get("cpu") or _make_cpu_client()
        return client

    def topology(self, target: str = "", device_count: int = 0) -> Any:
        """Devices to compile for, which need not be here. With no target they are this machine's."""
        options = self._options() | ({"device_count": device_count} if device_count else {})
        compiling.install()
        lowerings.install(self.backend.reported_platform)
        if not self.backend.replaces_stock_cpu:
            features.enable_running()
        return xla_client.make_c_api_device_topology(_pjrt_api(), target, **options)

    def _options(self) -> dict[str, str | int]:
        return {
            "backend": self.backend.name,
            "driver_library": os.fspath(self.backend.driver_library()),
            "platform_name": self.backend.reported_platform,
            "device_count": _wanted_cpu_devices() if self.backend.replaces_stock_cpu else 0,
        }

    def _create_client(self) -> Any:
        backend = self.backend
        if distributed.global_state.num_processes > 1:
            raise TenonError("Tenon's platforms span one process, but jax.distributed has several.")
        if not xla_client.pjrt_plugin_loaded(backend.platform):
            xla_client.load_pjrt_plugin_with_c_api(backend.platform, _pjrt_api())
            xla_client.initialize_pjrt_plugin(backend.platform)
        client = xla_client.make_c_api_client(backend.platform, self._options())
        compiling.install()
        ffi.watch_registrations()
        dlpack.allow_copying_imports()
        lowerings.install(backend.reported_platform)
        if not backend.replaces_stock_cpu:
            features.enable_running()
            exiting.close_devices_at_exit()
        return client


def _make_cpu_client() -> Any:
    """Tenon's if it is installed, and otherwise the stock one."""
    return xla_bridge._backend_factories["cpu"].factory()


def _only_name_for_cpu() -> bool:
    """Whether JAX was given a list of platforms without `cpu`, which callbacks and DLPack look up."""
    requested = _requested_platforms()
    return bool(requested) and "cpu" not in requested


def _replace_stock_cpu(platform: _Platform) -> None:
    registration = xla_bridge._backend_factories["cpu"]
    make_stock_client = registration.factory

    def make_client() -> Any:
        if "cpu" in (requested := _requested_platforms()):
            if platform.backend.platform in requested:
                ffi.watch_registrations()  # before the stock client takes the queue
            return make_stock_client()
        try:
            return platform.client()
        except Exception as error:
            _logger.warning(
                "%s cannot start, so JAX uses its stock CPU: %s", platform.backend.platform, error
            )
            return make_stock_client()

    registration.factory = make_client


def _wanted_cpu_devices() -> int:
    configured: int = jax.config.values["jax_num_cpu_devices"]
    if configured >= 0:
        return configured
    counts = re.findall(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return int(counts[-1]) if counts else 0
