"""Attention is found however it is spelled, and nothing else is taken for it."""

import math
import platform
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_tenon.codegen import Attention, Declined, KernelLibrary, LibraryKernel, Machine
from jax_tenon.compiler.llvm.objects import compile_object
from jax_tenon_cpu.generator import CpuGenerator

# A task is one element of the result. The scores are small, so no maximum is taken off.
KERNEL = """
define void @{symbol}(ptr %arguments, i64 %task, i64 %worker, ptr %stop) {{
entry:
  %all = load [4 x ptr], ptr %arguments
  %queries = extractvalue [4 x ptr] %all, 0
  %keys = extractvalue [4 x ptr] %all, 1
  %values = extractvalue [4 x ptr] %all, 2
  %result = extractvalue [4 x ptr] %all, 3
  %column = urem i64 %task, {p.width}
  %row = udiv i64 %task, {p.width}
  %head = urem i64 %row, {p.heads}
  %key.head = udiv i64 %head, {group}
  %line = udiv i64 %row, {p.heads}
  %i = urem i64 %line, {p.queries}
  %batch = udiv i64 %line, {p.queries}
  %reach = add i64 %i, {offset}
  %last = call i64 @llvm.umin.i64(i64 %reach, i64 {last})
  %q.at = getelementptr [{p.width} x float], ptr %queries, i64 %row
  %q = load <{p.width} x float>, ptr %q.at, align 4
  br label %loop
loop:
  %j = phi i64 [0, %entry], [%next, %loop]
  %sum = phi float [0.0, %entry], [%new.sum, %loop]
  %total = phi float [0.0, %entry], [%new.total, %loop]
  %k.at = getelementptr {array}, ptr %keys, i64 %batch, i64 %j, i64 %key.head
  %v.at = getelementptr {array}, ptr %values, i64 %batch, i64 %j, i64 %key.head, i64 %column
  %k = load <{p.width} x float>, ptr %k.at, align 4
  %v = load float, ptr %v.at
  %terms = fmul <{p.width} x float> %q, %k
  %dot = call float @llvm.vector.reduce.fadd.v{p.width}f32(float 0.0, <{p.width} x float> %terms)
  %wide = fpext float %dot to double
  %small = fmul double %wide, {small:.17e}
  %base = fadd double %small, 1.0
  %power = call double @llvm.powi.f64.i32(double %base, i32 {power})
  %weight = fptrunc double %power to float
  %term = fmul float %weight, %v
  %new.sum = fadd float %sum, %weight
  %new.total = fadd float %total, %term
  %next = add i64 %j, 1
  %more = icmp ult i64 %j, %last
  br i1 %more, label %loop, label %done
done:
  %mean = fdiv float %new.total, %new.sum
  %at = getelementptr float, ptr %result, i64 %task
  store float %mean, ptr %at
  ret void
}}
"""
POWER = 2**28  # exp(x) is close to (1 + x / POWER) ** POWER, which needs no math library
MACHINE = Machine(f"{platform.machine()}-unknown-linux-gnu", "generic", frozenset(), 16, 16)


class Attending(KernelLibrary):
    name = "attending"

    def __init__(self):
        self.offered = []

    def claim(self, p):
        if not isinstance(p, Attention):
            return None
        self.offered.append(p)
        if p.type != "float32":
            return Declined("it has only float32")
        symbol = f"attending_{len(self.offered)}"
        text = KERNEL.format(
            symbol=symbol,
            p=p,
            group=p.heads // p.key_heads,
            offset=p.keys if p.causal_offset is None else p.causal_offset,
            last=p.keys - 1,
            array=f"[{p.keys} x [{p.key_heads} x [{p.width} x float]]]",
            small=p.scale / POWER,
            power=POWER,
        )
        tasks = p.batch * p.queries * p.heads * p.width
        return LibraryKernel(compile_object(text, MACHINE), symbol, (tasks, 1, 1))


def compiled_with(libraries, function, arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuGenerator, "libraries", libraries)
        return jax.jit(lambda *x: function(*x)).lower(*arguments).compile()


