"""Mends `from_dlpack(..., copy=True)`, which jaxlib 0.10 refuses for every PJRT plugin."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jaxlib.version
from jaxlib import _jax

_FIRST_WORKING_JAXLIB = (0, 12)


@functools.cache
def allow_copying_imports() -> None:
    if jaxlib.version.__version_info__ >= _FIRST_WORKING_JAXLIB:
        return
    import_tensor: Any = _jax.dlpack_managed_tensor_to_buffer

    def import_then_copy(tensor: Any, device: Any, stream: Any, copy: Any = None, *rest: Any) -> Any:
        if copy and "tenon" in device.client.platform_version:
            return jax.device_put(import_tensor(tensor, device, stream, None, *rest), may_alias=False)
        return import_tensor(tensor, device, stream, copy, *rest)

    vars(_jax)["dlpack_managed_tensor_to_buffer"] = import_then_copy
