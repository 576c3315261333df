"""Real objects from LLVM, loaded and run on the host and on an emulated AArch64 CPU."""

import random
from pathlib import Path
from types import SimpleNamespace

import cpu_aarch64
import ml_dtypes
import numpy as np
import pytest
from cpu_driver import Cpu, compile_object, kernel

from jax_tenon.runtime.driver import DriverError


@pytest.fixture(scope="module")
def driver():
    return Cpu()


@pytest.fixture(params=["host", pytest.param("aarch64", marks=pytest.mark.slow)])
def cpu(request, driver):
    """Compiles for the baseline, where LLVM needs the most runtime calls."""
    arch, run = (
        (driver.facts["arch"], driver.call) if request.param == "host" else ("aarch64", cpu_aarch64.run)
    )
    return SimpleNamespace(
        run=lambda texts, *rest, **options: run(
            [compile_object(t, arch) for t in texts], "k", *rest, **options
        )
    )


def elementwise(cpu, source, result, operation, x, dtype):
    body = f"""
        %from = getelementptr {source}, ptr %in, i64 %task
        %x = load {source}, ptr %from
        %y = {operation}
        %to = getelementptr {result}, ptr %out, i64 %task
        store {result} %y, ptr %to"""
    arrays = [x, np.zeros(len(x), dtype)]
    return cpu.run([kernel("k", ["in", "out"], body)], arrays, tasks=len(x), workers=2)[1]


# Constants of each width, data, zeroed data, pointers in data, a jump table, a call and a tail call.
CALLER = (
    """
    @shared = external global i64
    @zeroed = internal global [4096 x i64] zeroinitializer
    @byte = internal global i8 1
    @short = internal global i16 20
    @word = internal global i32 300
    @table = internal constant [2 x ptr] [ptr @pick, ptr @twice]
    declare i64 @twice(i64)
    define internal i64 @pick(i64 %x) noinline {
      switch i64 %x, label %other ["""
    + " ".join(f"i64 {i}, label %case{i}" for i in range(20))
    + "]\n"
    + "".join(f"case{i}: %r{i} = tail call i64 @twice(i64 {i * i})\nret i64 %r{i}\n" for i in range(20))
    + "other: ret i64 -1 }\n"
    + kernel(
        "k",
        ["out", "vector"],
        """
        %parity = and i64 %task, 1
        %entry = getelementptr ptr, ptr @table, i64 %parity
        %function = load ptr, ptr %entry
        %called = call i64 %function(i64 %task)
        %shared = load i64, ptr @shared
        %somewhere = getelementptr i64, ptr @zeroed, i64 %task
        %zero = load i64, ptr %somewhere
        store i64 7, ptr %somewhere
        %b = load i8, ptr @byte
        %s = load i16, ptr @short
        %w = load i32, ptr @word
        %b64 = zext i8 %b to i64
        %s64 = zext i16 %s to i64
        %w64 = zext i32 %w to i64
        %sum1 = add i64 %called, %shared
        %sum2 = add i64 %sum1, %zero
        %sum3 = add i64 %sum2, %b64
        %sum4 = add i64 %sum3, %s64
        %sum5 = add i64 %sum4, %w64
        %to = getelementptr i64, ptr %out, i64 %task
        store i64 %sum5, ptr %to
        %v = load <4 x float>, ptr %vector
        %moved = fadd <4 x float> %v, <float 1.0, float 2.0, float 3.0, float 5.0>
        store <4 x float> %moved, ptr %vector""",
    )
)


def callee(factor, shared):
    return f"""
        @shared = global i64 {shared}
        define i64 @twice(i64 %x) {{
          %y = mul i64 %x, {factor}
          ret i64 %y
        }}"""


def test_objects_link_and_the_first_definition_wins(cpu):
    texts = [callee(2, 4000), CALLER, callee(3, 9000)]
    out, vector = cpu.run(texts, [np.zeros(20, np.int64), np.zeros(4, np.float32)], tasks=20)
    assert out.tolist() == [4321 + 2 * (i if i % 2 else i * i) for i in range(20)]
    assert vector.tolist() == [20, 40, 60, 100]


def test_undefined_names_are_reported(cpu):
    with pytest.raises(DriverError, match=r"undefined symbol '(twice|shared)'"):
        cpu.run([CALLER], [])
    with pytest.raises(DriverError, match="no kernel named 'k'"):
        cpu.run(["@k = global i64 0"], [])


LIBM = {
    "call {t} @llvm.floor({t} %x)": np.floor,
    "call {t} @llvm.ceil({t} %x)": np.ceil,
    "call {t} @llvm.trunc({t} %x)": np.trunc,
    "call {t} @llvm.rint({t} %x)": np.rint,
    "call {t} @llvm.nearbyint({t} %x)": np.rint,
    "call {t} @llvm.roundeven({t} %x)": np.rint,
    "call {t} @llvm.round({t} %x)": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "call {t} @llvm.minnum({t} %x, {t} 1.0)": lambda x: np.fmin(x, 1),
    "call {t} @llvm.fma({t} %x, {t} %x, {t} 1.0)": lambda x: x * x + 1,
    "frem {t} %x, 1.5": lambda x: np.fmod(x, 1.5),
}


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_libm_calls(cpu, name, dtype):
    x = np.arange(-20, 20, dtype=dtype) / 4
    for operation, reference in LIBM.items():
        got = elementwise(cpu, name, name, operation.format(t=name), x, dtype)
        np.testing.assert_array_equal(got, reference(x), operation)


