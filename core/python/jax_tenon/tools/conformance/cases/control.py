"""Cases of the operations with regions, tuples and tokens, and of the random generators."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from jax_tenon.tools.conformance.case import (
    Case,
    Type,
    apply,
    awkward_shape,
    combiner,
    constant,
    covers,
    listed,
    region,
    type_of,
)
from jax_tenon.tools.conformance.elements import BOOL, ELEMENTS, I32, I64, Operands, widened

_COUNT, _TRUTH = Type(I32), Type(BOOL)


@covers("if case")
def _branch(op: str, x: Operands) -> Iterator[Case]:
    """A selector out of range takes the last branch."""
    selectors = [np.array(True), np.array(False)] if op == "if" else [I32.array(n) for n in (0, 1, -1, 7)]
    for selector in selectors:
        shape = awkward_shape(x)
        type, count = Type(x.element, shape), 2 if op == "if" else 3
        branches = ", ".join(region([], returned={f"%a{i + 1}": type}) for i in range(count))
        body = f'%r:1 = "stablehlo.{op}"(%a0) ({branches}) : ({type_of(selector)}) -> {type}'
        yield Case(
            body, [selector, *(x.mixed(*shape) for _ in range(count))], [type], note=f"given {selector}"
        )


@covers("while")
def _while(op: str, x: Operands) -> Iterator[Case]:
    """Each trip swaps two arrays and reverses one."""
    for trips, shape in ((11, (67,)), (int(x.integers((), 0, 3)), awkward_shape(x))):
        array = Type(x.element, shape)
        types = [_COUNT, array, array]
        test = region(
            types,
            f"%zero = {constant(I32.array(0))}",
            f"%more = stablehlo.compare GT, %p0, %zero : ({_COUNT}, {_COUNT}) -> {_TRUTH}",
            returned={"%more": _TRUTH},
        )
        body = region(
            types,
            f"%one = {constant(I32.array(1))}",
            f"%left = stablehlo.subtract %p0, %one : {_COUNT}",
            f"%turned = stablehlo.reverse %p1, dims = {[*range(len(shape))]} : {array}",
            returned={"%left": _COUNT, "%p2": array, "%turned": array},
        )
        yield apply(op, [I32.array(trips), x.mixed(*shape), x.mixed(*shape)], types, regions=[test, body])


@covers("map")
def _map(op: str, x: Operands) -> Iterator[Case]:
    shape = awkward_shape(x)
    operands, regions = [x.ordinary(*shape), x.ordinary(*shape)], [combiner("maximum", x.element)]
    yield apply(op, operands, [Type(x.element, shape)], regions=regions, dimensions=[*range(len(shape))])


@covers("optimization_barrier")
def _barrier(op: str, x: Operands) -> Iterator[Case]:
    operands = [x.mixed(67), x.mixed(*awkward_shape(x))]
    yield apply(op, operands, [*map(type_of, operands)])


@covers("tuple get_tuple_element")
def _tuple(op: str, x: Operands) -> Iterator[Case]:
    operands = [x.mixed(*awkward_shape(x)), x.mixed(7)]
    first, second = map(type_of, operands)
    index, taken = (0, first) if op == "tuple" else (1, second)
    inner = f"tuple<{first}, {second}>"
    outer = f"tuple<{second}, {inner}>"
    lines = [
        f"%inner = stablehlo.tuple %a0, %a1 : {inner}",
        f"%outer = stablehlo.tuple %a1, %inner : {outer}",
        f"%again = stablehlo.get_tuple_element %outer[1] : ({outer}) -> {inner}",
        f"%r:1 = stablehlo.get_tuple_element %again[{index}] : ({inner}) -> {taken}",
    ]
    yield Case("\n".join(lines), operands, [taken])


@covers("composite")
def _composite(op: str, x: Operands) -> Iterator[Case]:
    operand = x.mixed(3, 7)
    type = type_of(operand)
    case = apply(op, [operand], [type], name='"conformance.reverse"', decomposition="@SELF_parts")
    case.body += f"\n\nfunc.func @SELF_parts(%x: {type}) -> {type} {{\n"
    case.body += f"%y = stablehlo.reverse %x, dims = [1] : {type}\nreturn %y : {type}\n}}"
    yield case


@covers("after_all create_token", "b")
def _token(op: str, x: Operands) -> Iterator[Case]:
    operand, token = x.mixed(7), "!stablehlo.token"
    type = type_of(operand)
    lines = [
        f'%first = "stablehlo.{op}"() : () -> {token}',
        f"%both = stablehlo.after_all %first, %first : {token}",
        f"%r:2 = stablehlo.optimization_barrier %a0, %both : {type}, {token}",
    ]
    yield Case("\n".join(lines), [operand], [type], [operand])


def _whether_all(direction: str, left: str, right: str, type: Type, name: str) -> list[str]:
    each = Type(BOOL, type.shape)
    return [
        f"{name}_each = stablehlo.compare {direction}, {left}, {right} : ({type}, {type}) -> {each}",
        f"{name}_true = {constant(np.array(True))}",
        f"{name} = stablehlo.reduce({name}_each init: {name}_true) applies stablehlo.and"
        f" across dimensions = [0] : ({each}, {_TRUTH}) -> {_TRUTH}",
    ]


def _facts(*names: str) -> str:
    types = listed([_TRUTH] * len(names))
    return f"%r:{len(names)} = stablehlo.optimization_barrier {listed(names)} : {types}"


@covers("rng_bit_generator", "iu")
def _random_bits(op: str, x: Operands) -> Iterator[Case]:
    """The bits are the platform's choice. Equal states must give equal bits, and the next state others."""
    if x.element.bits < 8:
        return
    for algorithm, length in (("DEFAULT", 2), ("THREE_FRY", 2), ("PHILOX", 3)):
        state = Operands(ELEMENTS["ui64"], [x.element.bits]).ordinary(length)
        bits, signature = Type(x.element, (67,)), f"({type_of(state)}) -> ({type_of(state)}, "
        lines = [
            f"%{name}:2 = stablehlo.{op} {source}, algorithm = {algorithm} : {signature}{bits})"
            for name, source in (("first", "%a0"), ("twin", "%a1"), ("next", "%first#0"))
        ]
        lines += _whether_all("EQ", "%first#1", "%twin#1", bits, "%same")
        lines += _whether_all("EQ", "%first#1", "%next#1", bits, "%stuck")
        lines.append(_facts("%same", "%stuck"))
        yield Case(
            "\n".join(lines), [state, state], [_TRUTH] * 2, [np.array(True), np.array(False)], note=algorithm
        )


@covers("rng", "iuf")
def _uniform(op: str, x: Operands) -> Iterator[Case]:
    """The numbers must lie within the bounds, and not all be the same."""
    if x.element.bits < 16:
        return
    scalar, drawn = Type(x.element), Type(x.element, (131,))
    lines = [
        f"%shape = {constant(I64.array(drawn.shape))}",
        f"%drawn = stablehlo.rng %a0, %a1, %shape, distribution = UNIFORM"
        f" : ({scalar}, {scalar}, tensor<1xi64>) -> {drawn}",
        *(f"%b{i} = stablehlo.broadcast_in_dim %a{i}, dims = [] : ({scalar}) -> {drawn}" for i in range(2)),
        f"%turned = stablehlo.reverse %drawn, dims = [0] : {drawn}",
        *_whether_all("GE", "%drawn", "%b0", drawn, "%above"),
        *_whether_all("LT", "%drawn", "%b1", drawn, "%below"),
        *_whether_all("EQ", "%drawn", "%turned", drawn, "%same"),
        _facts("%above", "%below", "%same"),
    ]
    expected = [widened(np.array(fact)) for fact in (True, True, False)]
    yield Case("\n".join(lines), [x.scalar(3), x.scalar(11)], [_TRUTH] * 3, expected)
