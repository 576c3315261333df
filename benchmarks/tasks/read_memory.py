"""Reads a buffer on every core with a plain C loop: the ceiling for decoding."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from tasks import native


def _build(streams: int) -> Any:
    function = native.build(Path(__file__).with_suffix(".c"), f"-DSTREAMS={streams}").sum_words
    function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_uint64
    return function


def reader(size: int, passes: int, threads: int, streams: int) -> tuple[Callable[[], object], dict[str, Any]]:
    sum_words, pool = _build(streams), ThreadPoolExecutor(threads)
    count = -(-size // (64 * streams * threads)) * 8 * streams
    words = np.arange(threads * count + 7, dtype=np.uint64)
    first = -words.ctypes.data % 64 // 8  # starts on a cache line
    parts = words[first : first + threads * count].reshape(threads, count)

    def read(part: np.ndarray) -> int:
        return sum(sum_words(part.ctypes.data, count) for _ in range(passes))

    def run() -> int:
        return sum(pool.map(read, parts))

    if run() != passes * sum(int(part.sum()) for part in parts):
        raise RuntimeError("the loop did not read every word")
    return run, {}
