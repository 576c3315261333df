"""Makes a whole program from a seed, with its loops, branches, results and donations."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from jax_tenon.tools.conformance.fuzz import steps
from jax_tenon.tools.conformance.fuzz.builder import Builder, UnsuitableError, Variable, require
from jax_tenon.tools.conformance.fuzz.program import VARIABLE, Block, Program, Step, as_tuple
from jax_tenon.tools.conformance.numpy_lax import AmbiguousError

_DEEPEST = 3
_MAX_VARIABLES = 100
_MAX_LOOP_ELEMENTS = 2_000_000  # trips times the size of an array, which bounds the oracle's time


def generate(seed: int) -> Program:
    with np.errstate(all="ignore"):
        return _Generator(seed).run()


class _Generator:
    def __init__(self, seed: int) -> None:
        b = self.b = Builder(seed)
        weights: dict[Callable[[Builder], None], float] = {
            **steps.WEIGHTS,
            lambda _: self.counted_loop(): 4,
            lambda _: self.while_loop(): 3,
            lambda _: self.scan(): 4,
            lambda _: self.branch(): 3,
        }
        # A program that leaves most kinds of step out combines the others in more ways.
        share = b.one_of(0.2, 0.4, 1)
        self.weights = {kind: w for kind, w in weights.items() if b.chance(share) or kind is steps.binary}

    def run(self) -> Program:
        b, program = self.b, self.b.program
        b.input(b.one_of(*b.dtypes), b.shape(b.one_of(1, 2, 2, 2, 3, 3, 4)))
        self.grow(b.one_of(2, 3, 5, 8, 12))
        text = " ".join(
            step.expression + " ".join(step.carries) for x in program.body.walk() for step in x.steps
        )
        used = {*VARIABLE.findall(text), *program.inputs}
        results = [x for x in b.visible if x.name not in used][-6:] or b.visible[-1:]
        results += b.random.choices(b.visible + results, k=b.one_of(0, 0, 0, 1, 3))
        program.body.results = [x.name for x in b.random.sample(results, len(results))]
        if b.chance(0.4):
            program.donated = {name for name in program.inputs if b.chance(0.7)}
        program.prune()
        return program

    def grow(self, count: int) -> None:
        for kind in self.b.random.choices(list(self.weights), list(self.weights.values()), k=count):
            for _ in range(3 if len(self.b.program.types) < _MAX_VARIABLES else 0):
                with suppress(AmbiguousError, UnsuitableError):
                    kind(self.b)
                    break

    def trips(self) -> int:
        b = self.b
        most = min(400, _MAX_LOOP_ELEMENTS // b.max_elements) // b.repeats
        return min(b.one_of(0, 1, 2, 3, 4, 5, 8, 9, 9, 10, 13, 37), max(most, 2))

    def carries(self) -> list[Variable]:
        b = self.b
        require(b.depth < _DEEPEST)
        carries = [b.operand()]
        for _ in range(b.one_of(0, 1, 1, 2, 3)):
            twin = b.one_of(*carries)
            carries.append(b.like(twin.dtype, twin.shape) if b.chance(0.5) else b.one_of(twin, b.operand()))
        return carries

    def enter(self, block: Block, carries: list[Variable]) -> list[Variable]:
        parameters = [self.b.declare(self.b.name(), self.b.evaluate(x.name)) for x in carries]
        block.parameters = [x.name for x in parameters]
        return parameters

    def fill(self, block: Block, carries: list[Variable], repeated: bool = True) -> None:
        b = self.b
        parameters = self.enter(block, carries)
        self.grow(b.one_of(0, 1, 1, 2, 4))
        for x in parameters:
            how = b.one_of("swap", "swap", "update", "update", "scatter", "mix", "mix", "mix", "other")
            if how == "swap":  # or left alone, or made the twin of another
                block.results.append(
                    b.one_of(*(y for y in parameters if y.shape == x.shape and y.dtype == x.dtype)).name
                )
                continue
            if how == "update" and x.rank:
                result = steps.updated(b, x)
            elif how == "scatter" and x.rank and x.size:
                result = steps.scattered(b, x)
            else:
                result = b.like(x.dtype, x.shape)
                result = result if how == "other" else steps.combine(b, x, result)
            grows = repeated and x.kind in "fc" and b.chance(0.5)
            block.results.append((b.bounded(result) if grows else result).name)

    def add(self, pattern: str, expression: str, blocks: list[Block], carries: list[Variable]) -> None:
        for block in blocks:
            block.prune()
        self.b.add(
            Step(pattern, expression, blocks, [x.name for x in carries], [self.b.name() for _ in carries])
        )

    def counter(self, name: str) -> None:
        self.b.counters.append(self.b.declare(name, np.int32(0)))

    def counted_loop(self) -> None:
        b, carries, trips = self.b, self.carries(), self.trips()
        first, name, counter = b.one_of(0, 0, 0, 1, -2), b.name("body"), b.name()
        limit = b.input("i32", (), trips // 2, trips) if b.chance(0.3) else f"i32({first + trips})"
        body = Block(f"{name}({counter}, state)", "{} = state")
        with b.inside(body, trips):
            b.visible.remove(b.declare(counter, np.int32(first)))  # JAX may widen it
            b.counters.append(b.call("convert_element_type", counter, "i32"))
            self.fill(body, carries)
        self.add("{}", f"lax.fori_loop(i32({first}), {limit}, {name}, {{}})", [body], carries)

    def while_loop(self) -> None:
        """It ends early or not, by what it carries."""
        b, carries, trips = self.b, self.carries(), self.trips()
        names, counters = (b.name("test"), b.name("body")), (b.name(), b.name())
        test, body = (Block(f"{name}(state)", f"{i}, {{}} = state") for name, i in zip(names, counters))
        with b.inside(test, trips):
            self.counter(counters[0])
            watched = b.converted(b.one_of(*self.enter(test, carries)), "i32")
            total = b.call("reduce_sum", watched, tuple(range(watched.rank)))
            limit = b.call("sub", f"i32({trips})", b.call("bitwise_and", total, "i32(3)"))
            test.returned = b.call("lt", counters[0], limit).name
        with b.inside(body, trips):
            self.counter(counters[1])
            self.fill(body, carries)
            body.returned = f"lax.add({counters[1]}, i32({b.one_of(1, 1, 2)})), {{}}"
        expression = f"lax.while_loop({names[0]}, {names[1]}, (i32(0), {{}}))"
        self.add(f"{b.name()}, {{}}", expression, [test, body], carries)

    def scan(self) -> None:
        b, carries = self.b, self.carries()
        most = max(self.trips(), 1)
        if b.chance(0.5):
            xs = b.pick(lambda x: x.rank and 0 < x.shape[0] <= 2 * most)
        else:
            xs = b.like(carries[0].dtype, (most, *b.one_of(carries[0].shape, carries[0].shape[1:])))
        name, row = b.name("body"), b.name()
        body = Block(f"{name}(state, {row})", "{} = state")
        with b.inside(body, xs.shape[0]):
            b.declare(row, b.evaluate(f"{xs}[0]"))
            self.fill(body, carries)
            stacked = [
                b.pick(lambda x: x.size * xs.shape[0] <= 2 * b.max_elements)
                for _ in range(b.one_of(0, 1, 1, 2))
            ]
            body.returned = f"{{}}, {as_tuple(stacked)}"
        options = f"reverse={b.chance(0.3)}, unroll={b.one_of(1, 1, 1, 2)}"
        pattern = f"{{}}, {as_tuple([b.name() for _ in stacked])}"
        self.add(pattern, f"lax.scan({name}, {{}}, {xs}, {options})", [body], carries)

    def branch(self) -> None:
        b, carries = self.b, self.carries()
        names = [b.name("branch") for _ in range(b.one_of(2, 2, 3, 4))]
        selector = b.position(len(names))
        blocks = [Block(f"{name}(state)", "{} = state") for name in names]
        for block in blocks:
            with b.inside(block, 1):
                self.fill(block, carries, repeated=False)
        if len(names) == 2:
            expression = f"lax.cond(lax.eq(lax.rem({selector}, i32(2)), i32(0)), {', '.join(names)}, {{}})"
        else:
            expression = f"lax.switch({selector}, {as_tuple(names)}, {{}})"
        self.add("{}", expression, blocks, carries)
