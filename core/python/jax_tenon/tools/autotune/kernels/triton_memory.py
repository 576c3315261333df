"""The memory that a Triton kernel is given. It has bare pointers, so guards lie around each array."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_tenon.tools.autotune.kernels.inputs import Arrays, check_untouched

GUARD_BYTES = 16384
_JUNK = 0xFF  # NaN in floats, so a read of it spoils the answer


def blocks_for(inputs: Arrays, results: Arrays) -> list[NDArray[np.uint8]]:
    """A result starts as NaN, or as the complement of `results`, so that an unwritten element shows."""
    blocks = [np.full(x.nbytes + 2 * GUARD_BYTES, _JUNK, np.uint8) for x in (*inputs, *results)]
    for number, (block, array) in enumerate(zip(blocks, (*inputs, *results), strict=True)):
        if number < len(inputs):
            _inside(block, array)[...] = array
        elif array.dtype.kind in "iub":
            _inside(block, array)[...] = ~array
    return blocks


def read_blocks(
    blocks: list[NDArray[np.uint8]], inputs: Arrays, results: Arrays
) -> tuple[Arrays, str | None]:
    arrays = list(map(_inside, blocks, (*inputs, *results)))
    harm = check_untouched(arrays[: len(inputs)], inputs)
    for number, block in enumerate(blocks):
        if (block[:GUARD_BYTES] != _JUNK).any() or (block[-GUARD_BYTES:] != _JUNK).any():
            which = f"input {number}" if number < len(inputs) else f"result {number - len(inputs)}"
            harm = f"it writes outside {which}"
    return arrays[len(inputs) :], harm


def _inside(block: NDArray[np.uint8], like: NDArray[Any]) -> NDArray[Any]:
    return block[GUARD_BYTES:-GUARD_BYTES].view(like.dtype).reshape(like.shape)
