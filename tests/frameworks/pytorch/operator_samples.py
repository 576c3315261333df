"""Runs PyTorch's own operator samples through `torch.compile`, beside eager mode.

python operator_samples.py [--every N] [--samples N] [--types float32,int64] [NAME ...]
"""

import argparse
import itertools
import logging
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from jax_tenon.torch_bridge import backend
from jax_tenon.torch_bridge.partition import Partition

# Their results are not defined, or depend on the sizes of the storage that a graph does not see.
UNDEFINED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
UNDEFINED |= {"resize_", "resize_as_", "as_strided", "as_strided_copy", "as_strided_scatter"}
# Eager mode orders equal elements as it likes, and leaves noise in the gradient of a norm of one element.
_COARSE = torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float16
UNDEFINED_FOR = set(itertools.product(("topk", "sort", "argsort"), _COARSE))
NOISE = {"native_layer_norm": 1e-4, "nn.functional.layer_norm": 1e-4}
TOLERANCES = {torch.float64: 1e-7, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def _call(op, sample, leaves, compile_with):
    """The op's results, and the gradients of a weighted sum of them."""
    spec = pytree.tree_structure((sample.input, sample.args, sample.kwargs))
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    tensors = [leaves[i].detach().requires_grad_(leaves[i].requires_grad) for i in places]

    def function(*tensors):
        given = dict(zip(places, tensors))
        first, args, kwargs = pytree.tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], spec)
        return op.op(first, *args, **kwargs)

    if compile_with:  # AOTAutograd alone, since Dynamo would only find the one call
        function = compile_with(function)
    torch.manual_seed(0)
    results = [x for x in pytree.tree_leaves(function(*tensors)) if isinstance(x, torch.Tensor)]
    outputs, inputs = ([x for x in xs if x.requires_grad] for xs in (results, tensors))
    if outputs and inputs:
        weights = [torch.linspace(0.5, 1.5, x.numel()).reshape(x.shape).to(x.dtype) for x in outputs]
        results += torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)
    return results


def _compiler(lowered, is_tenon=True):
    def compile_aten(module, examples):
        if not is_tenon:
            return backend.make_boxed_func(module.forward)
        lowered.append(not Partition(module).unlowered)
        return backend.compile_aten(module, examples)

    table = backend.decompositions() if is_tenon else None
    return lambda f: torch._functorch.aot_autograd.aot_function(f, compile_aten, decompositions=table)


def _assert_close(found, expected, dtype, noise):
    tolerance = TOLERANCES.get(dtype, 2e-4)
    for x, y in zip(found, expected, strict=True):
        is_exact = not (y.is_floating_point() or y.is_complex())
        finite = (
            y.detach().to_dense().abs().nan_to_num(0, 0) if not is_exact and y.numel() else torch.zeros(1)
        )
        rtol, atol = (0, 0) if is_exact else (tolerance, tolerance * min(float(finite.max()), 10) + noise)
        torch.testing.assert_close(x, y, rtol=rtol, atol=atol, equal_nan=True)


def check(op, dtype, most):
    """Counts the samples by outcome, and returns the first failure."""
    outcomes, failure, noise = Counter(), None, NOISE.get(op.name, 1e-6)
    if dtype not in op.supported_dtypes("cpu") or (op.name, dtype) in UNDEFINED_FOR:
        return outcomes, failure
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=has_gradient), 200))
    for sample in samples[:: -(-len(samples) // most) or 1]:
        leaves, lowered = pytree.tree_leaves((sample.input, sample.args, sample.kwargs)), []
        try:
            expected = _call(op, sample, leaves, None)
        except Exception:
            continue
        try:
            _assert_close(_call(op, sample, leaves, _compiler(lowered)), expected, dtype, noise)
            outcomes["on Tenon" if all(lowered) else "partly in PyTorch"] += 1
        except Exception as error:
            try:
                _assert_close(
                    _call(op, sample, leaves, _compiler([], is_tenon=False)), expected, dtype, noise
                )
            except Exception:
                outcomes["beyond AOTAutograd"] += 1
            else:
                outcomes["failed"] += 1
                failure = failure or f"{op.full_name} {dtype}: {error!r:.400}\n    {sample.summary():.400}"
    return outcomes, failure


def operators(every=1, first=0):
    return [op for op in op_db if op.name not in UNDEFINED][first::every]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--samples", type=int, default=6, help="at most this many for each op and type")
    parser.add_argument("--types", default="float32,int64")
    options, total = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    for op in operators(options.every, options.first):
        for dtype in (getattr(torch, name) for name in options.types.split(",")):
            if not options.names or op.name in options.names:
                outcomes, failure = check(op, dtype, options.samples)
                total += outcomes
                if failure:
                    print(failure, flush=True)
    print("In PyTorch:", *sorted(backend.noticed))
    print(", ".join(f"{count} {outcome}" for outcome, count in total.most_common()))
    return int(total["failed"] > 0 or not total["on Tenon"])


if __name__ == "__main__":
    sys.exit(main())
