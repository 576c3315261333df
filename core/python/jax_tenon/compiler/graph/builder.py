"""Builds graphs. New values go into the innermost open graph, after its rules have had their say."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jax_tenon.compiler.graph.ir import Graph, Literal, Number, Operand, Origin, Value, has_effect
from jax_tenon.compiler.graph.ops import COMPARISONS, Op, Shape, TensorType, Window
from jax_tenon.compiler.graph.types import BOOL, TOKEN, DType

# A rule sees a proposed value, and returns what to use instead (a sequence, for a tuple of
# results) or None to pass. What it builds meets the rules in turn.
Rule: TypeAlias = Callable[[Value], "Value | Sequence[Value] | None"]
Rules: TypeAlias = Mapping[Op, Sequence[Rule]]


class Builder:
    """An open graph. Equal values are made once, and unused ones are dropped at the end."""

    def __init__(self, rules: Rules | None = None) -> None:
        outer = _state.builder
        self.rules: Rules = rules if rules is not None else outer.rules if outer else {}
        self.origin: Origin = outer.origin if outer else Origin()
        self.parameters: list[Value] = []
        self._suspended: list[Builder | None] = []
        self._values: list[Value] = []
        self._known: dict[tuple[Any, ...], Any] = {}

    def __enter__(self) -> Builder:
        self._suspended.append(_state.builder)
        _state.builder = self
        return self

    def __exit__(self, *_: object) -> None:
        _state.builder = self._suspended.pop()

    def parameter(self, type: TensorType) -> Value:
        self.parameters.append(Value(Op.PARAMETER, (), *type, len(self.parameters), origin=self.origin))
        return self.parameters[-1]

    def add(
        self,
        op: Op,
        operands: tuple[Value, ...],
        dtype: DType,
        shape: Shape,
        attribute: Any,
        regions: tuple[Graph, ...],
        types: tuple[TensorType, ...] | None,
    ) -> Any:
        key = (op, operands, dtype, shape, attribute, regions, types)
        result = self._known.get(key)
        if result is not None:
            return result
        value = Value(op, operands, dtype, shape, attribute, regions, types or (), self.origin)
        for rule in self.rules.get(op, ()):
            result = rule(value)
            if result is not None:
                break
        else:
            self._values.append(value)
            result = value
            if types is not None:
                result = [Value(Op.RESULT, (value,), *t, i, origin=self.origin) for i, t in enumerate(types)]
                self._values.extend(result)
        if types is None or not has_effect(value):
            self._known[key] = result
        return result

    def finish(self, results: Iterable[Value]) -> Graph:
        results = tuple(results)
        live, kept, effects = set(results), [], False
        for value in reversed(self._values):
            if (value.regions or value.op is Op.CUSTOM_CALL) and has_effect(value):
                effects = True
            elif value not in live:
                continue
            live.update(value.operands)
            kept.append(value)
        return Graph(tuple(self.parameters), tuple(reversed(kept)), results, effects)


class _State(threading.local):
    builder: Any = None


_state = _State()


def open_builder() -> Builder:
    builder: Builder = _state.builder
    return builder


def emit(
    op: Op,
    operands: Iterable[Value],
    dtype: DType,
    shape: Iterable[int],
    attribute: Any = None,
    regions: tuple[Graph, ...] = (),
) -> Value:
    value: Value = _state.builder.add(op, tuple(operands), dtype, tuple(shape), attribute, regions, None)
    return value


def emit_tuple(
    op: Op,
    operands: Iterable[Value],
    types: Iterable[TensorType],
    attribute: Any = None,
    regions: tuple[Graph, ...] = (),
) -> list[Value]:
    return list(_state.builder.add(op, tuple(operands), TOKEN, (), attribute, regions, tuple(types)))


def trace(function: Callable[..., Value | Sequence[Value]], types: Iterable[TensorType]) -> Graph:
    """The graph of a Python function. It may use no value from outside but through its arguments."""
    with Builder() as builder:
        results = function(*[builder.parameter(type) for type in types])
        return builder.finish([results] if isinstance(results, Value) else results)


def constant(array: np.ndarray, dtype: DType) -> Value:
    array = np.asarray(array).astype(dtype.numpy, copy=False)
    literal = Literal(array)
    if array.size and literal.data == literal.data[: dtype.size] * array.size:
        literal = Literal(array.reshape(-1)[:1].reshape(()))
    return emit(Op.CONSTANT, (), dtype, array.shape, literal)


def full(shape: Iterable[int], number: Number | np.generic, dtype: DType) -> Value:
    if dtype.is_integer:
        number = dtype.wrap(int(number))  # type: ignore[arg-type]
    with np.errstate(all="ignore"):
        return emit(Op.CONSTANT, (), dtype, shape, Literal(np.array(number).astype(dtype.numpy)))


def broadcast_to(x: Value, shape: Shape) -> Value:
    """Broadcasts by NumPy's rule."""
    return x if x.shape == shape else broadcast_in(x, shape, range(len(shape) - x.rank, len(shape)))


def broadcast_in(x: Value, shape: Iterable[int], axes: Iterable[int]) -> Value:
    """Puts axis d of `x` at axes[d] of the result, and repeats it along the others."""
    terms = tuple(() if size == 1 else ((axis, 1),) for axis, size in zip(axes, x.shape, strict=True))
    return emit(Op.VIEW, (x,), x.dtype, shape, Window((0,) * x.rank, terms))


def _broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """NumPy's own function for this stops at rank 32, which windows over a high rank exceed."""
    result = max(shapes, key=len)
    for shape in shapes:
        if shape and shape != result:
            pairs = list(zip(result, (1,) * (len(result) - len(shape)) + shape, strict=True))
            if any(m != n and 1 not in (m, n) for m, n in pairs):
                raise ValueError(f"the shapes {shapes} do not broadcast")
            result = tuple(n if m == 1 else m for m, n in pairs)
    return result


def elementwise(op: Op, *operands: Operand, dtype: DType | None = None, attribute: Any = None) -> Value:
    """Applies `op`. Python numbers take the other operands' type, and shapes broadcast as in NumPy."""
    values = [x for x in operands if isinstance(x, Value)]
    shape, common = values[0].shape, values[-1].dtype
    if len(values) < len(operands) or any(x.shape != shape for x in values):
        shape = _broadcast_shape([x.shape for x in values])
        values = [
            broadcast_to(x, shape) if isinstance(x, Value) else full(shape, x, common) for x in operands
        ]
    if dtype is None:
        dtype = common
        if op in COMPARISONS or op is Op.IS_FINITE:
            dtype = BOOL
        elif op in (Op.ABS, Op.REAL, Op.IMAG):
            dtype = common.real
        elif op is Op.COMPLEX:
            dtype = common.complex
    return emit(op, values, dtype, shape, attribute)


Value.apply = staticmethod(elementwise)
