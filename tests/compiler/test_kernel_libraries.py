"""Libraries claim products and convolutions, here with a kernel that is written out in LLVM IR."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from by_the_book import MACHINE
from jax import lax

from jax_tenon.codegen import Convolution, Declined, KernelLibrary, LibraryKernel, MatrixProduct
from jax_tenon.compiler.llvm.objects import compile_object
from jax_tenon.tools.explain.capture import capture
from jax_tenon.tools.explain.page import render
from jax_tenon.tools.explain.sources import Sources
from jax_tenon.tools.explain.summary import Summary
from jax_tenon_cpu.generator import CpuGenerator

# A task is one element of the result. Its running total lives in scratch memory.
KERNEL = """
define void @{symbol}(ptr %arguments, i64 %task, i64 %worker, ptr %stop) {{
entry:
  %all = load [4 x ptr], ptr %arguments
  %left = extractvalue [4 x ptr] %all, 0
  %right = extractvalue [4 x ptr] %all, 1
  %result = extractvalue [4 x ptr] %all, 2
  %scratch = extractvalue [4 x ptr] %all, 3
  %column = urem i64 %task, {p.columns}
  %line = udiv i64 %task, {p.columns}
  %row = urem i64 %line, {p.rows}
  %batch = udiv i64 %line, {p.rows}
  %total = getelementptr float, ptr %scratch, i64 %task
  store float 0.0, ptr %total
  br label %loop
loop:
  %k = phi i64 [0, %entry], [%next, %loop]
  %x.at = getelementptr [{left[0]} x [{left[1]} x float]], ptr %left, i64 %batch, {left[2]}, {left[3]}
  %y.at = getelementptr [{right[0]} x [{right[1]} x float]], ptr %right, i64 %batch, {right[2]}, {right[3]}
  %x = load float, ptr %x.at
  %y = load float, ptr %y.at
  %old = load float, ptr %total
  %term = fmul float %x, %y
  %new = fadd float %old, %term
  store float %new, ptr %total
  %next = add i64 %k, 1
  %more = icmp ult i64 %next, {p.depth}
  br i1 %more, label %loop, label %done
done:
  %z.at = getelementptr float, ptr %result, i64 %task
  store float %new, ptr %z.at
  ret void
}}
"""


class Plain(KernelLibrary):
    name = "plain"

    def __init__(self):
        self.offered = []

    def claim(self, pattern):
        self.offered.append(pattern)
        if not isinstance(pattern, MatrixProduct):
            return None
        p = pattern
        if {p.left_type, p.right_type, p.result_type} != {"float32"}:
            return Declined("it has only float32")
        left, right = (p.rows, p.depth, "i64 %row", "i64 %k"), (p.depth, p.columns, "i64 %k", "i64 %column")
        left, right = (
            (x[1], x[0], x[3], x[2]) if transposed else x
            for x, transposed in ((left, p.left_transposed), (right, p.right_transposed))
        )
        symbol, tasks = f"plain_{len(self.offered)}", p.batch * p.rows * p.columns
        code = compile_object(KERNEL.format(symbol=symbol, p=p, left=left, right=right), MACHINE)
        return LibraryKernel(code, symbol, (tasks, 1, 1), scratch_bytes=4 * tasks, reason="it is simple")


class Unwilling(KernelLibrary):
    name = "unwilling"

    def claim(self, pattern):
        return Declined("it takes <nothing>")


@pytest.fixture
def plain(monkeypatch):
    library = Plain()
    monkeypatch.setattr(CpuGenerator, "libraries", (Unwilling(), library))
    return library


def whole_numbers(random, shape, dtype=np.float32):
    return random.integers(-4, 5, shape).astype(dtype)


def run(function, *arguments):
    """The result, and the number of the library's launches among all."""
    compiled = jax.jit(lambda *x: function(*x)).lower(*arguments).compile()
    launches = [line for line in compiled.as_text().splitlines() if "launch" in line]
    return compiled(*arguments), sum("plain_" in line for line in launches), len(launches)


@pytest.mark.parametrize("seed", range(40))
def test_any_dimension_numbers(plain, seed):
    random = np.random.default_rng(seed)
    batch, depth, rows, columns = (list(x[: random.integers(3)]) for x in ("ab", "kl", "mn", "pq"))
    sizes = {letter: int(random.integers(1, 5)) for letter in "abklmnpq"}
    left, right = ([*map(str, random.permutation(batch + depth + free))] for free in (rows, columns))
    result = batch + [c for c in left if c in rows] + [c for c in right if c in columns]
    numbers = tuple(([*map(left.index, x)], [*map(right.index, x)]) for x in (depth, batch))
    x, y = (whole_numbers(random, [sizes[c] for c in letters]) for letters in (left, right))
    order = random.permutation(x.ndim)  # a transpose in front, which the flags may absorb
    view = [lambda v: v, lambda v: jnp.flip(v), lambda v: v.reshape(-1)[::-1].reshape(v.shape)][seed % 3]

    def product(stored, y):
        return lax.dot_general(stored.transpose(np.argsort(order)), view(y), numbers)

    got, claimed, _ = run(product, x.transpose(order).copy(), y)
    subscripts = f"{''.join(left)},{''.join(right)}->{''.join(result)}"
    np.testing.assert_array_equal(got, np.einsum(subscripts, x, np.flip(y) if seed % 3 else y), strict=True)
    assert claimed == 1


