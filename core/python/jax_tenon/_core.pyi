from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

def call_with_headroom(function: Callable[[], _T], /) -> _T:
    """Calls it with thousands of frames to spare, whatever the caller's depth and the recursion limit."""

def tick_idle_memory() -> bool:
    """Ages idle memory as if half a second had passed. False once all has been given back."""

def pjrt_api(stablehlo_major: int, stablehlo_minor: int, stablehlo_patch: int, /) -> object:
    """The `PJRT_Api` table, in a capsule."""

def load_pjrt_library(path: bytes, /) -> object:
    """Another library's table, in a capsule."""

def forward(library: object, backend: str, version: str, /) -> object:
    """A copy of a table that has `backend` rewrite each program, and adds `version` to the platform's."""

def register_ffi_type(name: str, type_id: object, type_info: object | None) -> None:
    """Records how to free FFI states of a type. The arguments are `jax.ffi.register_ffi_type`'s capsules."""

def finish_devices_at_exit(release: bool) -> None:
    """Once Python has ended, waits for asynchronous devices, and may release all that they still hold."""

def finish_work_before_fork() -> None:
    """Waits for the calls that this thread has queued, and a few seconds for those of others."""

def take_unreported_errors() -> list[bytes]:
    """The errors that no one has been given, of this thread's and ended threads' queued callbacks."""

def set_views_must_share(must: bool) -> None: ...
def set_lending(lends: bool) -> bool: ...
def is_in_queued_call() -> bool:
    """Whether this thread is running a callback of a queued call."""

def skip_first_key(on: bool, /) -> None: ...
def outdate_compilers() -> None:
    """Makes each client ask for its compiler's version again."""

def memory_plan(program: bytes, /) -> tuple[int, int, list[tuple[int, int, int, int, int]]]:
    """The arena, the peak of live bytes, and each temporary's slot, offset, size, first and last step."""

def missing_hardware(driver_library: bytes, /) -> str | None:
    """What the driver says is missing, if this machine lacks its hardware or its system driver."""

def describe_devices(driver_library: bytes, wanted: int, /) -> list[tuple[str, str, int]]:
    """Each device's kind, target and bytes of memory."""

def join_peers(mpi_library: bytes, index: int, hosts: list[bytes], timeout: float, /) -> None:
    """Once MPI has started."""

def leave_peers() -> list[int] | None:
    """None if all processes can be expected to exit in good order, and otherwise those that are lost."""

class LlvmJob:
    """Compiles a module of LLVM IR on one of `workers` threads, or else when it is awaited."""

    def __init__(
        self,
        library: bytes,
        text: str,
        triple: str,
        cpu: str,
        features: str,
        level: int,
        wants_text: bool,
        workers: int,
        /,
    ) -> None: ...
    def wait(self) -> bytes: ...

class Recording:
    def finish(self) -> list[tuple[tuple[bytes, str, str, bytes], int, int, list[tuple[int, int]]]]:
        """Each run's program, device and nanoseconds, and each of its steps' count and nanoseconds."""

def find_in_cache(key: bytes, /) -> bytes | None: ...
def store_in_cache(key: bytes, value: bytes, /) -> None: ...
def cache_settings() -> tuple[bytes, bool, int, str]:
    """The folder, whether the cache is on, its capacity, and any problem with a setting."""

def measure_cache() -> tuple[int, int]:
    """The number of entries, and their bytes."""

def clear_cache() -> None: ...
def foreign_threads() -> int:
    """How many threads that Python did not start are calling it for the core."""
