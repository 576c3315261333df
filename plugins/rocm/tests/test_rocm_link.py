"""Tenon's linker, held to what `ld.lld -shared` makes of the same object."""

import io
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from elftools.elf.elffile import ELFFile

from jax_tenon import TenonError
from jax_tenon.codegen import Machine, compile_object
from jax_tenon.compiler.compilation import compile_program
from jax_tenon_rocm import RocmBackend, code_object, target
from jax_tenon_rocm.chips import MI300X, MI355X
from jax_tenon_rocm.link import link

LOOKUP = """
@table = {table}
define amdgpu_kernel void @look(ptr addrspace(1) %x) {{
  %i = load i32, ptr addrspace(1) %x
  %at = getelementptr i32, ptr addrspace({space}) @table, i32 %i
  %found = load i32, ptr addrspace({space}) %at
  store i32 %found, ptr addrspace(1) %x
  ret void
}}"""
CONSTANT_TABLE = "internal addrspace(4) constant [4 x i32] [i32 3, i32 1, i32 4, i32 159]"


def lookup(table=CONSTANT_TABLE, space=4, chip=MI355X):
    machine = Machine("amdgcn-amd-amdhsa", chip.name, frozenset())
    return compile_object(LOOKUP.format(table=table, space=space), machine)


def as_loaded(code):
    """What a loader and the GPU see, with every address replaced by what lies there."""
    elf = ELFFile(io.BytesIO(code))
    loads = list(elf.iter_segments("PT_LOAD"))
    assert all((s["p_vaddr"] - s["p_offset"]) % s["p_align"] == 0 for s in loads)

    def read(address, size):
        [segment] = [s for s in loads if s["p_vaddr"] <= address < s["p_vaddr"] + s["p_filesz"]]
        return segment["p_flags"], segment.data()[address - segment["p_vaddr"] :][:size]

    def instructions(address, size):
        flags, text = read(address, size)

        def pointee(match):  # s_getpc_b64, and then the two halves of a distance
            distance = int.from_bytes(match[1] + match[2], "little", signed=True)
            return repr(read(address + match.start() + 4 + distance, 16)).encode()

        pattern = rb"\x00\x1c.\xbe.\xff.\x80(.{4}).\xff.\x82(.{4})"
        return flags, address % 256, re.sub(pattern, pointee, text, flags=re.DOTALL)

    [dynamic] = elf.iter_segments("PT_DYNAMIC")
    symbols = {symbol.name: symbol.entry for symbol in dynamic.iter_symbols() if symbol.name}
    seen = {"header": [elf[field] for field in ("e_ident", "e_type", "e_machine", "e_flags")]}
    seen["notes"] = [segment.data() for segment in elf.iter_segments("PT_NOTE")]
    for name, facts in code_object.kernels(code).items():
        entry = symbols[f"{name}.kd"]
        assert (
            elf.get_section_by_name(".symtab").get_symbol_by_name(f"{name}.kd")[0]["st_value"]
            == entry.st_value
        )
        flags, descriptor = read(entry.st_value, entry.st_size)
        start = entry.st_value + int.from_bytes(descriptor[16:24], "little", signed=True)
        assert start == symbols[name].st_value
        seen[name] = (entry.st_info, entry.st_value % 64, flags, descriptor[:16], descriptor[24:])
        seen[f"code of {name}"] = instructions(start, facts.code_bytes)
    return seen


@pytest.mark.standin
@pytest.mark.parametrize("chip", [MI300X, MI355X], ids=lambda chip: chip.name)
def test_it_loads_as_llds_does(chip, tmp_path, monkeypatch):
    objects = [lookup(chip=chip)]
    monkeypatch.setattr(target, "link", lambda relocatable: objects.append(relocatable) or link(relocatable))
    program = jax.jit(lambda x: jnp.sort(jnp.sin(x @ x.T).cumsum(0))).lower(jnp.ones((70, 50)))
    compile_program(RocmBackend(), program.as_text().encode(), chip.target)
    assert len(objects) > 1
    install = [Path(__file__).parents[3] / "tools/env/conda-package", "lld=22"]
    lld = subprocess.check_output(install, text=True).strip() + "/bin/ld.lld"
    for relocatable in objects:
        (tmp_path / "in.o").write_bytes(relocatable)
        subprocess.run([lld, "-shared", "in.o", "-o", "out.co"], cwd=tmp_path, check=True)
        assert as_loaded(link(relocatable)) == as_loaded((tmp_path / "out.co").read_bytes())


def test_code_finds_its_constants():
    assert rb"\x04\x00\x00\x00\x9f" in as_loaded(link(lookup()))["code of look"][2]


@pytest.mark.parametrize(
    ("table", "space", "cause"),
    [
        ("external addrspace(4) constant [4 x i32]", 4, "refers to table"),
        ("internal addrspace(1) global [4 x i32] [i32 1, i32 2, i32 3, i32 4]", 1, "global variables"),
    ],
)
def test_an_object_that_is_not_self_contained_is_refused(table, space, cause):
    with pytest.raises(TenonError, match=cause):
        link(lookup(table, space))


@pytest.mark.parametrize("content", [b"", b"\x7fELF", bytes(100)])
def test_what_is_not_an_object_is_refused(content):
    with pytest.raises(TenonError, match="not a relocatable object"):
        link(content)
