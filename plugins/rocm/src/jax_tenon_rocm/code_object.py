"""Reads what a code object says about its kernels."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgpack
from elftools.elf.elffile import ELFFile

from jax_tenon_rocm.chips import Chip

_METADATA_NOTE = 32


@dataclass(frozen=True)
class KernelFacts:
    registers: int  # vector registers and accumulators, of each thread
    shared_bytes: int  # static LDS
    private_bytes: int
    spills: int  # registers, of both kinds, that went to memory or to other registers
    argument_bytes: int
    threads: int  # the most in a group
    code_bytes: int
    arguments: tuple[Mapping[str, Any], ...]  # as the note gives them

    def misfit(self, chip: Chip, launched_shared_bytes: int = 0) -> str | None:
        """Why the chip has no room for it."""
        if self.private_bytes:
            return f"the kernel spills {self.spills} registers, to {self.private_bytes} bytes"
        needed = self.shared_bytes + launched_shared_bytes
        return f"the kernel needs {needed} bytes of LDS" if needed > chip.shared_bytes else None


def kernels(code: bytes) -> dict[str, KernelFacts]:
    elf: Any = ELFFile(io.BytesIO(code))
    sizes = {
        symbol.name: symbol["st_size"]
        for kind in ("SHT_DYNSYM", "SHT_SYMTAB")
        for table in elf.iter_sections(kind)
        for symbol in table.iter_symbols()
    }
    return {
        kernel[".name"]: KernelFacts(
            registers=kernel[".vgpr_count"],
            shared_bytes=kernel[".group_segment_fixed_size"],
            private_bytes=kernel[".private_segment_fixed_size"],
            spills=kernel.get(".vgpr_spill_count", 0) + kernel.get(".sgpr_spill_count", 0),
            argument_bytes=kernel[".kernarg_segment_size"],
            threads=kernel[".max_flat_workgroup_size"],
            code_bytes=sizes.get(kernel[".name"], 0),
            arguments=tuple(kernel.get(".args", ())),
        )
        for section in elf.iter_sections("SHT_NOTE")
        for note in section.iter_notes()
        if note["n_name"] == "AMDGPU" and note["n_type"] == _METADATA_NOTE
        for kernel in msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"]
    }


def instructions(code: bytes) -> bytes:
    elf: Any = ELFFile(io.BytesIO(code))
    return b"".join(section.data() for section in elf.iter_sections() if section.name == ".text")
