"""An AMD GPU as a target for the core's GPU schedules."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial

from jax_tenon.codegen import GpuTarget, Machine, compile_object
from jax_tenon_rocm import mfma
from jax_tenon_rocm.chips import WAVE, Chip
from jax_tenon_rocm.link import link

_THREADS, _OTHER_THREADS = 256, (64, 128, 512)
_MAX_SHARED_BYTES = 64 << 10  # on gfx950 a group that takes more leaves little room for others
# With these instructions LLVM 22 rounds a product to float16 as a * b + 0, which turns -0 into 0.
_FEATURES = frozenset({"-fma-mix-insts"})

_PRELUDE = """
define internal i32 @tenon.group() alwaysinline {
  %group = call i32 @llvm.amdgcn.workgroup.id.x()
  ret i32 %group
}
define internal i32 @tenon.thread() alwaysinline {
  %thread = call i32 @llvm.amdgcn.workitem.id.x()
  ret i32 %thread
}
define internal void @tenon.barrier() alwaysinline convergent {
  fence syncscope("workgroup") release, !mmra !9000
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire, !mmra !9000
  ret void
}
define internal void @tenon.device_barrier() alwaysinline convergent {
  fence syncscope("workgroup") release
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire
  ret void
}
define internal i32 @tenon.shuffle(i32 %x, i32 %lane) alwaysinline convergent {
  %address = shl i32 %lane, 2
  %theirs = call i32 @llvm.amdgcn.ds.bpermute(i32 %address, i32 %x)
  ret i32 %theirs
}
!9000 = !{!"amdgpu-synchronize-as", !"local"}
!llvm.module.flags = !{!9001}
!9001 = !{i32 1, !"amdhsa_code_object_version", i32 500}
"""

# Otherwise every kernel would reserve registers for these, and ask HIP for 256 bytes of hidden arguments.
_UNUSED_INPUTS = (
    *("dispatch-ptr", "dispatch-id", "queue-ptr", "implicitarg-ptr", "lds-kernel-id", "flat-scratch-init"),
    *("hostcall-ptr", "heap-ptr", "default-queue", "completion-action", "multigrid-sync-arg"),
    *(f"{name}-id-{axis}" for name in ("workgroup", "workitem") for axis in "yz"),
)
_ATTRIBUTES = " ".join(
    [
        '"uniform-work-group-size"="true"',
        *(f'"amdgpu-no-{name}"' for name in _UNUSED_INPUTS),
    ]
)


def compile_kernels(chip: Chip, text: str) -> bytes:
    return link(compile_object(text, Machine("amdgcn-amd-amdhsa", chip.name, _FEATURES)))


@cache
def target_of(chip: Chip) -> GpuTarget:
    others = tuple(_target(chip, threads) for threads in _OTHER_THREADS)
    return replace(_target(chip, _THREADS), other_sizes=others)


def _target(chip: Chip, threads: int) -> GpuTarget:
    return GpuTarget(
        prelude=_PRELUDE + mfma.prelude(chip),
        convention="amdgpu_kernel",
        compile=partial(compile_kernels, chip),
        subgroup=WAVE,
        shared_bytes=min(chip.shared_bytes, _MAX_SHARED_BYTES),
        units=chip.units,
        threads=threads,
        most_totals=64,
        matrix_instructions=mfma.instructions(chip),
        attributes=f'"amdgpu-flat-work-group-size"="{threads},{threads}" {_ATTRIBUTES}',
        atomic_scope="agent",
        float_atomics=("float32", "float64"),
        inlines_all=True,
    )
