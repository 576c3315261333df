"""The dense core programs as PyTorch's users write them, on the arguments of the JAX ones.

Each takes `jit`, which is torch.compile or does nothing, and returns a function that gives the JAX
program's outputs in their order. Putting arguments in PyTorch's layouts is not timed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

Jit = Callable[[Any], Any]
Run = Callable[[], list[torch.Tensor]]


def _value_and_grad(loss: Callable[[], torch.Tensor], parameters: list[torch.Tensor]) -> Run:
    for parameter in parameters:
        parameter.requires_grad_()

    def run() -> list[torch.Tensor]:
        value = loss()
        return [value, *torch.autograd.grad(value, parameters)]

    return run


def _attend(*heads: torch.Tensor) -> torch.Tensor:
    queries, keys, values = (x.transpose(1, 2) for x in heads)
    return functional.scaled_dot_product_attention(queries, keys, values, is_causal=True).transpose(1, 2)


def matmul(jit: Jit, a: Any, b: Any) -> Run:
    multiply = jit(lambda a, b: a @ b)
    return lambda: [multiply(a, b)]


def causal_attention(jit: Jit, *heads: Any) -> Run:
    attend = jit(_attend)
    return lambda: [attend(*heads)]


def transformer_step(jit: Jit, parameters: Any, tokens: Any) -> Run:
    table, blocks = parameters

    def loss() -> torch.Tensor:
        x = functional.embedding(tokens[:, :-1], table)
        for gain, qkv, out, up, down in blocks:
            heads = (functional.layer_norm(x, gain.shape, gain) @ qkv).unflatten(2, (12, 64))
            x = x + _attend(*heads.chunk(3, 2)).reshape(x.shape) @ out
            hidden = functional.layer_norm(x, gain.shape, gain) @ up
            x = x + functional.gelu(hidden, approximate="tanh") @ down
        return functional.cross_entropy((x @ table.T).flatten(0, 1), tokens[:, 1:].flatten())

    return _value_and_grad(jit(loss), [table, *(w for block in blocks for w in block)])


def convnet_step(jit: Jit, parameters: Any, images: Any, labels: Any) -> Run:
    kernels = [k.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last) for k in parameters[0]]
    head, images = parameters[1], images.permute(0, 3, 1, 2)

    def loss() -> torch.Tensor:
        x = images
        for kernel in kernels:
            x = functional.max_pool2d(functional.conv2d(x, kernel, padding=1).relu(), 2)
        return functional.cross_entropy(x.mean((2, 3)) @ head, labels)

    step = _value_and_grad(jit(loss), [*kernels, head])
    return lambda: [y.permute(2, 3, 1, 0) if y.ndim == 4 else y for y in step()]


def decode_bf16(jit: Jit, layers: Any, x: Any) -> Run:
    layers = [[w.T.contiguous() for w in layer] for layer in layers]

    # PyTorch has no product of f32 by bf16, so activations are rounded instead of weights widened.
    @jit
    def step(x: torch.Tensor) -> torch.Tensor:
        for gate, up, down in layers:
            h = functional.rms_norm(x, x.shape[1:], eps=1e-5).bfloat16()
            hidden = functional.silu(functional.linear(h, gate)) * functional.linear(h, up)
            x = x + functional.linear(hidden, down)
        return x

    return lambda: [step(x)]


def experts(jit: Jit, x: Any, router: Any, gate: Any, up: Any, down: Any) -> Run:
    @jit
    def run(x: torch.Tensor) -> torch.Tensor:
        share, chosen = (x @ router).softmax(-1).topk(2)
        order = chosen.flatten().argsort(stable=True)
        groups = x[order // 2].split(chosen.flatten().bincount(minlength=len(gate)).tolist())
        mixed = [
            (functional.silu(rows @ g) * (rows @ u)) @ d for rows, g, u, d in zip(groups, gate, up, down)
        ]
        return torch.zeros_like(x).index_add_(0, order // 2, torch.cat(mixed) * share.flatten()[order, None])

    return lambda: [run(x)]


PROGRAMS: dict[str, Callable[..., Run]] = {
    f"dense/{make.__name__}": make
    for make in (matmul, causal_attention, transformer_step, convnet_step, decode_bf16, experts)
}


def _tensors(tree: Any) -> Any:
    if not isinstance(tree, np.ndarray):
        return [_tensors(branch) for branch in tree]
    if tree.dtype == np.uint16:
        return torch.tensor(tree).view(torch.bfloat16)
    return torch.tensor(tree, dtype=torch.int64 if tree.dtype.kind == "i" else None)


def describe() -> str:
    return f"PyTorch {torch.__version__} ({torch.get_num_threads()} threads)"


def names() -> list[str]:
    return list(PROGRAMS)


def program(name: str, arguments: Any, compiled: bool) -> tuple[Run, dict[str, Any]]:
    run = PROGRAMS[name](torch.compile if compiled else lambda function: function, *_tensors(arguments))
    return run, {"outputs": [output.detach().numpy() for output in run()]}
