"""Rewrites a program on its way to another PJRT library."""

from __future__ import annotations

import hashlib
import logging

from jax_tenon import _core
from jax_tenon.jax_bridge import compiling
from jax_tenon.runtime.forwarded_kernels import LISTENERS
from jax_tenon.runtime.forwarding import ForwardingBackend
from jax_tenon.runtime.rewrite_watchers import WATCHERS
from jax_tenon.support.dump import dump

_logger = logging.getLogger("jax_tenon")


def rewritten_or_none(
    backend: ForwardingBackend, version: str, code: bytes, device_kind: str
) -> bytes | None:
    try:
        with compiling.cancellable():
            return _find_or_rewrite(backend, version, code, device_kind) or None
    except KeyboardInterrupt:
        # Only the library can fail the compile, and it must, or JAX would keep the program as it came.
        compiling.blame_next_error_on_interrupt()
        return b""
    except Exception as error:
        _logger.warning(
            "%s could not rewrite a program, and forwards it as it is: %r", backend.platform, error
        )
        return None


def _find_or_rewrite(backend: ForwardingBackend, version: str, code: bytes, device_kind: str) -> bytes:
    """The rewritten program, from the disk cache if it is there. Empty if the rewrite changes nothing."""
    described = repr((backend.name, version, device_kind)).encode()
    key = hashlib.blake2b(described + code, digest_size=32).hexdigest().encode()
    for listener in LISTENERS:
        listener.programs += 1
    # While the tuner listens, skip the cache: kernels are reported only as `rewrite` builds them.
    if not LISTENERS and (known := _core.find_in_cache(key)) is not None:
        return known
    result = backend.rewrite(code, device_kind)
    for watcher in WATCHERS:
        watcher(result)
    rewritten = result.code
    if rewritten == code:
        rewritten = b""
    else:
        dump("rewritten.mlirbc", lambda: rewritten)
    if not result.temporary:
        _core.store_in_cache(key, rewritten)
    return rewritten
