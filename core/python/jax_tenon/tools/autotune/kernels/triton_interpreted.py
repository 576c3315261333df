"""Runs a Triton kernel in Triton's interpreter, which shows its results but not its speed."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_tenon.api.errors import TenonError
from jax_tenon.tools.autotune.kernels.inputs import Arrays
from jax_tenon.tools.autotune.kernels.runner import Runner
from jax_tenon.tools.autotune.kernels.triton_launches import Launch, Operand, pointer_type
from jax_tenon.tools.autotune.kernels.triton_memory import GUARD_BYTES, blocks_for, read_blocks


class Interpreted(Runner):
    def __init__(self, launches: list[Launch], inputs: Arrays, results: Arrays) -> None:
        self._launches, self._results = launches, results
        self._blocks = blocks_for(inputs, results)
        try:
            self.time(1)
        except Exception as error:  # what a compiler would have found
            raise TenonError(f"Triton's interpreter raised {error}") from None

    def run(self, inputs: Arrays) -> tuple[Arrays, str | None]:
        self._launch(blocks := blocks_for(inputs, self._results))
        return read_blocks(blocks, inputs, self._results)

    def time(self, runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            self._launch(self._blocks)
        return time.perf_counter() - start

    def _launch(self, blocks: list[NDArray[np.uint8]]) -> None:
        for launch in self._launches:
            launch.kernel[launch.grid](**{name: _passed(x, blocks) for name, x in launch.arguments.items()})


def _passed(argument: Any, blocks: list[NDArray[np.uint8]]) -> Any:
    """A pointer that is already in the interpreter's form needs no PyTorch."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    if not isinstance(argument, Operand):
        return argument
    kind, address = tl.str_to_ty(pointer_type(argument), None), blocks[argument.number].ctypes.data
    return tl.tensor(TensorHandle(np.array([address + GUARD_BYTES], np.uint64), kind), kind)