def backwards_contraction(x, y):
    return (np if isinstance(x, np.ndarray) else jnp).tensordot(x, y, ((2, 1), (2, 1)))


@pytest.mark.parametrize(
    ("function", "shapes", "pattern"),
    [
        (lambda x, y: x.T @ y, [(3, 2), (3, 4)], (1, 2, 4, 3, True, False)),
        (lambda x, y: x @ y.mT, [(5, 2, 3), (5, 4, 3)], (5, 2, 4, 3, False, True)),
        (lambda x, y: x.reshape(6, 4).T @ y.reshape(6, 5), [(2, 3, 4), (30,)], (1, 4, 5, 6, True, False)),
        (
            lambda x, y: backwards_contraction(x, y),
            [(2, 3, 4), (5, 3, 4)],
            (1, 2, 5, 12, False, True),
        ),
    ],
)
def test_nothing_is_copied_where_the_memory_fits(plain, function, shapes, pattern):
    arguments = [whole_numbers(np.random.default_rng(0), shape) for shape in shapes]
    got, claimed, launches = run(function, *arguments)
    assert plain.offered == [MatrixProduct(*pattern[:4], *["float32"] * 3, *pattern[4:])]
    assert claimed == launches == 1
    np.testing.assert_array_equal(got, function(*arguments))


def test_in_loops_and_branches_with_constant_and_repeated_operands(plain):
    x = whole_numbers(np.random.default_rng(0), (3, 3))

    def function(x, trips):
        power = lax.fori_loop(0, trips, lambda _, y: y @ x, x @ x)
        return lax.cond(trips > 1, lambda: power @ jnp.ones((3, 3)), lambda: jnp.eye(3) @ power)

    got, claimed, _ = run(function, x, 2)
    np.testing.assert_array_equal(got, np.linalg.matrix_power(x, 4) @ np.ones((3, 3)))
    assert (claimed, len(plain.offered)) == (4, 1)


def test_work_is_counted(plain):
    cost = (
        jax.jit(lambda x, y: x @ y)
        .lower(np.ones((2, 3), "f"), np.ones((3, 5), "f"))
        .compile()
        .cost_analysis()
    )
    assert plain.offered
    assert (cost["flops"], cost["bytes accessed"]) == (2 * 2 * 3 * 5, 4 * (6 + 15 + 10))


def test_what_is_declined_is_offered_once_with_its_own_types(plain):
    x = whole_numbers(np.random.default_rng(0), (4, 4), jnp.bfloat16)
    got, claimed, _ = run(lambda x: jnp.dot(x, x, preferred_element_type=jnp.float32), x)
    np.testing.assert_array_equal(got, x.astype("f") @ x.astype("f"))
    assert (claimed, plain.offered) == (0, [MatrixProduct(1, 4, 4, 4, "bfloat16", "bfloat16", "float32")])


def test_empty_arrays_are_not_offered(plain):
    for shapes in [(0, 3), (3, 2)], [(2, 0), (0, 2)]:
        assert not run(jnp.dot, *(np.ones(shape, "f") for shape in shapes))[0].any()
    padded = run(
        lambda x, k: lax.conv(x, k, (1,), [(2, 2)]), np.ones((1, 1, 0), "f"), np.ones((1, 1, 2), "f")
    )
    np.testing.assert_array_equal(padded[0], np.zeros((1, 1, 3)))
    assert not plain.offered


def test_convolutions_are_described_with_channels_last(plain):
    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, (2,), [(1, -1)], (1,), (3,), batch_group_count=2)

    got, claimed, _ = run(convolve, np.ones((6, 5, 9), "f"), np.ones((4, 5, 2), "f"))
    shapes = (3, 9, 10), (2, 5, 4), (3, 3, 4)
    assert plain.offered == [Convolution(*shapes, *["float32"] * 3, (2,), ((1, -1),), (1,), (3,), 2)]
    assert (claimed, got.sum()) == (0, math.prod((3, 4, 5)) * (1 + 2 + 2))


def test_one_symbol_cannot_stand_for_two_kernels(plain, monkeypatch):
    monkeypatch.setattr(plain, "claim", lambda pattern: replace(Plain.claim(plain, pattern), symbol="same"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="plain gave other code for a symbol in use: same"):
        run(lambda x: x @ x.T @ x, np.ones((2, 3), "f"))


def test_explain_says_who_took_what_and_why(plain, monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")  # so that what `capture` sets is undone
    with capture() as programs:
        run(lambda x, y: (x @ x.T, y @ y), np.ones((2, 3), "f"), np.ones((2, 2), "i"))
    page = render(["x.py"], [Summary(*pair, Sources()) for pair in programs.items()], None, [])
    for text in (
        "float32[2, 3] @ float32[2, 3].mT -&gt; float32",
        "<b>unwilling</b> declined: it takes &lt;nothing&gt;</p><p><b>plain</b> was chosen: it is simple",
        "<b>plain</b> declined: it has only float32</p><p>Tenon generated the kernel.",
        "a kernel from the library plain",
    ):
        assert text in page
