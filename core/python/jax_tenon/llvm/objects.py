"""Compiles LLVM IR to relocatable objects. The only module that imports llvmlite."""

from __future__ import annotations

from functools import cache

import llvmlite.binding as llvm

from jax_tenon.llvm.machine import Machine


@cache
def _target_machine(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for option in machine.options:
        llvm.set_option("tenon", option)
    features = ",".join(f"+{name}" for name in sorted(machine.features))
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, features, opt=2, reloc="pic", codemodel="small")


def _describe(module: llvm.ModuleRef, machine: Machine) -> None:
    module.triple = machine.triple
    module.data_layout = str(_target_machine(machine).target_data)


def compile_object(text: str, machine: Machine) -> bytes:
    target = _target_machine(machine)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        if not machine.is_gpu:
            _describe(module, machine)
        module.verify()
        if "alloca" in text or "alwaysinline" in text:
            # The builder has already shared and hoisted, so variables are all that is left.
            passes = llvm.create_new_module_pass_manager()
            if "alwaysinline" in text:
                passes.add_always_inliner_pass()
                passes.add_global_dead_code_eliminate_pass()
            passes.add_sroa_pass()
            passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(2)))
        if machine.is_gpu:  # only now, since a GPU may want variables in an address space of their own
            _describe(module, machine)
        return bytes(target.emit_object(module))