@pytest.mark.parametrize(("name", "dtype"), [("half", np.float16), ("bfloat", ml_dtypes.bfloat16)])
@pytest.mark.parametrize(("wide_name", "wide"), [("float", np.float32), ("double", np.float64)])
def test_sixteen_bit_floats_convert(cpu, name, dtype, wide_name, wide):
    with np.errstate(all="ignore"):
        narrow = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        narrow = narrow[~(np.abs(narrow.astype(np.float32)) < 2.0**-126)]  # kernels flush those
        exact = narrow.astype(wide)
        ties = exact[:-1] / 2 + exact[1:] / 2
        x = np.concatenate([exact, ties, ties * 1.0001, ties * 0.9999]).astype(np.float32).astype(wide)
        expected = x.astype(dtype).astype(wide)
    widened = elementwise(cpu, name, wide_name, f"fpext {name} %x to {wide_name}", narrow, wide)
    np.testing.assert_array_equal(widened, exact)
    narrowed = elementwise(cpu, wide_name, name, f"fptrunc {wide_name} %x to {name}", x, dtype)
    np.testing.assert_array_equal(narrowed.astype(wide), expected)


def test_kernels_flush_subnormals_and_the_caller_does_not(cpu):
    x = np.tile(np.float32([1e-40, 1.5e-38, 1]), 1000)
    assert (
        elementwise(cpu, "float", "float", "fmul float %x, 0.5", x, np.float32).tolist() == [0, 0, 0.5] * 1000
    )
    assert (x * np.float32(0.5)).all()


@pytest.mark.parametrize("bits", [32, 64])
def test_kernels_call_the_sorts(cpu, bits):
    n, k = 5000, 30
    keys = (
        np.random.default_rng(0)
        .integers(0, 1 << bits, 900, dtype=f"u{bits // 8}")
        .take(range(n), mode="wrap")
    )
    declarations = f"""
        declare void @tenon_cpu_argsort_u{bits}(ptr, ptr, i64, ptr)
        declare void @tenon_cpu_sort_u{bits}(ptr, ptr, i64, ptr)
        declare void @tenon_cpu_smallest_u{bits}(ptr, ptr, i64, i64, ptr)
        """
    body = f"""
        call void @tenon_cpu_argsort_u{bits}(ptr %keys, ptr %order, i64 {n}, ptr %scratch)
        call void @tenon_cpu_smallest_u{bits}(ptr %keys, ptr %least, i64 {n}, i64 {k}, ptr %scratch)
        call void @tenon_cpu_sort_u{bits}(ptr %keys, ptr %keys, i64 {n}, ptr %scratch)"""
    text = declarations + kernel("k", ["keys", "order", "least", "scratch"], body)
    scratch = np.zeros(2 * n * (bits // 8 + 4) + 65536, np.uint8)
    ordered, order, least, _ = cpu.run([text], [keys, np.zeros(n, np.int32), np.zeros(k, np.int32), scratch])
    np.testing.assert_array_equal(ordered, np.sort(keys))
    np.testing.assert_array_equal(order, np.argsort(keys, stable=True))
    np.testing.assert_array_equal(least, order[:k])


def test_an_object_for_another_machine_is_refused(driver):
    other = "aarch64" if driver.facts["arch"] == "x86_64" else "x86_64"
    with pytest.raises(DriverError, match="another architecture"):
        driver.load(compile_object(kernel("k", [], ""), other))
    with pytest.raises(DriverError, match="not an ELF file"):
        driver.load(b"hello")


def test_damaged_objects_load_or_are_refused(driver):
    whole, helper = (compile_object(text, driver.facts["arch"]) for text in (CALLER, callee(2, 0)))
    rng = random.Random(0)
    refusals = []
    for _ in range(3000):
        damaged = bytearray(whole)
        for _ in range(3):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            driver.unload(driver.load(bytes(damaged), helper))
        except DriverError as error:
            refusals.append(f"{error.status_name}: {error}")
    assert len(refusals) > 500
    assert all(message.startswith("TENON_INVALID_ARGUMENT: Cannot load") for message in refusals)


def test_many_modules_take_few_mappings_and_none_is_writable_code(driver):
    def mappings():
        return [line.split()[1] for line in Path("/proc/self/maps").read_text().splitlines()]

    objects = [compile_object(text, driver.facts["arch"]) for text in (CALLER, callee(2, 4000))]
    before = mappings()
    modules = [driver.load(*objects) for _ in range(20_000)]
    for module in modules[::2]:
        driver.unload(module)
    after = mappings()
    assert len(after) < len(before) + 1000
    assert after.count("rwxp") <= before.count("rwxp")
    for module in modules[1::2]:
        out = np.zeros(2, np.int64)
        driver.start(module, "k", [out, np.zeros(4, np.float32)], tasks=2)
        assert out.tolist() == [4321, 4323]
        driver.unload(module)
