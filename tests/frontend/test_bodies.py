"""Bodies that use values from outside themselves, which only hand-written StableHLO has."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from programs import main, run

S = "tensor<i32>"
TABLE = np.int32([5, 2, 2, 9, 0, 5, 7, 1])


def looked_up(name):
    return f"""%{name}1 = stablehlo.dynamic_slice %table, %{name}, sizes = [1]
        : (tensor<8xi32>, {S}) -> tensor<1xi32>
      %{name}2 = stablehlo.reshape %{name}1 : (tensor<1xi32>) -> {S}"""


def compare_by_table(direction):
    return f"""{{ ^bb0(%a: {S}, %b: {S}):
      {looked_up("a")}
      {looked_up("b")}
      %c = stablehlo.compare {direction}, %a2, %b2 : ({S}, {S}) -> tensor<i1>
      stablehlo.return %c : tensor<i1> }}"""


ADD_MODULO = f"""{{ ^bb0(%a: {S}, %b: {S}):
  %c = stablehlo.add %a, %b : {S}
  %d = stablehlo.remainder %c, %modulus : {S}
  stablehlo.return %d : {S} }}"""


def tensor(*shape):
    return f"tensor<{''.join(f'{n}x' for n in shape)}i32>"


def apply(operation, result, x):
    parameters = f"%x: {tensor(*x.shape)}, %table: tensor<8xi32>, %modulus: {S}"
    body = f"%zero = stablehlo.constant dense<0> : {S}\n{operation} -> {result}"
    return run(main(parameters, result, body), x, TABLE, np.int32(11))[0]


def digits(*shape):
    return np.random.default_rng(0).integers(0, 8, shape).astype(np.int32)


@pytest.mark.parametrize("length", [0, 1, 2, 13, 32])
def test_sort(length):
    x, type = digits(length, 2), tensor(length, 2)
    operation = (
        f'%r = "stablehlo.sort"(%x) ({compare_by_table("LT")}) {{dimension = 0, is_stable = true}} : ({type})'
    )
    assert_array_equal(apply(operation, type, x), np.take_along_axis(x, TABLE[x].argsort(0, stable=True), 0))


def test_a_comparator_that_is_no_order_still_permutes():
    x, type = digits(21), tensor(21)
    result = apply(
        f'%r = "stablehlo.sort"(%x) ({compare_by_table("NE")}) {{dimension = 0}} : ({type})', type, x
    )
    assert_array_equal(np.sort(result), np.sort(x))


def test_map():
    x, type = digits(3, 4), tensor(3, 4)
    region = f"{{ ^bb0(%a: {S}):\n{looked_up('a')}\nstablehlo.return %a2 : {S} }}"
    operation = f'%r = "stablehlo.map"(%x) ({region}) {{dimensions = array<i64: 0, 1>}} : ({type})'
    assert_array_equal(apply(operation, type, x), TABLE[x])


@pytest.mark.parametrize("length", [0, 30])
def test_reduce(length):
    x = digits(3, length)
    operation = f"""%r = "stablehlo.reduce"(%x, %zero) ({ADD_MODULO}) {{dimensions = array<i64: 1>}}
      : ({tensor(*x.shape)}, {S})"""
    assert_array_equal(apply(operation, tensor(3), x), x.sum(1) % 11)


def test_scatter():
    x, expected = digits(20, 1) + 1, TABLE.copy()
    operation = f"""%u = stablehlo.reshape %x : ({tensor(20, 1)}) -> {tensor(20)}
      %r = "stablehlo.scatter"(%table, %x, %u) ({ADD_MODULO}) {{
      scatter_dimension_numbers = #stablehlo.scatter<
        inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}}
      : ({tensor(8)}, {tensor(20, 1)}, {tensor(20)})"""
    np.add.at(expected, x[x < 8], x[x < 8])
    assert_array_equal(apply(operation, tensor(8), x), expected % 11)


def test_select_and_scatter():
    x, expected = digits(10), np.zeros(10, np.int32)
    operation = f"""%r = "stablehlo.select_and_scatter"(%x, %table, %zero)
      ({compare_by_table("GE")}, {ADD_MODULO})
      {{window_dimensions = array<i64: 3>}} : ({tensor(10)}, {tensor(8)}, {S})"""
    for start in range(8):
        expected[start + TABLE[x[start : start + 3]].argmax()] += TABLE[start]
    assert_array_equal(apply(operation, tensor(10), x), expected % 11)
