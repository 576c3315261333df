"""Reads the elementwise ops between two products, and replays them on a kernel's tiles."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_tenon_tpu.rewriting import values as v
from jax_tenon_tpu.rewriting.values import MismatchError, Op, Value

_MOST_STEPS = 200
# A least-squares fit of log(erfc(x) / t) + x * x in powers of t - 1/2, the highest first.
_ERFC_FIT = (
    *(0.17050302, -0.04356954, -0.26803407, 0.112011656, 0.27981028),
    *(-0.15791671, -0.37507996, 0.18937293, 1.3452857, -0.6717941),
)


def _erfc(x: jax.Array) -> jax.Array:
    """Mosaic has none, and 1 - erf(x) loses every digit of the tail."""
    t = 2 / (2 + lax.abs(x))
    fit = jnp.full_like(t, _ERFC_FIT[0])
    for term in _ERFC_FIT[1:]:
        fit = fit * (t - 0.5) + term
    tail = t * lax.exp(fit - x * x)
    return lax.select(x < 0, 2 - tail, tail)


# What Mosaic lowers for every chip.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": lax.abs,
    "add": lax.add,
    "and": lax.bitwise_and,
    "chlo.erf": lax.erf,
    "chlo.erfc": _erfc,
    "chlo.square": lambda x: x * x,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "divide": lax.div,
    "exponential": lax.exp,
    # Mosaic has no expm1, and exp(x) - 1 loses the digits of a small x.
    "exponential_minus_one": lambda x: lax.select(
        lax.abs(x) < 0.5, lax.tanh(x / 2) * (lax.exp(x) + 1), lax.exp(x) - 1
    ),
    "exp2": lax.exp2,
    # Only an interpreted kernel has it. JAX writes it for a CPU, and so for the stand-in.
    "fma": lambda x, y, z: lax.fma(x, y, z),
    "log": lax.log,
    "log_plus_one": lax.log1p,
    "logistic": lax.logistic,
    "maximum": lax.max,
    "mhlo.erf": lax.erf,
    "minimum": lax.min,
    "multiply": lax.mul,
    "negate": lax.neg,
    "not": lax.bitwise_not,
    "or": lax.bitwise_or,
    "rsqrt": lax.rsqrt,
    "select": lax.select,
    "sqrt": lax.sqrt,
    "subtract": lax.sub,
    "tanh": lax.tanh,
}
_COMPARISONS = {"EQ": lax.eq, "NE": lax.ne, "LT": lax.lt, "LE": lax.le, "GT": lax.gt, "GE": lax.ge}
_REPLAYS: dict[str, Callable[..., Any]] = {
    **_FUNCTIONS,
    **_COMPARISONS,
    "round": lambda x: x.astype(jnp.bfloat16).astype(jnp.float32),
    "number": lambda x: jnp.where(x, jnp.float32(1), jnp.float32(0)),
}

ELEMENTWISE = frozenset({*_FUNCTIONS, "compare", "convert"})
_SHAPING = frozenset({"constant", "broadcast_in_dim", "reshape", "sdy.sharding_constraint"})


class Step(NamedTuple):
    name: str
    operands: tuple[int, ...] = ()  # the inputs are numbered first, then the steps
    number: str = ""  # of a constant, in hexadecimal, so that 0 and -0 differ


@dataclass(frozen=True)
class Activation:
    """A kernel's `combine`. Like an XLA fusion, it keeps float32 from one bfloat16 op to the next."""

    steps: tuple[Step, ...]
    result: int

    def __call__(self, *tiles: jax.Array) -> jax.Array:
        known = list(tiles)
        for step in self.steps:
            if step.name == "constant":
                known.append(jnp.full(tiles[0].shape, float.fromhex(step.number), jnp.float32))
            else:
                known.append(_REPLAYS[step.name](*(known[i] for i in step.operands)))
        return known[self.result]


def read_activation(
    result: Value, inputs: Sequence[Value], functions: Mapping[str, Op]
) -> tuple[Activation, list[Op]]:
    """`result` as a function of `inputs`, and the ops on the way from them to it."""
    reader = _Reader(len(inputs), functions)
    known = {value: i for i, value in enumerate(inputs)}
    last = reader.read(result, known)
    inner = [v.producer(x) for x, i in known.items() if i in reader.varying and x not in inputs]
    return Activation(tuple(reader.steps), last), inner