def check(function, *shapes, dtype=np.float32):
    """Compares with the program that has no library. Returns what was offered, and the launches."""
    random, library = np.random.default_rng(0), Attending()
    arguments = [random.normal(size=shape).astype(dtype) for shape in shapes]
    compiled = compiled_with((library,), function, arguments)
    if library.offered and dtype is np.float32:
        assert "attending_" in compiled.as_text()
        expected = compiled_with((), function, arguments)(*arguments)
        np.testing.assert_allclose(compiled(*arguments), expected, rtol=1e-4, atol=1e-5)
    return library.offered, sum("launch" in line for line in compiled.as_text().splitlines())


def pattern(*sizes, scale, offset=None, type="float32"):
    return Attention(*sizes, type, type, type, pytest.approx(scale, rel=4e-3), offset)


def attend(q, k, v, change=lambda s: s, softmax=jax.nn.softmax):
    return softmax(change(q @ k.mT)) @ v


def masked(mask, filler=-jnp.inf):
    return partial(attend, change=lambda s: jnp.where(mask(), s, filler))


def tril(offset=0):
    return jnp.tril(jnp.ones((5, 7), bool), offset)


SHAPES = (2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 4)
ROWS, COLUMNS = np.arange(5)[:, None], np.arange(7)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(("key_heads", "causal"), [(6, False), (6, True), (3, False), (3, True), (1, True)])
def test_jax_attention_needs_no_copies(dtype, key_heads, causal):
    function = partial(jax.nn.dot_product_attention, is_causal=causal)
    offered, launches = check(function, (2, 5, 6, 4), *[(2, 7, key_heads, 4)] * 2, dtype=dtype)
    name, offset = np.dtype(dtype).name, 0 if causal else None
    assert offered == [pattern(2, 5, 7, 6, key_heads, 4, scale=0.5, offset=offset, type=name)]
    assert launches == 1 or dtype is not np.float32


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_flax_attention(dtype):
    nn = pytest.importorskip("flax.linen")

    def function(q, k, v):
        return nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(q[..., 0, 0]))

    offered, _ = check(function, *[(2, 5, 3, 8)] * 3, dtype=dtype)
    assert offered == [pattern(2, 5, 5, 3, 3, 8, scale=8**-0.5, offset=0, type=np.dtype(dtype).name)]


SPELLINGS = {
    "plain": (attend, 1, None),
    "divided": (partial(attend, change=lambda s: s / jnp.sqrt(4)), 0.5, None),
    "multiplied": (partial(attend, change=lambda s: lax.rsqrt(16.0) * s), 0.25, None),
    "scaled factors": (lambda q, k, v: attend(q * 0.5, k / 4, v), 0.125, None),
    "tril": (masked(tril), 1, 0),
    "offset": (masked(lambda: tril(2), -1e9), 1, 2),
    "no key hidden": (masked(lambda: tril(6)), 1, None),
    "iotas": (masked(lambda: jnp.arange(5)[:, None] + 2 > jnp.arange(7), -1e30), 1, 1),
    "numpy mask": (masked(lambda: np.tri(5, 7, 1, bool)[None, None]), 1, 1),
    "numpy positions": (masked(lambda: jnp.asarray(ROWS) >= COLUMNS), 1, 0),
    "slice of a mask": (masked(lambda: jnp.tri(20)[4:9, 2:9] == 1), 1, 2),
    "triu": (partial(attend, change=lambda s: jnp.where(jnp.triu(jnp.ones((5, 7)), 1), -1e9, s) / 2), 0.5, 0),
    "added mask": (partial(attend, change=lambda s: s / 2 + jnp.triu(jnp.full((5, 7), -jnp.inf), 2)), 0.5, 1),
    "added product": (partial(attend, change=lambda s: (1 - jnp.tri(5, 7)) * -1e9 + s), 1, 0),
    "vmap": (jax.vmap(jax.vmap(masked(tril))), 1, 0),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    function, scale, offset = SPELLINGS[name]
    assert check(function, *SHAPES) == ([pattern(6, 5, 7, 1, 1, 4, scale=scale, offset=offset)], 1)


def test_repeated_heads_are_read_once():
    def function(q, k, v):
        k, v = (jnp.repeat(x, 3, axis=2) for x in (k, v))
        scores = jnp.where(tril(), jnp.einsum("bqhd,bkhd->bhqk", q, k), -jnp.inf)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)

    offered, _ = check(function, (2, 5, 6, 4), (2, 7, 2, 4), (2, 7, 2, 4))
    assert offered == [pattern(2, 5, 7, 6, 2, 4, scale=1, offset=0)]


