"""Wraps a kernel that takes values as well as pointers, since a launch brings only pointers.

The driver reads "TENONARG"; the symbol, the kernel's name in the code and the template, each after its
length; the number of pointers; an offset and an argument for each; and then the code object. Numbers
have 32 bits, with the low byte first.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping


def with_arguments(
    code: bytes, *, kernel: str, symbol: str, template: bytes, pointers: Mapping[int, int]
) -> bytes:
    """`pointers` gives, for an offset in `template`, the launch's argument that belongs there."""
    texts = (struct.pack("<I", len(text)) + text for text in (symbol.encode(), kernel.encode(), template))
    places = (struct.pack("<II", offset, argument) for offset, argument in pointers.items())
    return b"".join([b"TENONARG", *texts, struct.pack("<I", len(pointers)), *places, code])
