"""Multiplies and adds on every core with a plain C loop: the ceiling for products."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tasks import native

_STEPS = 5_000_000


def multiplier(threads: int) -> tuple[Callable[[], object], dict[str, Any]]:
    library = native.build(Path(__file__).with_suffix(".c"), "-ffp-contract=fast")
    loop, pool = library.multiply_add, ThreadPoolExecutor(threads)
    loop.argtypes, loop.restype = (ctypes.c_size_t, ctypes.c_float, ctypes.c_float), ctypes.c_float

    def run() -> list[float]:
        return list(pool.map(lambda _: loop(_STEPS, 0.5, 3), range(threads)))

    if run() != [6] * threads:
        raise RuntimeError("the loop gave a wrong answer")
    return run, {"operations": threads * _STEPS * library.operations_per_step()}
