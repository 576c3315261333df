"""A case is a StableHLO function with its operands. Several make one module."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from jax_tenon.tools.conformance.elements import Array, Element, Operands, Shape, element_of


class Type(NamedTuple):
    element: Element
    shape: Shape = ()

    def __str__(self) -> str:
        return f"tensor<{''.join(f'{n}x' for n in self.shape)}{self.element.mlir}>"


def type_of(x: Array) -> Type:
    return Type(element_of(x), x.shape)


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def constant(x: Array) -> str:
    """The text of an operation that makes the array."""
    x, element = np.asarray(x), element_of(x)
    if x.size == 0:
        literal = ""
    elif element.kind == "b":
        literal = str(x.tolist()).lower()
    else:
        literal = f'"0x{x.tobytes().hex()}"'
    return f"stablehlo.constant dense<{literal}> : {type_of(x)}"


@dataclass(frozen=True)
class Tolerance:
    ulps: float = 0
    normwise: bool = False  # ULPs of the greatest element, not of each
    signed_zeros: bool = True


@dataclass
class Case:
    """`body` takes %a0, %a1 and so on, and defines %r with all the results."""

    body: str
    operands: Sequence[Array]
    results: Sequence[Type]
    expected: Sequence[Array] | None = None  # from NumPy, masked where open. None asks the interpreter
    tolerance: Tolerance = Tolerance()
    note: str = ""
    op: str = field(init=False, default="")
    element: str = field(init=False, default="")

    def __str__(self) -> str:
        return (
            f"{self.op}({listed(map(type_of, self.operands))}) -> {listed(self.results)} {self.note}".strip()
        )

    def function(self, name: str) -> str:
        parameters = listed(f"%a{i}: {type_of(x)}" for i, x in enumerate(self.operands))
        returned, types = listed(f"%r#{i}" for i in range(len(self.results))), listed(self.results)
        # A body may bring functions of its own, after a blank line, with SELF in their names.
        body, _, helpers = self.body.replace("SELF", name).partition("\n\n")
        header = f"func.func @{name}({parameters}) -> ({types}) {{"
        return "\n".join([header, body, f"return {returned} : {types}", "}", helpers])


def calls(cases: Sequence[Case]) -> tuple[list[str], dict[str, Array], dict[str, Type]]:
    """Lines that call each case's function, and the operands and results that they name."""
    lines = []
    operands: dict[str, Array] = {}
    results: dict[str, Type] = {}
    for n, case in enumerate(cases):
        named = {f"%x{n}_{i}": x for i, x in enumerate(case.operands)}
        signature = f"({listed(map(type_of, case.operands))}) -> ({listed(case.results)})"
        lines.append(f"%y{n}:{len(case.results)} = func.call @case{n}({listed(named)}) : {signature}")
        operands |= named
        results |= {f"%y{n}#{i}": type for i, type in enumerate(case.results)}
    return lines, operands, results


def module(
    cases: Sequence[Case], parameters: dict[str, Array], lines: list[str], results: dict[str, Type]
) -> str:
    declared, types = (
        listed(f"{name}: {type_of(x)}" for name, x in parameters.items()),
        listed(results.values()),
    )
    main = [
        f"func.func @main({declared}) -> ({types}) {{",
        *lines,
        f"return {listed(results)} : {types}",
        "}",
    ]
    private = (
        case.function(f"case{n}").replace("func.func @", "func.func private @")
        for n, case in enumerate(cases)
    )
    return "\n".join(["module {", *main, *private, "}"])


def by_case(cases: Sequence[Case], arrays: Iterable[Array]) -> list[list[Array]]:
    remaining = iter(arrays)
    return [[next(remaining) for _ in case.results] for case in cases]


def ints(values: Iterable[int]) -> str:
    return f"array<i64: {listed(values)}>".replace(": >", ">")


def region(types: Sequence[Type], *lines: str, returned: dict[str, Type]) -> str:
    """Its parameters are %p0, %p1 and so on."""
    header = f"^bb0({listed(f'%p{i}: {type}' for i, type in enumerate(types))}):" if types else ""
    return "\n".join(
        ["{" + header, *lines, f"stablehlo.return {listed(returned)} : {listed(returned.values())}", "}"]
    )


def combiner(op: str, element: Element) -> str:
    scalar = Type(element)
    return region([scalar] * 2, f"%q = stablehlo.{op} %p0, %p1 : {scalar}", returned={"%q": scalar})


def apply(
    op: str,
    operands: Sequence[Array],
    results: Sequence[Type],
    *,
    regions: Sequence[str] = (),
    constants: Sequence[Array] = (),
    expected: Sequence[Array] | None = None,
    tolerance: Tolerance = Tolerance(),
    **attributes: object,
) -> Case:
    """A case of one operation. `constants` are operands too, after the others."""
    lines = [f"%c{i} = {constant(x)}" for i, x in enumerate(constants)]
    names = [f"%a{i}" for i in range(len(operands))] + [f"%c{i}" for i in range(len(constants))]
    note = listed(
        f"{name} = {ints(x) if isinstance(x, list | tuple) else x}" for name, x in attributes.items()
    )
    signature = f"({listed(map(type_of, [*operands, *constants]))}) -> ({listed(results)})"
    inner = f"({listed(regions)})" if regions else ""
    lines.append(f'%r:{len(results)} = "stablehlo.{op}"({listed(names)}) {inner} {{{note}}} : {signature}')
    return Case("\n".join(lines), operands, results, expected, tolerance, note)


Maker: TypeAlias = Callable[[str, Operands], Iterable[Case]]

# For each operation: the kinds of element that it takes, and what makes its cases for one type.
MAKERS: dict[str, tuple[str, Maker]] = {}


def covers(ops: str, kinds: str = "biufc") -> Callable[[Maker], Maker]:
    def register(maker: Maker) -> Maker:
        MAKERS.update(dict.fromkeys(ops.split(), (kinds, maker)))
        return maker

    return register


AWKWARD_SHAPES: tuple[Shape, ...] = ((), (0,), (3, 0, 2), (1,), (67,), (7, 13), (2, 1, 3, 1, 2, 2, 1, 3, 2))


def awkward_shape(x: Operands, min_rank: int = 0) -> Shape:
    shapes = [shape for shape in AWKWARD_SHAPES if len(shape) >= min_rank]
    return shapes[x.random.integers(len(shapes))]
