"""Compiles LLVM IR to relocatable objects. The only module that imports llvmlite."""

from __future__ import annotations

from functools import cache

import llvmlite.binding as llvm

from jax_tenon.errors import TenonError
from jax_tenon.isolation import call_in_isolation
from jax_tenon.llvm.machine import Machine


@cache
def _target_machine(machine: Machine) -> llvm.TargetMachine:
    _prepare(machine)
    features = ",".join(f"+{name}" for name in sorted(machine.features))
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(
        machine.cpu, features, opt=machine.level, reloc="pic", codemodel="small"
    )


@cache
def _prepare(machine: Machine) -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for option in machine.options:
        llvm.set_option("tenon", option)


def compile_object(text: str, machine: Machine) -> bytes:
    if not machine.triple.startswith("spirv"):
        return _compile(text, machine)
    # LLVM's SPIR-V generator remembers labels by their function's address, for the life of the process.
    # A later module whose function lands on the same address gets those labels, and wrong branches.
    try:
        return call_in_isolation(_compile, text, machine)
    except TenonError as error:
        raise TenonError(f"LLVM could not make SPIR-V: {error}") from None


def _compile(text: str, machine: Machine) -> bytes:
    target = _target_machine(machine)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.verify()
        layout = str(target.target_data)
        if not machine.is_gpu:  # a GPU may want variables in an address space of their own
            module.triple, module.data_layout = machine.triple, layout
        if "alloca" in text or "alwaysinline" in text:
            # The builder has already shared and hoisted, so variables are all that is left.
            passes = llvm.create_new_module_pass_manager()
            if "alwaysinline" in text:
                passes.add_always_inliner_pass()
                passes.add_global_dead_code_eliminate_pass()
            passes.add_sroa_pass()
            passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(2)))
        module.triple, module.data_layout = machine.triple, layout
        return bytes(target.emit_object(module))
