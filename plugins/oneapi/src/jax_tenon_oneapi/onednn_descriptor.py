"""Writes the object that stands for a oneDNN primitive. native/onednn_descriptor.cc reads it.

After the magic come 64-bit words: the version, the kind, the bytes of scratch memory, three tensors, and
a convolution's stride, dilation and two paddings for each spatial axis. Last are a length and the symbol.
A tensor is its type, its rank, and then from the innermost axis outwards oneDNN's axis and its extent.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

from jax_tenon.codegen import Convolution, MatrixProduct

_MAGIC = b"TENONDNN"
_VERSION = 1
_PRODUCT, _CONVOLUTION = 1, 2
_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "float64": 7}


def encode(pattern: MatrixProduct | Convolution, symbol: str, scratch_bytes: int) -> bytes:
    if isinstance(pattern, MatrixProduct):
        kind, problem = _PRODUCT, _product(pattern)
    else:
        kind, problem = _CONVOLUTION, _convolution(pattern)
    words = _VERSION, kind, scratch_bytes, *problem, len(symbol)
    return _MAGIC + struct.pack(f"<{len(words)}q", *words) + symbol.encode("ascii")


def _tensor(type: str, shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    """`axes` says which of oneDNN's each axis of the row-major shape is."""
    pairs = zip(reversed(axes), reversed(shape), strict=True)
    return [_TYPES[type], len(shape), *(word for pair in pairs for word in pair)]


def _product(p: MatrixProduct) -> list[int]:
    def matrices(type: str, rows: int, columns: int, transposed: bool) -> list[int]:
        if transposed:
            return _tensor(type, (p.batch, columns, rows), (0, 2, 1))
        return _tensor(type, (p.batch, rows, columns), (0, 1, 2))

    return [
        *matrices(p.left_type, p.rows, p.depth, p.left_transposed),
        *matrices(p.right_type, p.depth, p.columns, p.right_transposed),
        *matrices(p.result_type, p.rows, p.columns, False),
    ]


def _convolution(c: Convolution) -> list[int]:
    """oneDNN's axes are (batch, feature, *space), and for a kernel ([group,] out, in, *space)."""
    space = range(2, len(c.input_shape))
    if c.groups == 1:
        kernel = _tensor(c.kernel_type, c.kernel_shape, (*space, 1, 0))
    else:
        shape = *c.kernel_shape[:-1], c.groups, c.kernel_shape[-1] // c.groups
        kernel = _tensor(c.kernel_type, shape, (*(d + 1 for d in space), 2, 0, 1))
    windows = zip(c.strides, c.kernel_dilation, c.padding, strict=True)
    return [
        *_tensor(c.input_type, c.input_shape, (0, *space, 1)),
        *kernel,
        *_tensor(c.result_type, c.result_shape, (0, *space, 1)),
        *(word for stride, dilation, padding in windows for word in (stride, dilation, *padding)),
    ]
