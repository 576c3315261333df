"""Workers that run JAX on one platform."""

from __future__ import annotations

from collections.abc import Mapping

from jax_tenon.errors import TenonError
from jax_tenon.worker import Worker, WorkerError

ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}


def worker_on(platform: str, settings: Mapping[str, str] | None = None) -> Worker:
    """A cached executable would hide a fault in the compiler, so the cache is off."""
    jax_settings = {"JAX_PLATFORMS": platform, "JAX_ENABLE_X64": "1", "TENON_CACHE": "off"}
    return Worker({**ONE_BLAS_THREAD, **jax_settings, **(settings or {})})


def describe_platform(worker: Worker, platform: str) -> str:
    """One line about the worker's device. Raises `TenonError` if it has none."""
    try:
        return worker.call(_describe, platform)
    except WorkerError as error:
        cause = str(error).splitlines()[0]
        raise TenonError(f"the platform {platform!r} is not available: {cause}") from None


def _describe(platform: str) -> str:
    import jax

    device = jax.devices(platform)[0]
    return f"{platform} ({device.device_kind}), jax {jax.__version__}"
