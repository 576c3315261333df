"""Starts MPICH with no launcher, by answering the questions that it would put to one (PMI version 1)."""

from __future__ import annotations

import ctypes
import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata

from jax_tenon.api.errors import TenonError

_LIBRARY = "libmpi.so.12"
_THREAD_SERIALIZED = 2
_INSTALL = "pip install 'jax-tenon[mpi]'"

# Takes what this process has published, and gives what each process has.
Gather = Callable[[dict[str, str]], list[dict[str, str]]]


class Mpi:
    """The library, loaded and not yet started."""

    def __init__(self) -> None:
        self.path = _find_library()
        # MPICH links to UCX, which would take over signals and `mmap` as it loads.
        with _environment({"UCX_ERROR_SIGNALS": "", "UCX_DEBUG_SIGNO": "0", "UCX_MEM_EVENTS": "no"}):
            try:
                self._library = ctypes.CDLL(self.path)
            except OSError as error:
                raise TenonError(f"MPI is needed to join processes: {_INSTALL} ({error})") from None
        version, number = ctypes.create_string_buffer(8192), ctypes.c_int()
        self._library.MPI_Get_library_version(version, ctypes.byref(number))
        # Only of this transport do we know how to say where it listens.
        if not version.value.startswith(b"MPICH") or b"ofi" not in version.value:
            raise TenonError(f"{self.path} is not an MPICH built with libfabric: {_INSTALL}")
        self._library.MPI_Initialized(ctypes.byref(number))
        if number.value:
            raise TenonError("MPI has been started before, and cannot start twice in a process")

    def start(self, index: int, count: int, interface: str, gather: Gather, seconds: float) -> None:
        ours, theirs = socket.socketpair()
        settings = {
            "PMI_FD": str(theirs.detach()),
            "PMI_RANK": str(index),
            "PMI_SIZE": str(count),
            "MPIR_CVAR_PMI_VERSION": "1",
            "MPIR_CVAR_CH4_NETMOD": "ofi",
            "MPIR_CVAR_CH4_OFI_MAX_NICS": "1",
            # Processes with one host name need not share memory, as in containers.
            "MPIR_CVAR_NOLOCAL": "1",
            "MPIR_CVAR_SUPPRESS_ABORT_MESSAGE": "1",
            "MPIR_CVAR_ENABLE_GPU": "0",
            "FI_PROVIDER": "tcp",
            "FI_TCP_IFACE": interface,
        }
        outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

        def serve() -> None:
            try:
                _serve(ours, count, gather, outcomes.put)
            except Exception as error:
                ours.detach()  # MPICH ends the process if its launcher hangs up
                outcomes.put(error)

        def initialize() -> None:
            level = ctypes.c_int()
            status = self._library.MPI_Init_thread(None, None, _THREAD_SERIALIZED, ctypes.byref(level))
            outcomes.put(TenonError(f"MPI_Init_thread gave error {status}") if status else None)

        # On threads, since nothing can interrupt MPI while it waits for the other processes.
        with _environment(settings):
            for task in (serve, initialize):
                threading.Thread(target=task, name="tenon-mpi", daemon=True).start()
            try:
                # A second more, so that `gather` can first say who is missing.
                error = outcomes.get(timeout=seconds + 1)
            except queue.Empty:
                error = TenonError(f"MPI did not connect through {interface} within {seconds:g} s")
        if error:
            raise error
        self._limit_retries()

    def _limit_retries(self) -> None:
        """Limits retries, so that a send to a dead process fails. Start-up needs them unlimited."""
        library, name = self._library, b"MPIR_CVAR_CH4_OFI_MAX_EAGAIN_RETRY"
        index, unused, handle = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
        if (
            library.MPI_T_init_thread(_THREAD_SERIALIZED, ctypes.byref(unused))
            or library.MPI_T_cvar_get_index(name, ctypes.byref(index))
            or library.MPI_T_cvar_handle_alloc(index, None, ctypes.byref(handle), ctypes.byref(unused))
            or library.MPI_T_cvar_write(handle, ctypes.byref(ctypes.c_int(20)))
        ):
            raise TenonError(f"{self.path} does not let {name.decode()} be set: {_INSTALL}")


def _find_library() -> str:
    """The MPICH library of the `mpich` wheel, or else the system's."""
    try:
        files = metadata.files("mpich") or []
    except metadata.PackageNotFoundError:
        files = []
    return next((os.path.realpath(file.locate()) for file in files if file.name == _LIBRARY), _LIBRARY)


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def _serve(
    connection: socket.socket, count: int, gather: Gather, report: Callable[[Exception], None]
) -> None:
    fixed = {
        "init": "response_to_init pmi_version=1 pmi_subversion=1",
        "get_maxes": "maxes kvsname_max=256 keylen_max=64 vallen_max=1024",
        "get_appnum": "appnum appnum=0",
        "get_my_kvsname": "my_kvsname kvsname=tenon",
        "get_universe_size": f"universe_size size={count}",
        "finalize": "finalize_ack",
    }
    known = {"PMI_process_mapping": f"(vector,(0,{count},1))"}
    unpublished: dict[str, str] = {}
    with connection.makefile() as lines:
        for line in lines:
            request = dict(word.partition("=")[::2] for word in line.split())
            command, status = request.get("cmd"), 0
            if command == "put":
                known[request["key"]] = unpublished[request["key"]] = request["value"]
                reply = "put_result"
            elif command == "get":
                status = 0 if request["key"] in known else 1
                reply = f"get_result value={known.get(request['key'], 'unknown')}"
            elif command == "barrier_in":
                for published in gather(unpublished):
                    known |= published
                unpublished, reply = {}, "barrier_out"
            elif command == "abort":
                # MPICH asks this when a peer dies in a transfer, and carries on. The core says who it was.
                report(TenonError(f"MPI could not start, and said: {line.strip()}"))
                continue
            elif command is None:  # the rest of an abort's message
                continue
            elif command in fixed:
                reply = fixed[command]
            else:
                raise TenonError(f"MPI asked what only a launcher can answer: {line.strip()}")
            connection.sendall(f"cmd={reply} rc={status}\n".encode())
