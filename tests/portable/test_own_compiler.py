"""Kernels from a backend's own compiler, launched as its driver would."""

import ctypes
import dataclasses
import itertools
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from own_compilers import target_of

from jax_tenon import TenonError
from jax_tenon.codegen import (
    CompilerCommand,
    GpuCodeGenerator,
    GpuTarget,
    KernelLibrary,
    LibraryKernel,
    PortableCodeGenerator,
    PortableTarget,
)
from jax_tenon.compiler.compilation import build_program
from jax_tenon.compiler.frontend.module import read_program
from jax_tenon.executable.program import Launch

with_clang = pytest.mark.slow  # only CI is sure to have it
each_language = pytest.mark.parametrize("name", ["unoptimised", pytest.param("llvm", marks=with_clang)])


def cc(*options):
    return CompilerCommand("cc", *options, "-fPIC", "-shared", "{source}.c", "-o", "{object}", "-lm")


def program_of(generator, function, *arguments):
    with jax.enable_x64():
        lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    return build_program(read_program(lowered.as_text().encode()), generator)


@pytest.fixture
def run(tmp_path):
    """Runs the cores last to first, with no `stop` unless one is given."""
    numbers = itertools.count()

    def load(code):
        (path := tmp_path / f"{next(numbers)}.so").write_bytes(code)
        return ctypes.CDLL(str(path))

    def run(target, function, *arguments, libraries=(), stop=None):
        program = program_of(PortableCodeGenerator(target, libraries), function, *arguments)
        objects = list(map(load, program.objects))
        memory = [ctypes.create_string_buffer(x.constant or b"\xa5" * x.size, x.size) for x in program.slots]
        for parameter, x in zip(program.parameters, arguments, strict=True):
            memory[parameter.slot].raw = x.tobytes()
        for step in program.steps:
            assert isinstance(step, Launch)
            assert step.grid[0] <= target.cores
            (kernel,) = (x[step.kernel] for x in objects if hasattr(x, step.kernel))
            table = (ctypes.c_void_p * len(step.arguments))(
                *(ctypes.addressof(memory[i]) for i in step.arguments)
            )
            for core in reversed(range(step.grid[0])):
                kernel(table, ctypes.c_uint32(core), stop)
        run.cores = max(step.grid[0] for step in program.steps)
        return [np.frombuffer(memory[x.slot], x.type.element).reshape(x.type.shape) for x in program.outputs]

    return run


def any_bits(dtype, count, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize), dtype)


def assert_equal(results, expected):
    for x, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(x, wanted)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64], ids=lambda x: x.__name__)
def test_no_operand_makes_the_c_undefined(run, capfd, dtype):
    def function(a, b, x):
        binary = lax.add, lax.mul, lax.div, lax.rem, lax.max, lax.shift_left, lax.shift_right_arithmetic
        return [*(f(a, b) for f in binary), -a, lax.clz(a), lax.population_count(a), x.astype(dtype)]

    info = np.iinfo(dtype)
    edges = np.array([info.min, info.max, 0, 1, -1, -7, info.bits - 1, info.bits, 200]).astype(dtype)
    a, b = (np.append(x, any_bits(dtype, 50, i)) for i, x in enumerate(np.meshgrid(edges, edges)))
    x = np.array(
        [np.nan, np.inf, -np.inf, info.min, info.max, info.max + 1.0, -0.9, -1, 1e30, 3.7], np.float32
    )
    checked = cc("-std=c11", "-pedantic-errors", "-fsanitize=undefined,float-cast-overflow")
    results = run(PortableTarget("c", checked), function, a, b, x)
    assert capfd.readouterr().err == ""
    with jax.enable_x64():
        assert_equal(results, jax.jit(function)(a, b, x))


@pytest.mark.parametrize("fma", [False, True])
def test_math_is_accurate_and_the_same_at_every_level_of_optimisation(run, fma):
    def function(x, xp=jnp):
        return xp.sin(x), xp.exp(x), xp.log(abs(x)), xp.floor(x), xp.rint(x), xp.fmod(x, 3.0), xp.sqrt(abs(x))

    x = np.append(any_bits(np.float32, 500), np.random.default_rng(1).normal(0, 9, 500).astype(np.float32))
    x = x[~(abs(x) < np.finfo(np.float32).tiny)]
    plain, optimised = (
        run(PortableTarget("c", cc("-std=c11", *options), fma=fma), function, x)
        for options in (["-O0"], ["-O3", "-march=native"])
    )
    assert_equal(plain, optimised)
    with np.errstate(all="ignore"):
        for result, exact in zip(plain, function(x.astype(np.float64), np), strict=True):
            np.testing.assert_allclose(result, exact.astype(np.float32), rtol=3e-7, atol=2e-38)


@each_language
def test_half_floats_need_no_such_type(run, name):
    halves, x = np.arange(1 << 16).astype(np.uint16).view(np.float16), any_bits(np.float32, 5000)
    target, sources = target_of(name), []
    watched = dataclasses.replace(target, compile=lambda text: sources.append(text) or target.compile(text))
    results = run(watched, lambda h, x: (h.astype(np.float32), x.astype(np.float16)), halves, x)
    with np.errstate(all="ignore"):
        assert_equal(results, [halves.astype(np.float32), x.astype(np.float16)])
    assert not re.search(r"half|_Float16|splat|tune-cpu", sources[0])


