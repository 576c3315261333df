"""A Ray of one's own, which listens on loopback and calls no other address."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
import site
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

SETTINGS = {
    # Despite its name this acts on Linux too. Without it, Ray learns its address by aiming a socket at a
    # public DNS server, and listens on every interface. Ray reads it when it is imported.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback
    "RAY_worker_niceness": "0",  # by default, any other program starves the workers
}
TRIES = 3  # Ray gives its own processes a fixed time to start, which a busy machine can miss
UNSHARE = ["unshare", "--map-root-user", "--net"]
IN_NAMESPACE = "ON_CLUSTER_IN_NAMESPACE"
SET_INTERFACE_FLAGS, INTERFACE_UP = 0x8914, 1


def leave_the_network() -> bool:
    """Starts this script again in a network namespace that has only loopback. False if Linux refuses."""
    if IN_NAMESPACE in os.environ:
        with socket.socket() as handle:
            fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", INTERFACE_UP))
        return True
    if shutil.which("unshare") and subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0:
        os.execvpe(
            "unshare", [*UNSHARE, sys.executable, *sys.orig_argv[1:]], os.environ | {IN_NAMESPACE: "1"}
        )
    return False


@contextlib.contextmanager
def local_ray() -> Iterator[None]:
    if "ray" in sys.modules and sys.modules["ray._private.ray_constants"].ENABLE_RAY_CLUSTER:
        raise RuntimeError("Enter local_ray() before importing Ray, or Ray would be open to the network.")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, SETTINGS, RAY_AUTH_TOKEN=secrets.token_hex()),
    ):
        import ray

        try:
            for tries_left in reversed(range(TRIES)):
                try:
                    start_ray(folder)
                    break
                except Exception as error:
                    if not tries_left or "timed out during startup" not in str(error):
                        raise
                    print("Ray was too slow to start. Trying again.", file=sys.stderr)
            yield
        finally:
            ray.shutdown()


def start_ray(folder: str) -> None:
    import ray

    # Even with usage reports off, Ray asks three clouds' metadata services where it is, unless it finds a
    # cluster's configuration in its home. So it gets a home with one, and workers keep the real home.
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    workers = {"env_vars": {"HOME": str(Path.home())}}
    try:
        with mock.patch.dict(os.environ, HOME=folder, PYTHONUSERBASE=site.getuserbase()):
            ray.init(
                "local",
                include_dashboard=False,
                resources={"TPU": 0},  # Ray would ask a metadata service about any that it found
                object_store_memory=1 << 28,
                runtime_env=workers,
                logging_level="warning",
                _temp_dir=folder,
            )
    except Exception as error:
        for log in Path(folder).glob("session_latest/logs/raylet.err"):  # the folder is about to go
            error.add_note(f"Ray's {log.name} begins:\n{log.read_text(errors='replace')[:1000]}")
        raise
