"""Makes each backend's PJRT client."""

from __future__ import annotations

import abc
import functools
import logging
import os
import re
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax._src import distributed, lib, xla_bridge
from jaxlib import xla_client
from jaxlib.mlir.dialects import stablehlo

from jax_tenon.api.backend import Backend, BaseBackend
from jax_tenon.jax_bridge import (
    compiling,
    dlpack,
    exiting,
    features,
    ffi,
    lowerings,
    openblas,
    queued_calls,
    version_check,
)
from jax_tenon.runtime.devices import (
    OPTIONS,
    VisibleDevicesError,
    describe_devices,
    visible_devices,
    visible_ordinals,
)

_logger = logging.getLogger("jax_tenon")


def requested_platforms() -> list[str]:
    requested: str | None = jax.config.values["jax_platforms"]
    return requested.split(",") if requested else []


@functools.cache
def own_api() -> Any:
    """One table, and so one profiler, serves every backend with a driver."""
    from jax_tenon import _core

    api: Any = _core.pjrt_api(*map(int, stablehlo.get_current_version().split(".")))
    lib._profiler.register_plugin_profiler(api)
    os.register_at_fork(before=_core.finish_work_before_fork)
    return api


def load_plugin(name: str, api: Any) -> None:
    if not xla_client.pjrt_plugin_loaded(name):
        xla_client.load_pjrt_plugin_with_c_api(name, api)
        xla_client.initialize_pjrt_plugin(name)


class Platform(abc.ABC):
    """The client and topology factories that JAX is given for a backend of either kind."""

    def __init__(self, backend: BaseBackend, answers_to_cpu: bool = False) -> None:
        self.backend = backend
        self._answers_to_cpu = answers_to_cpu
        # Weak, so that `clear_backends` really frees the client.
        self._client: Callable[[], Any] = lambda: None
        self._generation: object = None

    @version_check.starting()
    def client(self) -> Any:
        """One client serves every name that the backend answers to, until JAX clears its backends."""
        client = self._client() if self._generation is xla_bridge._backends else None
        if client is None:
            client = self._create_client()
            self._client = weakref.ref(client)
            self._generation = xla_bridge._backends
            if self._answers_to_cpu and _only_name_for_cpu():
                xla_bridge._backends["cpu"] = client
            elif _only_name_for_cpu():
                xla_bridge._backends["cpu"] = xla_bridge._backends.get("cpu") or _make_cpu_client()
        return client

    @abc.abstractmethod
    def topology(self, name: str = "", **options: Any) -> Any:
        """Devices to compile for, which need not be here. With no name they are this machine's."""

    @abc.abstractmethod
    def _create_client(self) -> Any: ...


class DriverPlatform(Platform):
    backend: Backend

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, backend.replaces_stock_cpu)

    @version_check.explained()
    def topology(self, name: str = "", **options: Any) -> Any:
        return driver_topology(self.backend, own_api(), name, **options)

    def _create_client(self) -> Any:
        from jax_tenon._core import call_with_headroom

        try:
            return call_with_headroom(lambda: driver_client(self.backend, self.backend.platform, own_api()))
        except VisibleDevicesError as error:
            if not requested_platforms():  # JAX would take another platform without a word
                _logger.warning("JAX carries on without %s: %s", self.backend.platform, error)
            raise


def driver_topology(backend: Backend, api: Any, target: str, device_count: int = 0) -> Any:
    if not target and _visible_ordinals(backend):  # the core would open every device to describe it
        visible = visible_devices(backend)
        target, device_count = visible[0].target, len(visible)
    options = _options(backend) | ({"device_count": device_count} if device_count else {})
    compiling.install()
    lowerings.install(backend.reported_platform)
    if not backend.replaces_stock_cpu:
        features.enable_running()
    return xla_client.make_c_api_device_topology(api, target, **options)


def driver_client(backend: Backend, plugin: str, api: Any) -> Any:
    options = _options(backend)
    if distributed.global_state.client is not None and distributed.global_state.num_processes > 1:
        from jax_tenon.jax_bridge import processes

        options["job_devices"] = processes.join(backend.name, lambda: _describe_devices(backend))
    OPTIONS[backend.driver_library()] = backend.visible_devices_option
    if ordinals := _visible_ordinals(backend):
        options["visible_devices"] = ordinals
    if backend.replaces_stock_cpu:
        options["asynchronous"] = bool(jax.config.values["jax_cpu_enable_async_dispatch"])
    load_plugin(plugin, api)
    client = xla_client.make_c_api_client(plugin, options)
    compiling.install()
    ffi.watch_registrations()
    dlpack.honour_copy_in_imports()
    lowerings.install(backend.reported_platform)
    if backend.replaces_stock_cpu:
        openblas.shorten_spinning()
        queued_calls.install()
    else:
        features.enable_running()
        exiting.close_devices_at_exit()
    return client


def _options(backend: Backend) -> dict[str, Any]:
    return {
        "backend": backend.name,
        "driver_library": os.fspath(backend.driver_library()),
        "platform_name": backend.reported_platform,
        "device_count": _wanted_cpu_devices() if backend.replaces_stock_cpu else 0,
    }


def _visible_ordinals(backend: Backend) -> list[int]:
    return visible_ordinals(backend.driver_library(), backend.visible_devices_option)


def _describe_devices(backend: Backend) -> list[tuple[str, str]]:
    wanted = _options(backend)["device_count"]
    described = describe_devices(backend.driver_library(), backend.visible_devices_option, wanted)
    return [(device.kind, device.target) for device in described]


def _make_cpu_client() -> Any:
    """Tenon's if it is installed, and otherwise the stock one."""
    return xla_bridge._backend_factories["cpu"].factory()


def _only_name_for_cpu() -> bool:
    """Whether JAX was given a list of platforms without `cpu`, which callbacks and DLPack look up."""
    requested = requested_platforms()
    return bool(requested) and "cpu" not in requested


def _wanted_cpu_devices() -> int:
    configured: int = jax.config.values["jax_num_cpu_devices"]
    if configured >= 0:
        return configured
    counts = re.findall(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return int(counts[-1]) if counts else 0