@each_language
def test_sorts_need_nothing_from_the_driver(run, name):
    x = np.random.default_rng(2).integers(-40, 40, (60, 777))
    results = run(
        target_of(name), lambda x: (jnp.sort(x), jnp.argsort(x), *lax.top_k(x.astype("float32"), 5)), x
    )
    best = np.argsort(-x, kind="stable")[:, :5]
    assert_equal(results, [np.sort(x), np.argsort(x, kind="stable"), np.take_along_axis(x, best, 1), best])
    assert run.cores > 1


@each_language
def test_cores_share_a_product(run, name):
    a, b = (np.random.default_rng(n).integers(-4, 4, (n, 130)).astype(np.float32) for n in (203, 171))
    assert_equal(run(target_of(name), lambda a, b: jnp.maximum(a @ b.T, 0), a, b), [np.maximum(a @ b.T, 0)])
    assert run.cores > 1


@each_language
def test_a_loop_heeds_stop_and_does_without_it(run, name):
    def count(limit):
        return lax.while_loop(lambda i: i < limit, lambda i: i + 3, np.int32(0))

    assert run(target_of(name), count, np.int32(100)) == [102]
    assert run(target_of(name), count, np.int32(100), stop=ctypes.byref(ctypes.c_int32(1))) == [0]


def test_a_library_kernel_runs_between_generated_ones(run):
    source = """
        #include <stdint.h>
        void marked(void* const* arguments, uint32_t core, const volatile int32_t* stop) {
          ((float*)arguments[2])[core] = ((float*)arguments[0])[core] + 1000;
        }"""

    class Marking(KernelLibrary):
        name = "marking"

        def claim(self, pattern):
            return LibraryKernel(cc()(source), "marked", grid=(4, 1, 1))

    x = np.arange(4, dtype=np.float32).reshape(2, 2)
    target = PortableTarget("c", cc("-std=c11"), cores=4)
    assert_equal(run(target, lambda x: -((x + 1) @ x), x, libraries=[Marking()]), [-x - 1001])


def test_a_program_with_no_kernel_needs_no_compiler():
    target = PortableTarget("c", CompilerCommand("false", "{source}", "{object}"))
    assert program_of(PortableCodeGenerator(target), lambda x: x, np.ones(9)).objects == ()


@pytest.mark.parametrize("option", ["-ffast-math", "-ffinite-math-only"])
def test_options_that_change_results_are_refused(option):
    with pytest.raises(TenonError, match=f"do not compile them with {option}"):
        program_of(PortableCodeGenerator(PortableTarget("c", cc("-std=c11", option))), jnp.exp, np.ones(9))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            "print('out'); sys.exit('no such register')",
            r"failed with status 1: .*\n(?s:.*)no such register\n",
        ),
        ("os.kill(os.getpid(), 9)", "ended by signal 9"),
        ("print('all is well')", r"wrote nothing to \{object\}.bin: .*\nall is well"),
        ("os.write(1, b'\\xff' + b'x' * 9000 + b'last'); sys.exit(2)", r"\[5005 more characters\]\nx+last"),
    ],
)
def test_a_failing_compiler_is_quoted(script, message):
    with pytest.raises(TenonError, match=message):
        CompilerCommand(sys.executable, "-Sc", f"import os, sys; {script}", "{source}", "{object}.bin")("")


def test_a_command_names_its_files_in_any_way():
    command = CompilerCommand("dd", "if={source}.c", "of={object}.o")
    assert command("text") == b"text"
    assert command.version().startswith("dd 'if={source}.c' 'of={object}.o'\ndd ")


def test_a_bad_command_is_explained(tmp_path):
    with pytest.raises(TenonError, match=r"must name \{object\}"):
        CompilerCommand("cc", "{source}.c")
    with pytest.raises(TenonError, match=r"cannot run the backend's compiler, .*absent: No such file"):
        CompilerCommand(tmp_path / "absent", "{source}", "{object}")("")
    with pytest.raises(TenonError, match="must return bytes, not str"):
        program_of(PortableCodeGenerator(PortableTarget("c", str)), jnp.exp, np.ones(9))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("language", "C"),
        ("compile", "cc"),
        ("cores", 0),
        ("cores", "4"),
        ("vector_bytes", 12),
        ("l2_bytes", 1),
    ],
)
def test_a_bad_target_is_explained(field, value):
    with pytest.raises(TenonError, match=f"PortableTarget.{field} must be .*, not {value!r}"):
        PortableTarget(**{"language": "c", "compile": str.encode, field: value})


@with_clang
def test_an_older_llvm_compiles_the_kernels_of_a_gpu():
    """They are only compiled. The chip's five functions are left for its linker."""
    prelude = """
        declare i32 @tenon.group()
        declare i32 @tenon.thread()
        declare void @tenon.barrier() convergent
        declare void @tenon.device_barrier() convergent
        declare i32 @tenon.shuffle(i32, i32) convergent
        """
    compile = CompilerCommand(
        "clang-19", "--target=nvptx64", "-march=sm_80", "-O1", "-S", "{source}.ll", "-o", "{object}"
    )
    target = GpuTarget(prelude, "ptx_kernel", compile, subgroup=32, shared_bytes=48 << 10, units=8)

    def function(x, at):
        y = jax.nn.softmax(jnp.sin(x) @ x.T)
        return jnp.sort(y), jnp.cumsum(y, 1).astype("float16"), x.at[at].add(1), lax.clz(at), jnp.argmax(x, 0)

    program = program_of(GpuCodeGenerator(target), function, np.ones((256, 64), "f"), np.ones(999, "i"))
    entries = set(re.findall(r"\.entry (\w+)", b"".join(program.objects).decode()))
    assert entries == {step.kernel for step in program.steps if isinstance(step, Launch)}
    assert len(entries) > 3
