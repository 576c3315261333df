"""Cuts an ATen graph into segments for Tenon, with the ops that PyTorch must run between them.

Nodes fall into phases: even ones are PyTorch's, and odd ones are segments. A view, a size or an empty tensor
has no phase. It is repeated on each side that uses it, so a view never leaves a segment as a copy.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from jax_tenon.torch_bridge.lowerings import lowering_of
from jax_tenon.torch_bridge.segment import Segment
from jax_tenon.torch_bridge.tracing import is_scalar, is_size_arithmetic


def _floats(node: Node) -> bool:
    lowering = lowering_of(node)
    is_free = lowering is not None and (lowering.kind == "view" or str(node.target).startswith("aten.empty"))
    return is_free or is_size_arithmetic(node)


def _mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


class Partition:
    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self._phases: dict[Node, int] = {}  # for one that floats, the latest that it depends on
        self._floating: set[Node] = set()
        self._assign_phases()
        self._graph, self._copies = Graph(), dict[Node, Any]()

    def _assign_phases(self) -> None:
        """PyTorch's ops keep their order, which decides their random numbers, and otherwise run early."""
        segment, host = 1, 0
        for node in self._module.graph.nodes:
            phase = max((self._phases[x] for x in node.all_input_nodes), default=0)
            if node.target is operator.getitem:
                self._floating.update([node] * (node.args[0] in self._floating))
            elif _floats(node):
                self._floating.add(node)
            elif lowering_of(node):
                phase = segment = max(segment, phase | 1)
            elif _mutates(node) or node.op == "output":
                phase = host = max(host, segment + 1)
                segment = host + 1
            elif node.op != "placeholder":
                phase = host = max(host, phase + phase % 2)
            self._phases[node] = phase

    @property
    def unlowered(self) -> list[Node]:
        """The ops that compute tensors in PyTorch."""
        calls = (x for x in self._phases if x.op == "call_function" and x.target is not operator.getitem)
        on_host = (x for x in calls if x not in self._floating and self._phases[x] % 2 == 0)
        return [x for x in on_host if x.meta.get("val") is not None and not is_scalar(x)]

    def build(self) -> GraphModule:
        """The graph with one call in place of each segment."""
        phases: dict[int, list[Node]] = {}
        for node, phase in self._phases.items():
            if node not in self._floating:
                phases.setdefault(phase, []).append(node)
        segments = {phase: self._extent(nodes, phase) for phase, nodes in phases.items() if phase % 2}
        on_host = [x for phase, nodes in phases.items() if phase % 2 == 0 for x in nodes]
        wanted = [y for x in on_host for y in x.all_input_nodes] + [
            x for _, xs in segments.values() for x in xs
        ]
        leaving = self._through_floating(wanted)
        for phase in sorted(phases):
            if phase in segments:
                self._call(*segments[phase], [x for x in phases[phase] if x in leaving])
            else:
                for node in phases[phase]:
                    self._copy(node)
        return GraphModule(self._module, self._graph)

    def _through_floating(self, nodes: list[Node]) -> set[Node]:
        found = set(nodes)
        for node in nodes:  # which grows
            if node in self._floating:
                nodes += [x for x in node.all_input_nodes if x not in found]
                found.update(node.all_input_nodes)
        return found

    def _extent(self, own: list[Node], phase: int) -> tuple[list[Node], list[Node]]:
        """The segment's nodes, with the floating ones that it repeats, and its inputs."""
        members, inputs, pending = set(own), dict[Node, None](), list(own)
        for node in pending:  # which grows
            for x in node.all_input_nodes:
                if x not in self._floating or (is_scalar(x) and self._phases[x] < phase):
                    inputs.update(dict.fromkeys([x] * (x not in members)))
                elif x not in members:
                    members.add(x)
                    pending.append(x)
        return [x for x in self._phases if x in members], list(inputs)

    def _copy(self, node: Node) -> Any:
        if node not in self._copies:
            self._copies[node] = self._graph.node_copy(node, self._copy)
        return self._copies[node]

    def _call(self, nodes: list[Node], inputs: list[Node], leaving: list[Node]) -> None:
        outputs = [x for x in leaving if x.meta.get("val") is not None]
        self._copies.update(dict.fromkeys(leaving))
        segment = Segment(nodes, inputs, outputs)

        def run_segment(*arguments: Any) -> list[torch.Tensor]:
            return segment.run(*arguments)

        call = self._graph.call_function(run_segment, tuple(map(self._copy, inputs)))
        for position, node in enumerate(outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (call, position))