def test_a_fused_projection_in_a_loop():
    def layer(x, weights):
        q, k, v = jnp.split((x @ weights).reshape(2, 5, 6, 4), 3, axis=2)
        return jax.nn.dot_product_attention(q, k[:, ::-1], v, is_causal=True).reshape(x.shape), None

    offered, _ = check(lambda x, weights: lax.scan(layer, x, weights / 3)[0], (2, 5, 8), (3, 8, 24))
    assert offered == [pattern(2, 5, 5, 2, 2, 4, scale=0.5, offset=0)]


@pytest.mark.parametrize("seed", range(16))
def test_any_order_of_axes(seed):
    """Sizes repeat, so that an axis that is taken for another gives a wrong value and not an error."""
    random = np.random.default_rng(seed)
    sizes = {c: int(random.integers(1 + (c in "qk"), 4)) for c in "bhgqkd"}
    sizes["e"] = sizes["d"]
    kinds = "bhgqd", "bhkd" if seed % 4 else "hkd", "bhke", "bhgqk", "bhgqe"
    query, key, value, score, result = ("".join(random.permutation(list(x))) for x in kinds)
    shape = [sizes[c] for c in score]

    def function(q, k, v):
        scores = jnp.einsum(f"{query},{key}->{score}", q, k)
        if seed % 2:
            row, column = (lax.broadcasted_iota(np.int32, shape, score.index(c)) for c in "qk")
            scores = jnp.where(column <= row, scores, -jnp.inf)
        weights = jax.nn.softmax(scores, score.index("k"))
        if seed % 3 == 0:
            return jnp.einsum(f"{value},{score}->{result}", v, weights)
        return jnp.einsum(f"{score},{value}->{result}", weights, v)

    (found,), _ = check(function, *([sizes[c] for c in x] for x in (query, key, value)))
    assert found.batch * found.heads * found.queries * found.keys == math.prod(shape)


def also(pick):
    def function(q, k, v):
        scores = q @ k.mT
        weights = jax.nn.softmax(scores)
        return weights @ v, pick(scores, weights)

    return function


def by_hand(peak=lambda s: s.max(-1, keepdims=True), total=lambda e: e.sum(-1, keepdims=True)):
    return partial(attend, softmax=lambda s: (lambda e: e / total(e))(jnp.exp(s - peak(s))))


def rounded(dtype):
    return partial(attend, change=lambda s: s.astype(dtype).astype(s.dtype))


