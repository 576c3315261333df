"""LLVM's SPIR-V generator keeps state between modules, and ends its process on what it cannot compile."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from jax_tenon import TenonError
from jax_tenon.isolation import call_in_isolation
from jax_tenon.llvm.machine import Machine
from jax_tenon.llvm.objects import compile_object

SPIRV = Machine("spirv64v1.2-unknown-unknown", "", frozenset())


def kernels(count, blocks, type="i32"):
    steps = "".join(
        f"b{n}:\n%x{n} = load volatile {type}, ptr addrspace(1) %p\n%c{n} = icmp eq {type} %x{n}, {n}\n"
        f"br i1 %c{n}, label %b{n + 1}, label %b{blocks}\n"
        for n in range(blocks)
    )
    body = f"(ptr addrspace(1) %p) {{\n{steps}b{blocks}:\nret void\n}}\n"
    return "".join(f"define spir_kernel void @k{n}{body}" for n in range(count))


def test_a_module_does_not_depend_on_those_before_it():
    texts = [kernels(count, blocks) for count, blocks in ((12, 3), (5, 9), (9, 5))]
    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(lambda text: compile_object(text, SPIRV), texts * 8))
    assert objects == objects[:3] * 8


def test_a_fatal_error_in_llvm_is_an_exception():
    with pytest.raises(TenonError, match=r"LLVM could not make SPIR-V.*LLVM ERROR"):
        compile_object(kernels(1, 1, "i128"), SPIRV)
    assert compile_object(kernels(1, 1), SPIRV)


def test_each_call_has_a_new_process_even_after_its_parent_is_lost():
    assert call_in_isolation(os.getpid) != call_in_isolation(os.getpid)
    server = call_in_isolation(os.getppid)
    os.kill(server, signal.SIGKILL)
    os.waitid(os.P_PID, server, os.WEXITED | os.WNOWAIT)
    assert call_in_isolation(os.getppid) != server
