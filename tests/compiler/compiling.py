"""Compiles a JAX function for any CPU target, without running it."""

import jax

from jax_tenon.compiler.compilation import Decisions, build_program
from jax_tenon.compiler.frontend.module import read_program
from jax_tenon.compiler.targets.cpu.matmul.schedule import MatmulSchedule
from jax_tenon.executable.program import Branch, Repeat, While
from jax_tenon_cpu.generator import CpuGenerator

_AVX2 = "+sse4.1,+avx,+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"
TARGETS = {
    "baseline": "arch=x86_64;isa=baseline;features=",
    "avx2": f"arch=x86_64;isa=avx2;features={_AVX2}",
    "avx512": f"arch=x86_64;isa=avx512;features={_AVX512}",
    "avx512 on AMD": f"arch=x86_64;isa=avx512;features={_AVX512},+avx512bf16;vendor=amd",
    "neon": "arch=aarch64;isa=neon;features=+neon,+dotprod",
    "neon with i8mm": "arch=aarch64;isa=neon;features=+neon,+dotprod,+i8mm,+bf16",
}


def _compiled(function, *arguments, target="avx2", threads=2, donate=(), decisions=None):
    lowered = jax.jit(function, donate_argnums=donate, keep_unused=True).lower(*arguments)
    generator = CpuGenerator(f"{TARGETS[target]};threads={threads};l1=32768;l2=524288")
    return build_program(read_program(lowered.as_text().encode()), generator, decisions), generator


def program_of(*arguments, **options):
    return _compiled(*arguments, **options)[0]


def launched_items(*arguments, **options):
    """The program, and the loop IR's item behind each launch, by the step's identity."""
    decisions = Decisions()
    return program_of(*arguments, decisions=decisions, **options), decisions.launched


def schedules_of(*arguments, **options):
    """The `KernelSchedule` of each distinct kernel."""
    return [schedule for _, schedule in _compiled(*arguments, **options)[1].launcher.schedules]


def matmuls_of(*arguments, **options):
    stages = (x for kernel in schedules_of(*arguments, **options) for x in kernel.tiles[0].stages)
    return [schedule for _, schedule in stages if isinstance(schedule, MatmulSchedule)]


def steps_of(steps, kind):
    """Every step of that kind, those inside loops and branches too."""
    for step in steps:
        if isinstance(step, kind):
            yield step
        if isinstance(step, Repeat | While):
            yield from steps_of(step.body, kind)
        elif isinstance(step, Branch):
            yield from (inner for branch in step.branches for inner in steps_of(branch, kind))


def temporary_sizes(program):
    fixed = {x.slot for x in (*program.parameters, *program.outputs)}
    return [slot.size for i, slot in enumerate(program.slots) if i not in fixed and slot.constant is None]
