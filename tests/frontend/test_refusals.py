"""What Tenon says about programs that it cannot compile."""

import contextlib
import inspect
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo
from programs import main, read, run

from jax_tenon.api.errors import InvalidProgramError, TenonError, UnsupportedError
from jax_tenon.compiler.frontend import limits
from jax_tenon.compiler.frontend.module import read_program
from jax_tenon.compiler.graph.ops import Op

S, V = "tensor<f32>", "tensor<4xf32>"

outfeed = Primitive("feed_out")
outfeed.def_abstract_eval(lambda x: x)
mlir.register_lowering(outfeed, lambda _, x: (stablehlo.outfeed([x], stablehlo.create_token()), [x])[1])


def test_an_unsupported_operation_is_named_with_its_types_scope_and_line():
    @jax.jit
    def inner(x):
        with jax.named_scope("block"):
            return outfeed.bind(x)

    def outer(x):
        with jax.named_scope("model"):
            return inner(x) + 1

    with pytest.raises(jax.errors.JaxRuntimeError, match="UNIMPLEMENTED") as caught:
        jax.jit(outer)(jnp.ones(4))
    message, line = str(caught.value), inspect.getsourcelines(inner.__wrapped__)[1] + 3
    assert "stablehlo.outfeed (tensor<4xf32>, !stablehlo.token) -> (!stablehlo.token)" in message
    assert f"model/jit(inner)/block/feed_out at {__file__}:{line}: " in message


def test_origins_pass_through_calls_and_loops():
    @jax.jit
    def inner(x):
        with jax.named_scope("block"):
            return lax.fori_loop(0, 9, lambda _, x: jnp.where(x > 0, x, 1.0), x)

    def outer(x):
        for name in ("first", "second"):
            with jax.named_scope(name):
                x = inner(x)
        return x

    graph = read(jax.jit(outer).lower(jnp.ones(4)).as_text(debug_info=True)).graph
    origins = [value.origin for value in graph.walk() if value.op is Op.SELECT]
    assert [origin.name.split("/")[:4] for origin in origins] == [
        ["jit(outer)", name, "jit(inner)", "block"] for name in ("first", "second")
    ]
    assert {origin.line for origin in origins} == {
        f"{__file__}:{inspect.getsourcelines(inner.__wrapped__)[1] + 3}"
    }


def unary(operation, result=V):
    return main(f"%x: {V}", result, f"%r = {operation} : ({V}) -> {result}")


MALFORMED = {
    "nonsense": ("no program", "not valid StableHLO"),
    "nothing": ("", "does not define the function main"),
    "declaration": ("func.func private @main()", "does not define the function main"),
    "types": (unary("stablehlo.abs %x", S), "not valid StableHLO"),
    "recursion": (unary("call @main(%x)"), "main calls itself"),
    "letters": (unary('stablehlo.unary_einsum %x, config = "ab->c"'), "unary_einsum .* is malformed"),
    "annotation": (unary("stablehlo.custom_call @Sharding(%x)", S), "@Sharding .* wrong types"),
    "top k": (unary("stablehlo.custom_call @mhlo.topk(%x)"), "@mhlo.topk .* is malformed"),
    "comparator": (unary("stablehlo.custom_call @ApproxTopK(%x)"), "@ApproxTopK .* is malformed"),
    "resource": (main("", V, f"%r = stablehlo.constant dense_resource<w> : {V}"), "lacks the resource"),
    "donation": (main(f"%r: {V} {{tf.aliasing_output = 3}}", V, ""), "result 3, which does not exist"),
    "memory": (main(f"%r: {V} {{mhlo.memory_kind = 3}}", V, ""), "memory_kind cannot be 3"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed(name):
    code, message = MALFORMED[name]
    with pytest.raises(InvalidProgramError, match=message):
        read(code)


@pytest.mark.parametrize(
    "type",
    ["tensor<?xf32>", "tensor<*xf32>", "tensor<3xi7>", "f32", f"tensor<{2**62}x4xf32>", "tensor<2xtf32>"],
)
def test_unsupported_types(type):
    with pytest.raises(UnsupportedError, match="type"):
        read(main(f"%r: {type}", type, ""))


def test_damaged_programs_are_read_or_refused():
    def function(x):
        return lax.scan(lambda c, x: (c @ c + x, jnp.sort(x)[c.argmax()]), x, x)

    text = jax.jit(function).lower(np.ones((3, 3), np.float32)).as_text()
    artifact = stablehlo.serialize_portable_artifact_str(text, "1.0.0")
    for end in range(0, len(artifact), 37):
        with pytest.raises(InvalidProgramError):
            read_program(artifact[:end])
    rng = random.Random(0)
    digits = [i for i, character in enumerate(text) if character.isdigit()]
    for i in rng.sample(digits, 200):
        with contextlib.suppress(TenonError):
            assert read(text[:i] + rng.choice("0123") + text[i + 1 :]).graph.results


def call_chain(depth, calls):
    functions = [unary("stablehlo.negate %x").replace("@main", "@f0")]
    for n in range(1, depth + 1):
        first = (
            f"%y = call @f{n - 1}(%x) : ({V}) -> {V}" if calls == 2 else f"%y = stablehlo.add %x, %x : {V}"
        )
        function = main(f"%x: {V}", V, f"{first}\n%r = call @f{n - 1}(%y) : ({V}) -> {V}")
        functions.append(function.replace("@main", f"@f{n}") if n < depth else function)
    return "\n".join(functions)


def nested_branches(depth):
    opening = "".join(f'%v{n} = "stablehlo.if"(%p) ({{\n' for n in range(depth))
    closing = "".join(
        f"stablehlo.return %v{n + 1} : {V} }}, {{ stablehlo.return %x : {V} }}) : (tensor<i1>) -> {V}\n"
        for n in reversed(range(depth))
    )
    body = f"{opening}%v{depth} = stablehlo.negate %x : {V}\n{closing}%r = stablehlo.negate %v0 : {V}"
    return main(f"%x: {V}, %p: tensor<i1>", V, body)


def test_programs_at_the_limits_run():
    x = np.float32([1, 2, 3, 4]) * 2.0**-120
    depth = limits.MAX_CALL_DEPTH
    assert len(read(call_chain(depth, 1)).graph.values) == depth + 1
    np.testing.assert_array_equal(run(call_chain(120, 1), x)[0], [-1, -2, -3, -4])
    np.testing.assert_array_equal(run(nested_branches(limits.MAX_REGION_DEPTH), x, np.True_)[0], x)


@pytest.mark.parametrize(
    "code, message",
    [
        (call_chain(60, 2), "more than 2,000,000 operations"),
        (call_chain(2000, 1), "nests calls more than 256"),
        (nested_branches(limits.MAX_REGION_DEPTH + 1), "nests loops and branches more than 64"),
        (nested_branches(20000), "nests brackets"),
        (main(f"%x: {'tuple<' * 50000}{V}{'>' * 50000}", V, ""), "nests brackets"),
    ],
    ids=["size", "calls", "regions", "text", "tuples"],
)
def test_programs_past_the_limits_are_refused(code, message):
    with pytest.raises(UnsupportedError, match=message):
        read(code)
