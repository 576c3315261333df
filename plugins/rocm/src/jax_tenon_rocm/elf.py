"""As much of 64-bit ELF as the linker reads and writes."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from jax_tenon import TenonError

HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SEGMENT = struct.Struct("<IIQQQQQQ")
SYMBOL = struct.Struct("<IBBHQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
WRITABLE, ALLOCATED, EXECUTABLE = 1, 2, 4
_RELOCATABLE, _SHARED_OBJECT = 1, 3
_AMDGPU = 224


class Kind(IntEnum):
    SYMBOLS = 2
    STRINGS = 3
    RELOCATIONS = 4
    HASH = 5
    DYNAMIC = 6
    NOTE = 7
    DYNAMIC_SYMBOLS = 11


@dataclass(eq=False)
class Section:
    name: str
    kind: int
    flags: int
    data: bytearray
    alignment: int = 1
    entry_size: int = 0
    link: Section | None = None
    info: int = 0
    address: int = 0  # also its offset in the file

    @property
    def end(self) -> int:
        return self.address + len(self.data)


class Symbol(NamedTuple):
    name: str
    info: int
    other: int
    section: Section | None
    offset: int
    size: int

    @property
    def is_global(self) -> bool:
        return self.info >> 4 != 0

    @property
    def address(self) -> int:
        return self.offset + (self.section.address if self.section else 0)


class SymbolTable:
    """Global symbols and their names. It has its size from the start, and is filled once all is placed."""

    def __init__(self, name: str, kind: Kind, names: str, flags: int, symbols: Sequence[Symbol]) -> None:
        text, self._starts = _string_table([symbol.name for symbol in symbols])
        self._symbols = symbols
        self.names = Section(names, Kind.STRINGS, flags, text)
        entries = bytearray(SYMBOL.size * (1 + len(symbols)))
        self.table = Section(name, kind, flags, entries, 8, SYMBOL.size, link=self.names, info=1)

    def fill(self, sections: Sequence[Section]) -> None:
        for i, (symbol, name) in enumerate(zip(self._symbols, self._starts, strict=True), 1):
            fields = (name, symbol.info, symbol.other, _number(symbol.section, sections), symbol.address)
            SYMBOL.pack_into(self.table.data, i * SYMBOL.size, *fields, symbol.size)


def read(relocatable: bytes) -> tuple[tuple[Any, ...], list[Section]]:
    header = HEADER.unpack_from(relocatable.ljust(HEADER.size))
    if not relocatable.startswith(b"\x7fELF") or header[1:3] != (_RELOCATABLE, _AMDGPU):
        raise TenonError("This is not a relocatable object for AMDGPU.")
    start, count, names = header[6], header[12], header[13]
    rows = list(_SECTION.iter_unpack(relocatable[start : start + count * _SECTION.size]))
    contents = [bytearray(relocatable[row[4] : row[4] + row[5]]) for row in rows]
    sections = [
        Section(_string(contents[names], row[0]), row[1], row[2], data, row[8] or 1, row[9], info=row[7])
        for row, data in zip(rows, contents, strict=True)
    ]
    for section, row in zip(sections, rows, strict=True):
        section.link = sections[row[6]] if row[6] else None
    return header, sections


def symbols(sections: Sequence[Section]) -> list[Symbol]:
    return [
        Symbol(_string(table.link.data, name), info, other, home, offset, size)
        for table in sections
        if table.kind == Kind.SYMBOLS and table.link
        for name, info, other, index, offset, size in SYMBOL.iter_unpack(table.data)
        for home in [sections[index] if 0 < index < len(sections) else None]
    ]


def aligned(address: int, alignment: int) -> int:
    return address + -address % alignment


def place(sections: Sequence[Section], address: int) -> int:
    """Puts them one after another, and returns their end."""
    for section in sections:
        section.address = aligned(address, section.alignment)
        address = section.end
    return address


def segment(kind: int, flags: int, start: int, end: int, alignment: int) -> bytes:
    return SEGMENT.pack(kind, flags, start, start, start, end - start, end - start, alignment)


def write_shared_object(
    like: tuple[Any, ...], segments: Sequence[bytes], sections: Sequence[Section]
) -> bytes:
    """The allocated sections have been placed. `like` is a header, which names the chip and the ABI."""
    text, starts = _string_table([*(section.name for section in sections), ".shstrtab"])
    sections = [*sections, Section(".shstrtab", Kind.STRINGS, 0, text)]
    unplaced = [section for section in sections if not section.flags & ALLOCATED]
    image = bytearray(aligned(place(unplaced, max(section.end for section in sections)), 8))
    start = HEADER.pack(
        *(like[0], _SHARED_OBJECT, _AMDGPU, 1, 0, HEADER.size, len(image), like[7], HEADER.size),
        *(SEGMENT.size, len(segments), _SECTION.size, len(sections) + 1, len(sections)),
    ) + b"".join(segments)
    image[: len(start)] = start
    image += bytes(_SECTION.size)
    for s, name in zip(sections, starts, strict=True):
        image[s.address : s.end] = s.data
        where = (s.address if s.flags & ALLOCATED else 0, s.address, len(s.data))
        image += _SECTION.pack(
            name, s.kind, s.flags, *where, _number(s.link, sections), s.info, s.alignment, s.entry_size
        )
    return bytes(image)


def _number(section: Section | None, sections: Sequence[Section]) -> int:
    return 0 if section is None else 1 + sections.index(section)


def _string(table: bytearray, start: int) -> str:
    return table[start : table.index(0, start)].decode()


def _string_table(strings: Sequence[str]) -> tuple[bytearray, list[int]]:
    table, starts = bytearray(1), []
    for string in strings:
        starts.append(len(table))
        table += string.encode() + b"\0"
    return table, starts
