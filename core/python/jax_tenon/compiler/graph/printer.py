"""Prints the graph IR as text, for dumps and error messages."""

from __future__ import annotations

from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.ops import Op


def format_graph(graph: Graph, indent: str = "") -> str:
    names: dict[Value, str] = {p: f"p{i}" for i, p in enumerate(graph.parameters)}
    lines = [f"{indent}({', '.join(f'{names[p]}: {p.type}' for p in graph.parameters)}) {{"]
    for number, value in enumerate(graph.values):
        if value.op is Op.RESULT:
            names[value] = f"{names[value.operands[0]]}.{value.position}"
            continue
        names[value] = f"v{number}"
        operands = ", ".join(names[x] for x in value.operands)
        attribute = "" if value.attribute is None else f" {value.attribute}"
        lines.append(f"{indent}  v{number}: {value.types or value.type} = {value.op}({operands}){attribute}")
        lines += [format_graph(region, indent + "    ") for region in value.regions]
    lines += [f"{indent}  return {', '.join(names[x] for x in graph.results)}", f"{indent}}}"]
    return "\n".join(lines)
