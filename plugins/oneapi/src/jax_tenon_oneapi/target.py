"""Turns the driver's description of an Intel GPU into a target for the core's GPU schedules."""

from __future__ import annotations

from functools import cache

from jax_tenon.codegen import GpuTarget, Machine
from jax_tenon_oneapi import dpas
from jax_tenon_oneapi.spirv import mend

_SUBGROUP = 16
_THREADS = 256
_MOST_SHARED_BYTES = 64 << 10  # a group that takes more leaves no room for a second on its core
# The driver optimises, and above level 0 LLVM 22 writes instructions whose operands differ in width.
_MACHINE = Machine(
    "spirv64v1.2-unknown-unknown", "", frozenset(), level=0, options=("--spirv-ext=+SPV_INTEL_subgroups",)
)

_PRELUDE = """
declare spir_func i64 @_Z12get_group_idj(i32)
declare spir_func i64 @_Z12get_local_idj(i32)
declare spir_func void @_Z7barrierj(i32) convergent
declare spir_func i32 @_Z23intel_sub_group_shuffleij(i32, i32) convergent

define internal i32 @tenon.group() alwaysinline {
  %wide = call spir_func i64 @_Z12get_group_idj(i32 0)
  %number = trunc i64 %wide to i32
  ret i32 %number
}
define internal i32 @tenon.thread() alwaysinline {
  %wide = call spir_func i64 @_Z12get_local_idj(i32 0)
  %number = trunc i64 %wide to i32
  ret i32 %number
}
define internal void @tenon.barrier() alwaysinline {
  call spir_func void @_Z7barrierj(i32 1)
  ret void
}
define internal void @tenon.device_barrier() alwaysinline {
  call spir_func void @_Z7barrierj(i32 3)
  ret void
}
define internal i32 @tenon.shuffle(i32 %x, i32 %lane) alwaysinline {
  %other = call spir_func i32 @_Z23intel_sub_group_shuffleij(i32 %x, i32 %lane)
  ret i32 %other
}
"""


@cache
def parse_target(description: str) -> GpuTarget:
    fields = dict(pair.split("=", 1) for pair in description.split(";"))
    return GpuTarget(
        _MACHINE,
        _PRELUDE + dpas.PRELUDE,
        convention="spir_kernel",
        attributes=f"!intel_reqd_sub_group_size !{{i32 {_SUBGROUP}}}"
        f" !reqd_work_group_size !{{i32 {_THREADS}, i32 1, i32 1}}",
        subgroup=_SUBGROUP,
        shared_bytes=min(int(fields["shared"]), _MOST_SHARED_BYTES),
        units=int(fields["units"]),
        threads=_THREADS,
        matrix_instructions=dpas.INSTRUCTIONS if fields["dpas"] == "1" else (),
        link=mend,
    )
