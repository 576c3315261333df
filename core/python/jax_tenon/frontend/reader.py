"""Walks MLIR functions and regions, and hands each operation to the reader for its name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from jaxlib.mlir import ir

from jax_tenon.errors import InvalidProgramError, UnsupportedError
from jax_tenon.frontend.attributes import Location, read_type
from jax_tenon.graph.builder import Builder, open_builder
from jax_tenon.graph.ir import Graph, Value
from jax_tenon.graph.ops import Op, TensorType
from jax_tenon.graph.rewrite import remake

# Takes the scope, the operation and its operands. A Python tuple stands for an MLIR tuple, and a
# list for several results.
OpReader: TypeAlias = Callable[..., Any]
READERS: dict[str, OpReader] = {}


def reads(*names: str) -> Callable[[OpReader], OpReader]:
    def register(reader: OpReader) -> OpReader:
        READERS.update({name if "." in name else f"stablehlo.{name}": reader for name in names})
        return reader

    return register


class _LocatedError(UnsupportedError):
    """Names its operation already, so the operations around it leave it alone."""


def leaves(values: Sequence[Any]) -> list[Value]:
    return [leaf for x in values for leaf in (leaves(x) if isinstance(x, tuple) else [x])]


def nest(types: Sequence[Any], values: Iterator[Value]) -> list[Any]:
    """The inverse of `leaves`, for these MLIR types."""
    return [tuple(nest(_members(t), values)) if isinstance(t, ir.TupleType) else next(values) for t in types]


def _members(type: Any) -> list[Any]:
    return [type.get_type(i) for i in range(type.num_types)]


class ModuleReader:
    def __init__(self, module: Any) -> None:
        self.module = module
        operations = (view.operation for view in module.body.operations)
        self.functions = {op.attributes["sym_name"].value: op for op in operations if op.name == "func.func"}
        self._graphs: dict[str, Graph | None] = {}
        self._types: dict[Any, TensorType] = {}

    def type(self, type: Any) -> TensorType:
        known = self._types.get(type)
        if known is None:
            known = self._types[type] = read_type(type)
        return known

    def leaf_types(self, types: Sequence[Any]) -> list[TensorType]:
        nested = (
            self.leaf_types(_members(t)) if isinstance(t, ir.TupleType) else [self.type(t)] for t in types
        )
        return [leaf for members in nested for leaf in members]

    def function(self, name: str) -> Graph:
        if name not in self._graphs:
            if name not in self.functions or not self.functions[name].regions[0].blocks:
                raise InvalidProgramError(f"the function {name} is not defined")
            self._graphs[name] = None
            self._graphs[name] = Scope(self, None).closed_region(self.functions[name].regions[0])
        graph = self._graphs[name]
        if graph is None:
            raise InvalidProgramError(f"the function {name} calls itself")
        return graph


class Scope:
    """The values of one region. What it uses from outside becomes extra parameters."""

    def __init__(self, module: ModuleReader, outer: Scope | None) -> None:
        self.module = module
        self._outer = outer
        self._values: dict[Any, Any] = {}
        self._captured: dict[Value, Value] = {}
        self._builder = Builder({})

    def result(self, op: Any, position: int = 0) -> TensorType:
        return self.module.type(op.results[position].type)

    def results(self, op: Any) -> list[TensorType]:
        return self.module.leaf_types([result.type for result in op.results])

    def regions(self, regions: Sequence[Any]) -> tuple[tuple[Graph, ...], list[Value]]:
        """Reads regions that all take, after their own arguments, the returned outer values."""
        scopes = [Scope(self.module, self) for _ in regions]
        results = [scope._read_with_parameters(region) for scope, region in zip(scopes, regions, strict=True)]
        captured = list(dict.fromkeys(value for scope in scopes for value in scope._captured))
        return tuple(s._finish(r, captured) for s, r in zip(scopes, results, strict=True)), captured

    def closed_region(self, region: Any) -> Graph:
        (graph,), captured = self.regions([region])
        if captured:
            raise UnsupportedError("a body that uses arrays from outside itself")
        return graph

    def read_block(self, block: Any, arguments: Sequence[Any]) -> list[Any]:
        """Reads the block into this scope, and returns what it returns."""
        values, builder = self._values, open_builder()
        values.update(zip(block.arguments, arguments, strict=True))
        *body, last = (view.operation for view in block.operations)
        for op in body:
            operands = [values[x] if x in values else self._capture(x) for x in op.operands]
            builder.origin = origin = Location(op)
            try:
                results = READERS.get(op.name, _unknown)(self, op, *operands)
            except _LocatedError:
                raise
            except UnsupportedError as error:
                raise _LocatedError(_describe(op, origin, str(error))) from None
            values.update(zip(op.results, results if isinstance(results, list) else [results], strict=True))
        return [values[x] if x in values else self._capture(x) for x in last.operands]

    def _read_with_parameters(self, region: Any) -> list[Value]:
        block = region.blocks[0]
        types = [argument.type for argument in block.arguments]
        with self._builder as builder:
            parameters = [builder.parameter(type) for type in self.module.leaf_types(types)]
            return leaves(self.read_block(block, nest(types, iter(parameters))))

    def _capture(self, key: Any) -> Any:
        outer = self._outer
        assert outer is not None
        self._values[key] = self._adopt(outer._values[key] if key in outer._values else outer._capture(key))
        return self._values[key]

    def _adopt(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._adopt, value))
        if value.op is Op.CONSTANT:
            with self._builder:
                return remake(value, ())
        if value not in self._captured:
            self._captured[value] = Value(Op.PARAMETER, (), *value.type)
        return self._captured[value]

    def _finish(self, results: list[Value], captured: list[Value]) -> Graph:
        for value in captured:
            parameter = self._adopt(value)
            parameter.attribute = len(self._builder.parameters)
            self._builder.parameters.append(parameter)
        return self._builder.finish(results)


def _unknown(*_: Any) -> Any:
    raise UnsupportedError("")


def _describe(op: Any, origin: Location, cause: str) -> str:
    operands, results = (", ".join(str(x.type) for x in values) for values in (op.operands, op.results))
    where = f" at {origin.line}" if origin.line else ""
    return f"Tenon does not support {op.name} ({operands}) -> ({results}){where}{': ' * bool(cause)}{cause}"
