"""Workers that run JAX on one platform."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import metadata

from jax_tenon.api.errors import TenonError
from jax_tenon.support.worker import Worker, WorkerError

ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}


def worker_on(platform: str, settings: Mapping[str, str] | None = None) -> Worker:
    """A cached executable would hide a fault in the compiler, so the cache is off."""
    jax_settings = {"JAX_PLATFORMS": platform, "JAX_ENABLE_X64": "1", "TENON_CACHE": "off"}
    return Worker({**ONE_BLAS_THREAD, **jax_settings, **(settings or {})})


def describe_platform(worker: Worker, platform: str) -> str:
    return f"{platform} ({device_kind(worker, platform)}), jax {metadata.version('jax')}"


def device_kind(worker: Worker, platform: str) -> str:
    """Raises `TenonError` if the worker has no device."""
    try:
        return worker.call(_kind, platform)
    except WorkerError as error:
        cause = str(error).splitlines()[0]
        raise TenonError(f"the platform {platform!r} is not available: {cause}") from None


def _kind(platform: str) -> str:
    import jax

    return str(jax.devices(platform)[0].device_kind)
