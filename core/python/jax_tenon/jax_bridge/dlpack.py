"""DLPack, where JAX refuses it to a plugin."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.dlpack
import jaxlib.version
from jax._src import array
from jax._src.typing import DLDeviceType
from jaxlib import _jax

from jax_tenon import _core
from jax_tenon.jax_bridge.platforms import OWN_NAMES

_FIRST_WORKING_JAXLIB = (0, 12)
_HOST = (DLDeviceType.kDLCPU, 0)


@functools.cache
def honour_copy_in_imports() -> None:
    """jaxlib 0.10 never copies for a PJRT plugin, so by default the core copies what it cannot share."""
    import_tensor: Any = _jax.dlpack_managed_tensor_to_buffer

    def import_as_asked(tensor: Any, device: Any, stream: Any, copy: Any = None, *rest: Any) -> Any:
        if copy is None or "tenon" not in device.client.platform_version:
            return import_tensor(tensor, device, stream, copy, *rest)
        if copy and jaxlib.version.__version_info__ < _FIRST_WORKING_JAXLIB:
            return import_tensor(tensor, device, stream, None, *rest).copy()
        _core.set_views_must_share(not copy)
        try:
            return import_tensor(tensor, device, stream, copy, *rest)
        finally:
            _core.set_views_must_share(False)

    vars(_jax)["dlpack_managed_tensor_to_buffer"] = import_as_asked


@functools.cache
def export_through_host() -> None:
    """No other library shares an accelerator's context, so a device pointer would be of no use to it."""
    methods: Any = array.ArrayImpl
    export, locate, import_array = methods.__dlpack__, methods.__dlpack_device__, jax.dlpack.from_dlpack

    @functools.wraps(export)
    def export_copy(x: Any, **options: Any) -> Any:
        if not _is_on_accelerator(x):
            return export(x, **options)
        if options.get("copy") is False:
            raise BufferError(f"An array on {x.device} can only be exported as a copy, but copy=False.")
        if options.get("dl_device") not in (None, _HOST):
            raise BufferError(f"An array on {x.device} can only be exported to the CPU.")
        return export(x, **options | {"dl_device": _HOST})

    @functools.wraps(locate)
    def locate_copy(x: Any) -> Any:
        return _HOST if _is_on_accelerator(x) else locate(x)

    @functools.wraps(import_array)
    def import_in_place(external_array: Any, device: Any = None, copy: bool | None = None) -> Any:
        x = external_array
        if not _is_on_accelerator(x):
            return import_array(x, device, copy)
        if copy is False and device not in (None, x.device, x.sharding, x.format):
            raise ValueError(f"Moving an array from {x.device} to {device} needs a copy, but copy=False.")
        return jax.device_put(x, x.sharding if device is None else device, may_alias=not copy)

    methods.__dlpack__, methods.__dlpack_device__ = export_copy, locate_copy
    vars(jax.dlpack)["from_dlpack"] = import_in_place


def _is_on_accelerator(x: Any) -> bool:
    if not isinstance(x, array.ArrayImpl):
        return False
    device, *others = x.sharding.device_set
    return not others and device.platform in OWN_NAMES
