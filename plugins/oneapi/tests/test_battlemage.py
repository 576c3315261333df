"""Tenon's kernels under spirv-val and Intel's GPU compiler. They are compiled, and not run."""

import sys

import jax
import jax.numpy as jnp
import pytest
from gpu_compiler import compiled_kernels, run_checker
from oneapi_driver import Gpu

from jax_tenon import TenonError
from jax_tenon.compiler.compilation import compile_program
from jax_tenon_oneapi import OneapiBackend
from jax_tenon_oneapi.translation.codes import MAGIC, Code
from jax_tenon_oneapi.triton_gemm import spirv

pytestmark = pytest.mark.standin

CONSTANT_NULL = 46  # valid, but Intel's compiler aborts on one of a scalar type
SAMPLE = (
    "loops/kalman",
    "fusion/softmax",
    "fusion/message_passing",
    "fusion/nucleus_sort",
    "dense/convnet_step",
)


@pytest.fixture
def dumps(tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_DUMP_DIR", str(tmp_path))
    monkeypatch.delenv("TENON_ONEAPI_GEMM", raising=False)
    return tmp_path


def generate(function, *arguments):
    """Stops short of the stand-in's own build, which takes seconds."""
    with Gpu() as driver:
        target = driver.target
    compile_program(OneapiBackend(), jax.jit(function).lower(*arguments).as_text().encode(), target)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_the_default_product_holds_dpas_and_does_not_spill(dtype, dumps):
    for rows, depth, columns in ((4096, 4096, 4096), (1531, 1001, 767)):
        factors = jax.ShapeDtypeStruct((rows, depth), dtype), jax.ShapeDtypeStruct((depth, columns), dtype)
        generate(jnp.dot, *factors)
    kernels = compiled_kernels("--no-spills", dumps)
    assert sum(kernel["has_dpas"] for kernel in kernels) == 2


@pytest.mark.parametrize("name", SAMPLE)
def test_a_benchmarks_kernels_compile_and_do_not_spill(name, dumps):
    from programs import WORKLOADS

    function, arguments = WORKLOADS[name](1.0)
    generate(function, *arguments)
    assert compiled_kernels("--no-spills", dumps)


def test_the_check_rejects_what_either_tool_rejects(dumps):
    generate(lambda x: jnp.where(x > 0, x, 1), jax.ShapeDtypeStruct((99,), jnp.float32))
    module = spirv.read(max(dumps.glob("*-object.bin")).read_bytes())
    nulls = tuple(
        spirv.Instruction(CONSTANT_NULL, each.operands[:2])
        if each.opcode == Code.CONSTANT and not any(each.operands[2:])
        else each
        for each in module.instructions
    )
    with_nulls = spirv.write(spirv.Module(module.header, nulls))
    for content, tool in ((with_nulls, "igc_compile"), (with_nulls[:-8], "spirv-val")):
        (dumps / "bad.spv").write_bytes(content)
        checker = run_checker(dumps / "bad.spv")
        assert checker.returncode == 1
        assert f"rejected: {tool}" in checker.stderr


def test_checking_nothing_is_a_failure():
    assert "no SPIR-V module" in run_checker("--run", sys.executable, "-c", "").stderr


@pytest.mark.parametrize("tail", [b"\0", bytes(4), b"\0\0\x09\0"])
def test_a_malformed_module_is_an_error(tail):
    with pytest.raises(TenonError, match="SPIR-V"):
        spirv.read(MAGIC.to_bytes(4, "little") + bytes(16) + tail)
