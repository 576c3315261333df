"""Compiles LLVM IR to relocatable objects. The only module that imports llvmlite."""

from __future__ import annotations

from functools import cache

import llvmlite.binding as llvm

from jax_tenon.llvm.machine import Machine


@cache
def _target_machine(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{name}" for name in sorted(machine.features))
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, features, opt=2, reloc="pic", codemodel="small")


def compile_object(text: str, machine: Machine) -> bytes:
    target = _target_machine(machine)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = machine.triple
        module.data_layout = str(target.target_data)
        module.verify()
        if "alloca" in text:
            # The builder has already shared and hoisted, so variables are all that is left.
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(2)))
        return bytes(target.emit_object(module))
