"""Turns the driver's description of an Intel GPU into a target for the core's GPU schedules."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial

from jax_tenon import target_fields
from jax_tenon.codegen import GpuTarget
from jax_tenon_oneapi import dpas
from jax_tenon_oneapi.translation import translate

_SUBGROUP = 16
_THREADS, _OTHER_THREADS = 256, (32, 64, 128)
_HIDDEN_ARGUMENTS = 16  # room for what the driver adds
_MAX_SHARED_BYTES = 64 << 10  # a group that takes more leaves no room for a second on its core

# The translation turns these into instructions.
_PRELUDE = """
declare i32 @tenon.group()
declare i32 @tenon.thread()
declare void @tenon.barrier() convergent
declare void @tenon.device_barrier() convergent
declare i32 @tenon.shuffle(i32, i32) convergent
"""


@cache
def parse_target(description: str) -> GpuTarget:
    others = tuple(_target(description, threads) for threads in _OTHER_THREADS)
    return replace(_target(description, _THREADS), other_sizes=others)


def _target(description: str, threads: int) -> GpuTarget:
    fields = target_fields(description)
    return GpuTarget(
        prelude=_PRELUDE + dpas.PRELUDE,
        convention="spir_kernel",
        compile=partial(translate, threads=threads, subgroup=_SUBGROUP),
        subgroup=_SUBGROUP,
        shared_bytes=min(int(fields["shared"]), _MAX_SHARED_BYTES),
        units=int(fields["units"]),
        threads=threads,
        most_arguments=int(fields["argument_bytes"]) // 8 - _HIDDEN_ARGUMENTS,
        matrix_instructions=dpas.INSTRUCTIONS if fields["dpas"] == "1" else (),
        has_float64=fields["f64"] == "1",
        float_atomics=("float32", "float64"),
        # Before Xe2, and but for Ponte Vecchio, which has our DPAS, registers are half as wide.
        most_totals=32 if fields["dpas"] == "1" or int(fields["ip"].split(".")[0]) >= 20 else 16,
    )
