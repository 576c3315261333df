"""The backend that `torch.compile(model, backend="tenon")` finds through its entry point."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from jax_tenon.torch_bridge.decompositions import decompositions
from jax_tenon.torch_bridge.partition import Partition
from jax_tenon.torch_bridge.segment import default_device

_logger = logging.getLogger("jax_tenon")
noticed: set[str] = set()


def compile_graph(module: GraphModule, example_inputs: Sequence[Any], **_: Any) -> Any:
    """AOTAutograd removes mutation and derives the backward graph. Inductor's options are ignored."""
    default_device()
    backend = aot_autograd(
        fw_compiler=compile_aten,
        decompositions=decompositions(),
        partition_fn=min_cut_rematerialization_partition,
    )
    return backend(module, example_inputs)


def compile_aten(module: GraphModule, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
    partition = Partition(module)
    if names := sorted({str(node.target) for node in partition.unlowered} - noticed):
        noticed.update(names)
        _logger.warning("These ops run in PyTorch, and not on Tenon: %s", ", ".join(names))
    boxed: Callable[[list[Any]], Any] = make_boxed_func(partition.build().forward)
    return boxed