class _Reader:
    def __init__(self, inputs: int, functions: Mapping[str, Op]) -> None:
        self.steps: list[Step] = []
        self.varying = set(range(inputs))
        self._inputs, self._functions = inputs, functions

    def read(self, value: Value, known: dict[Value, int]) -> int:
        if len(self.steps) > _MOST_STEPS:
            raise MismatchError(f"the activation has more than {_MOST_STEPS} ops")
        if value not in known:
            known[value] = self._translate(value, known)
        return known[value]

    def _add(self, name: str, *operands: int, number: str = "") -> int:
        self.steps.append(Step(name, operands, number))
        index = self._inputs + len(self.steps) - 1
        if self.varying.intersection(operands):
            self.varying.add(index)
        return index

    def _translate(self, value: Value, known: dict[Value, int]) -> int:
        op, element = v.producer(value), v.element(value)
        if element not in ("bf16", "f32", "i1"):
            raise MismatchError(f"the activation computes in {element}")
        if (number := v.splat(value)) is not None:
            constant = self._add("constant", number=number.hex())
            return (
                self._add("NE", constant, self._add("constant", number="0")) if element == "i1" else constant
            )
        if op is None:
            raise MismatchError(
                f"the activation reads another array, of shape {list(v.shape(value))}, "
                "which is not a scale or a bias of each channel right after the product"
            )
        name = v.kind(op)
        if v.keeps_rows(op):
            return self.read(op.operands[0], known)
        if name in ("broadcast_in_dim", "reshape"):
            source = self.read(op.operands[0], known)
            if source in self.varying:
                raise MismatchError(f"`{name}` between the products is not elementwise")
            return source
        if name not in ELEMENTWISE and op.name not in ("stablehlo.composite", "func.call"):
            raise MismatchError(f"`{name}` between the products is not an elementwise op that the kernel has")
        if re.search("mode = <(?!DEFAULT)", str(v.attribute(op, "result_accuracy"))):
            raise MismatchError(f"`{name}` asks for an accuracy of its own")
        operands = [self.read(x, known) for x in op.operands]
        if name not in ELEMENTWISE:
            symbol = op.attributes["callee" if name == "func.call" else "decomposition"]
            block = v.body(self._functions[symbol.value])
            if not is_plain(block, self._functions):
                name = symbol.value if name == "func.call" else name
                raise MismatchError(f"`{name}` between the products is not made of elementwise ops alone")
            returned = v.ops_of(block)[-1].operands[list(op.results).index(value)]
            return self.read(returned, dict(zip(block.arguments, operands, strict=True)))
        return self._elementwise(op, operands)

    def _elementwise(self, op: Op, operands: list[int]) -> int:
        name, source, target = v.kind(op), v.element(op.operands[-1]), v.element(op.result)
        if name == "convert" and target != "i1":
            if source == "i1":
                return self._add("number", *operands)
            return self._add("round", *operands) if (source, target) == ("f32", "bf16") else operands[0]
        if name == "convert" or (source == "i1") != (name in ("and", "or", "not")):
            raise MismatchError(f"the kernel has no `{name}` from {source} to {target}")
        if name != "compare":
            return self._add(name, *operands)
        if "TOTALORDER" in str(v.attribute(op, "compare_type")):
            raise MismatchError("the kernel has no comparison in total order")
        if source == "bf16":  # extra digits would change the answer, and not merely refine it
            operands = [self._add("round", x) for x in operands]
        return self._add(
            re.findall("EQ|NE|LT|LE|GT|GE", str(op.attributes["comparison_direction"]))[0], *operands
        )


def is_plain(block: Any, functions: Mapping[str, Op], also: frozenset[str] = frozenset()) -> bool:
    """Whether a function's body has only elementwise ops, changes of shape and those in `also`."""
    for op in v.ops_of(block)[:-1]:
        if v.kind(op) in ELEMENTWISE or v.kind(op) in _SHAPING or v.kind(op) in also:
            continue
        symbol = v.attribute(op, "callee") or v.attribute(op, "decomposition")
        if symbol is None or not is_plain(v.body(functions[symbol.value]), functions, also):
            return False
    return True
