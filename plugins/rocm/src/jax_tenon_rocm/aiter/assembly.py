"""Chooses among AITER's assembled GEMMs, checks the one chosen, and lays out its arguments."""

from __future__ import annotations

import hashlib
import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jax_tenon.codegen import Declined, LibraryKernel
from jax_tenon.tuning import choose
from jax_tenon_rocm import code_object
from jax_tenon_rocm.arguments import with_arguments
from jax_tenon_rocm.chips import Chip

_SLOT_BYTES = 16  # of every argument
_THREADS = 256
_MOST_ROW_TILES = 65535
_LOWEST_TILE = 32
# A rough guess at how many elements of the result cost as much as loading one row of a factor.
_LOAD_COST = 64


class Pointer(NamedTuple):
    argument: int | None  # of the launch, or None for a null pointer


@dataclass(frozen=True)
class Family:
    """Kernels that differ only in their tile."""

    folder: str
    file_name: str  # a regular expression, whose groups are the tile's rows and columns
    slots: Mapping[str, Pointer | float | int]  # in order, by the names that the metadata gives them


class Binary(NamedTuple):
    rows: int
    columns: int
    path: Path

    def grid(self, rows: int, columns: int) -> tuple[int, int, int]:
        return columns // self.columns, math.ceil(rows / self.rows), 1


def assembled_kernel(
    family: Family, binaries: Path, rows: int, columns: int, chip: Chip
) -> LibraryKernel | Declined:
    found = [
        Binary(int(tile[1]), int(tile[2]), path)
        for path in sorted((binaries / chip.name / family.folder).glob("*.co"))
        if (tile := re.fullmatch(family.file_name, path.name))
    ]
    if not found:
        return Declined(f"this AITER has no {family.folder} kernel for {chip.name} that Tenon knows")
    # Stores past a row's end would land in the next row.
    whole = [binary for binary in found if columns % binary.columns == 0]
    if not whole:
        return Declined(f"the columns are not a multiple of {min(binary.columns for binary in found)}")
    # A tall tile fetches ahead by more than a short factor holds, and its bound then wraps around.
    fitting = [
        binary
        for binary in whole
        if binary.rows < rows + _LOWEST_TILE and rows <= binary.rows * _MOST_ROW_TILES
    ]
    if not fitting:
        return Declined(f"no tile suits {rows} rows")

    def cost(binary: Binary) -> int:
        rounds = math.ceil(math.prod(binary.grid(rows, columns)) / chip.units)
        return rounds * (binary.rows * binary.columns + _LOAD_COST * (binary.rows + binary.columns))

    tiles = {f"{binary.rows}x{binary.columns}": binary for binary in sorted(fitting, key=cost)}
    best = tiles[choose("tile", next(iter(tiles)), tiles)]
    return _launch(best.path, family, best.grid(rows, columns), chip)


def _launch(path: Path, family: Family, grid: tuple[int, int, int], chip: Chip) -> LibraryKernel | Declined:
    try:
        code = path.read_bytes()
        ((name, facts),) = code_object.kernels(code).items()
        layout = [(each.get(".name"), each[".offset"], each[".size"]) for each in facts.arguments]
    except Exception as error:  # the parsers raise many kinds
        return Declined(f"{path.name} cannot be read as one kernel: {error}")
    known = [
        (slot, n * _SLOT_BYTES, 8 if isinstance(value, Pointer) else 4)
        for n, (slot, value) in enumerate(family.slots.items())
    ]
    template = bytearray(len(known) * _SLOT_BYTES)
    if [each for each in layout if each[0] != "pad"] != known or facts.argument_bytes != len(template):
        return Declined(f"{path.name} takes other arguments than in the AITER that Tenon knows")
    if facts.threads != _THREADS or facts.shared_bytes > chip.shared_bytes:
        return Declined(f"{path.name} wants {facts.threads} threads and {facts.shared_bytes} bytes of LDS")
    pointers = {}
    for n, value in enumerate(family.slots.values()):
        if not isinstance(value, Pointer):
            struct.pack_into("<f" if isinstance(value, float) else "<I", template, n * _SLOT_BYTES, value)
        elif value.argument is not None:
            pointers[n * _SLOT_BYTES] = value.argument
    symbol = f"aiter_{path.stem}_{hashlib.sha256(code + template).hexdigest()[:12]}"
    wrapped = with_arguments(code, kernel=name, symbol=symbol, template=bytes(template), pointers=pointers)
    return LibraryKernel(wrapped, symbol, grid, (_THREADS, 1, 1), reason=f"its assembly kernel {path.stem}")
