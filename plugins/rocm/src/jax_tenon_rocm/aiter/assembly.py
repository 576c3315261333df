"""Chooses among AITER's assembled GEMMs, checks them, and lays out their arguments."""

from __future__ import annotations

import functools
import hashlib
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jax_tenon.codegen import Declined, LibraryKernel
from jax_tenon.tuning import choose
from jax_tenon_rocm import code_object
from jax_tenon_rocm.aiter.kernel_list import Binary, KernelList, listed_binaries
from jax_tenon_rocm.arguments import with_arguments
from jax_tenon_rocm.chips import Chip

_SLOT_BYTES = 16  # of every argument
_THREADS = 256
_MAX_ROW_TILES = 65535
_MIN_TILE_ROWS = 32
# A rough guess at how many elements of the result cost as much as loading one row of a factor.
_LOAD_COST = 64
_CVT_PK_BF16_F32 = 0xD268  # the high half of that instruction's first word


class Pointer(NamedTuple):
    argument: int | None  # of the launch, or None for a null pointer


Slots = Mapping[str, Pointer | float | int]  # in order, by the names that the metadata gives them


@dataclass(frozen=True)
class Family:
    """Kernels that differ only in their tile, and in how many of the optional arguments they take."""

    kernels: KernelList
    slots: Slots
    optional_slots: tuple[Slots, ...] = ()  # groups that may follow, to switch features off
    check_rounding: bool = False  # of a bfloat16 result


def assembled_kernel(
    family: Family, binaries: Path, rows: int, columns: int, chip: Chip
) -> LibraryKernel | Declined:
    found = listed_binaries(family.kernels, binaries / chip.name)
    if isinstance(found, Declined):
        return found
    # Stores past a row's end would land in the next row.
    whole = [binary for binary in found if columns % binary.columns == 0]
    if not whole:
        return Declined(f"the columns are not a multiple of {min(binary.columns for binary in found)}")
    # A tall tile fetches ahead by more than a short factor holds, and its bound then wraps around.
    fitting = [
        binary
        for binary in whole
        if binary.rows < rows + _MIN_TILE_ROWS and rows <= binary.rows * _MAX_ROW_TILES
    ]
    if not fitting:
        return Declined(f"no tile suits {rows} rows")

    def grid(binary: Binary) -> tuple[int, int, int]:
        return columns // binary.columns, math.ceil(rows / binary.rows), 1

    def cost(binary: Binary) -> int:
        rounds = math.ceil(math.prod(grid(binary)) / chip.units)
        return rounds * (binary.rows * binary.columns + _LOAD_COST * (binary.rows + binary.columns))

    answers = {binary: _launch(binary, family, grid(binary), chip) for binary in sorted(fitting, key=cost)}
    tiles = {
        f"{binary.rows}x{binary.columns}": answer
        for binary, answer in answers.items()
        if isinstance(answer, LibraryKernel)
    }
    return tiles[choose("tile", next(iter(tiles)), tiles)] if tiles else next(iter(answers.values()))


_kernels = functools.lru_cache(maxsize=64)(code_object.kernels)


def _launch(
    binary: Binary, family: Family, grid: tuple[int, int, int], chip: Chip
) -> LibraryKernel | Declined:
    path = binary.path
    try:
        code = path.read_bytes()
        facts = _kernels(code)[binary.kernel]
        layout = [(each.get(".name"), each[".offset"], each[".size"]) for each in facts.arguments]
    except Exception as error:  # the parsers raise many kinds
        return Declined(f"{path.name} cannot be read as the kernel that is listed: {error!r}")
    slots = list(family.slots.items())
    for group in family.optional_slots:
        if len(slots) * _SLOT_BYTES < facts.argument_bytes:
            slots += group.items()
    known = [
        (slot, n * _SLOT_BYTES, 8 if isinstance(value, Pointer) else 4)
        for n, (slot, value) in enumerate(slots)
    ]
    taken = [each for each in layout if each[0] != "pad"]
    template = bytearray(len(known) * _SLOT_BYTES)
    if taken != known or facts.argument_bytes != len(template):
        names = ", ".join(dict.fromkeys(str(x[0]) for x in (*taken, *known) if (x in taken) != (x in known)))
        return Declined(f"{path.name} takes other arguments than Tenon would pass: {names or 'padding'}")
    if facts.threads != _THREADS or facts.shared_bytes > chip.shared_bytes:
        return Declined(f"{path.name} wants {facts.threads} threads and {facts.shared_bytes} bytes of LDS")
    if family.check_rounding and not _rounds_to_even(code):
        return Declined(f"{path.name} does not round ties to even in a bfloat16 result")
    pointers = {}
    for n, (_, value) in enumerate(slots):
        if not isinstance(value, Pointer):
            struct.pack_into("<f" if isinstance(value, float) else "<I", template, n * _SLOT_BYTES, value)
        elif value.argument is not None:
            pointers[n * _SLOT_BYTES] = value.argument
    symbol = f"aiter_{path.stem}_{hashlib.sha256(code + template).hexdigest()[:12]}"
    wrapped = with_arguments(
        code, kernel=binary.kernel, symbol=symbol, template=bytes(template), pointers=pointers
    )
    return LibraryKernel(wrapped, symbol, grid, (_THREADS, 1, 1), reason=f"its assembly kernel {path.stem}")


def _rounds_to_even(code: bytes) -> bool:
    """Kernels that lack the chip's conversion add half a unit and truncate. The list does not say which."""
    words = struct.iter_unpack("<HH", code_object.instructions(code))
    return any(high == _CVT_PK_BF16_F32 for _, high in words)
