"""Lays out one self-contained AMDGPU object as the shared object that HIP loads, so no `ld.lld` is needed.

Every address is its offset in the file. Sections, their order and the segments are those of `ld.lld -shared`.
"""

from __future__ import annotations

import struct

from jax_tenon import TenonError
from jax_tenon_rocm import elf
from jax_tenon_rocm.elf import ALLOCATED, EXECUTABLE, WRITABLE, Kind, Section, Symbol

_PAGE = 4096
_READ, _WRITE, _EXECUTE = 4, 2, 1
_LOAD, _DYNAMIC, _NOTE, _HEADERS = 1, 2, 4, 6
_SEGMENT_COUNT = 6
_DYNAMIC_ENTRIES = 6
_HIDDEN = (1, 2)
# For each relocation that is relative to its place: the bytes that it writes, and the bits that it skips.
_RELATIVE = {4: (4, 0), 5: (8, 0), 10: (4, 0), 11: (4, 32)}


def link(relocatable: bytes) -> bytes:
    header, inputs = elf.read(relocatable)
    symbols = elf.symbols(inputs)
    allocated = [section for section in inputs if section.flags & ALLOCATED]
    if unwanted := [section.name for section in allocated if section.flags & WRITABLE]:
        raise TenonError(f"A kernel has global variables, in {', '.join(unwanted)}.")
    notes = [section for section in allocated if section.kind == Kind.NOTE]
    code = [section for section in allocated if section.flags & EXECUTABLE]
    constants = [section for section in allocated if section not in notes + code]
    if len(notes) != 1 or not code:
        raise TenonError("The object has no AMDGPU kernel.")

    exported = [s for s in symbols if s.is_global and s.section in allocated and s.other & 3 not in _HIDDEN]
    dynamic_symbols = elf.SymbolTable(".dynsym", Kind.DYNAMIC_SYMBOLS, ".dynstr", ALLOCATED, exported)
    # AMD's loader looks for the kernels in the ordinary table.
    all_symbols = elf.SymbolTable(".symtab", Kind.SYMBOLS, ".strtab", 0, exported)
    table, names = dynamic_symbols.table, dynamic_symbols.names
    hashes = Section(".hash", Kind.HASH, ALLOCATED, _hash_table(len(exported)), 4, 4, link=table)
    dynamic = Section(
        ".dynamic", Kind.DYNAMIC, ALLOCATED | WRITABLE, bytearray(16 * _DYNAMIC_ENTRIES), 8, 16, link=names
    )
    readable = [*notes, table, hashes, names, *constants]

    address = elf.HEADER.size + _SEGMENT_COUNT * elf.SEGMENT.size
    for segment in (readable, code, [dynamic]):
        address = elf.aligned(elf.place(segment, address), _PAGE)
    for section in inputs:
        if section.kind == Kind.RELOCATIONS and inputs[section.info] in allocated:
            _relocate(inputs[section.info], section.data, symbols)

    sections = [*readable, *code, dynamic, all_symbols.table, all_symbols.names]
    dynamic_symbols.fill(sections)
    all_symbols.fill(sections)
    tags = {6: table.address, 11: elf.SYMBOL.size, 5: names.address, 10: len(names.data), 4: hashes.address}
    dynamic.data[:] = b"".join(struct.pack("<QQ", *entry) for entry in [*tags.items(), (0, 0)])
    segments = [
        elf.segment(_HEADERS, _READ, elf.HEADER.size, elf.HEADER.size + _SEGMENT_COUNT * elf.SEGMENT.size, 8),
        elf.segment(_LOAD, _READ, 0, readable[-1].end, _PAGE),
        elf.segment(_LOAD, _READ | _EXECUTE, code[0].address, code[-1].end, _PAGE),
        elf.segment(_LOAD, _READ | _WRITE, dynamic.address, dynamic.end, _PAGE),
        elf.segment(_DYNAMIC, _READ | _WRITE, dynamic.address, dynamic.end, 8),
        elf.segment(_NOTE, _READ, notes[0].address, notes[0].end, notes[0].alignment),
    ]
    return elf.write_shared_object(header, segments, sections)


def _hash_table(symbols: int) -> bytearray:
    """One bucket, whose chain runs through every symbol."""
    chain = [0, *range(symbols)]
    return bytearray(struct.pack(f"<{3 + len(chain)}I", 1, len(chain), symbols, *chain))


def _relocate(section: Section, relocations: bytearray, symbols: list[Symbol]) -> None:
    for offset, kind, index, addend in struct.iter_unpack("<QIIq", relocations):
        symbol = symbols[index]
        if symbol.section is None:
            raise TenonError(f"A kernel refers to {symbol.name}, which its object does not define.")
        if kind not in _RELATIVE:
            raise TenonError(f"A kernel needs the absolute address of {symbol.name} (relocation {kind}).")
        size, skipped = _RELATIVE[kind]
        distance = symbol.address + addend - (section.address + offset)
        bits = (distance >> skipped) % (1 << 8 * size)
        section.data[offset : offset + size] = bits.to_bytes(size, "little")