SQUARE = np.tri(4, dtype=bool)
INDEX = partial(lax.broadcasted_iota, np.int32, (4, 4, 4))
NEAR_MISSES = {
    "softmax over queries": partial(attend, softmax=partial(jax.nn.softmax, axis=-2)),
    "softmax over two axes": partial(attend, softmax=partial(jax.nn.softmax, axis=(-2, -1))),
    "weights transposed": partial(attend, softmax=lambda s: jax.nn.softmax(s).mT),
    "weights scrambled": partial(
        attend, softmax=lambda s: jax.nn.softmax(s).reshape(8, 8).T.reshape(s.shape)
    ),
    "another row's sum": by_hand(total=lambda e: e.sum(-1)[:, None, :]),
    "another head's sum": by_hand(total=lambda e: e.sum(-1, keepdims=True)[::-1]),
    "part of the sum": by_hand(total=lambda e: e[..., :2].sum(-1, keepdims=True)),
    "one more in the sum": by_hand(total=lambda e: jnp.sum(e, -1, keepdims=True) + 1),
    "a column's maximum": by_hand(peak=lambda s: s.max(-2, keepdims=True)),
    "part of the weights": lambda q, k, v: jax.nn.softmax(q @ k.mT)[..., :2] @ v[:, :2],
    "bias": partial(attend, change=lambda s: s + jnp.arange(4)),
    "causal bias": partial(attend, change=lambda s: s + jnp.where(SQUARE, 0, -5.0)),
    "added to the visible side": partial(attend, change=lambda s: s + jnp.where(SQUARE, -1e9, 0)),
    "two masks": partial(attend, change=lambda s: jnp.where(np.tri(4, 4, 1), jnp.where(SQUARE, s, -1e9), 0)),
    "cap": partial(attend, change=jnp.tanh),
    "a scale for each key": partial(attend, change=lambda s: s * np.arange(1, 5, dtype="f")),
    "negative scale": partial(attend, change=lambda s: -2 * jnp.where(SQUARE, s, -1e9)),
    "reciprocal": partial(attend, change=lambda s: 2 / s),
    "rounded scores": rounded(jnp.bfloat16),
    "whole scores": rounded(np.int32),
    "mild filler": masked(lambda: SQUARE, -1e4),
    "filler scaled away": partial(attend, change=lambda s: jnp.where(SQUARE, s, -1e9) * 1e-9),
    "NaN filler": masked(lambda: SQUARE, np.nan),
    "upper triangle": masked(lambda: jnp.triu(jnp.ones((4, 4), bool))),
    "the hidden side": masked(lambda: ~SQUARE),
    "a row sees nothing": masked(lambda: INDEX(2) < INDEX(1), -1e9),
    "window": masked(lambda: (INDEX(2) <= INDEX(1)) & (INDEX(2) >= INDEX(1) - 1)),
    "prefix": masked(lambda: (INDEX(2) <= INDEX(1)) | (INDEX(2) < 2)),
    "causal by head": masked(lambda: INDEX(2) <= INDEX(0)),
    "steeper": masked(lambda: INDEX(2) <= INDEX(1) + INDEX(1)),
    "wrapping positions": masked(lambda: INDEX(2).astype("i1") + 125 <= INDEX(1).astype("i1") + 125),
    "a hole": masked(lambda: SQUARE & (np.arange(16).reshape(4, 4) != 13)),
    "mask from data": lambda q, k, v: masked(lambda: SQUARE & (v > -1))(q, k, v),
    "narrower values": lambda q, k, v: attend(q, k, v[..., :2]),
    "scores returned": also(lambda scores, weights: scores),
    "weights used": also(lambda scores, weights: weights.max()),
    "gradient": jax.value_and_grad(lambda q, k, v: attend(q, k, v).sum()),
}


def test_the_near_misses_start_from_a_match():
    for function in by_hand(), masked(lambda: SQUARE), masked(lambda: INDEX(2) <= INDEX(1)):
        assert check(function, *[(4, 4, 4)] * 3)[0]


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_alone(name):
    assert not check(NEAR_MISSES[name], *[(4, 4, 4)] * 3)[0]


@pytest.mark.parametrize("weight_type", ["bfloat16", "float32"])
def test_the_weights_keep_their_own_type(weight_type):
    def function(q, k, v):
        return jax.nn.softmax(q.astype("f") @ k.astype("f").mT).astype(weight_type) @ v

    (found,), _ = check(function, *SHAPES, dtype=jnp.bfloat16)
    assert (found.type, found.weight_type, found.result_type) == ("bfloat16", weight_type, weight_type)


@pytest.mark.parametrize(("scale", "hidden"), [(1 / 16, True), (2**-14, False)])
def test_a_scale_can_give_weight_to_the_lowest_float16(scale, hidden):
    def change(scores):
        return jnp.where(tril(), scores, jnp.finfo(scores.dtype).min) * scale

    offered, _ = check(partial(attend, change=change), *SHAPES, dtype=np.float16)
    assert bool(offered) == hidden
