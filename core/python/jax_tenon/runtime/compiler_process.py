"""The compiler as a child process, for PJRT clients with no Python. See core/src/library/library.cc."""

from __future__ import annotations

import sys

from jax_tenon._core import call_with_headroom
from jax_tenon.api.errors import TenonError
from jax_tenon.runtime.compiler_version import compiler_version
from jax_tenon.runtime.disk_cache import Compiled, find_or_compile
from jax_tenon.runtime.installed import load_backend
from jax_tenon.runtime.pjrt_status import describe_error
from jax_tenon.runtime.winners import ignore_winners, tuned_version

_REPLY_DESCRIPTOR = 3
_TEMPORARY = 100  # in place of a PJRT code


def _compile(name: str, version: str, target: str, key: str) -> Compiled:
    backend = load_backend(name)
    # The library files what it gets under the version that it was made with.
    if (untuned := compiler_version(backend)) == version:
        ignore_winners(backend)
    elif tuned_version(backend, untuned) != version:
        raise TenonError(
            f"Tenon has changed since this library was made, or its tuning records have. "
            f"Run `tenon library {name}` again."
        )
    return find_or_compile(backend, version, sys.stdin.buffer.read(), target, key)


def main() -> None:
    try:
        payload, temporary = call_with_headroom(lambda: _compile(*sys.argv[1:]))
        code = _TEMPORARY if temporary else 0
    except (Exception, KeyboardInterrupt) as error:
        code, payload = describe_error(error)
    with open(_REPLY_DESCRIPTOR, "wb") as reply:
        reply.write(b"\0")
        reply.write(payload)
        reply.seek(0)
        reply.write(bytes([code + 1]))


if __name__ == "__main__":
    main()
