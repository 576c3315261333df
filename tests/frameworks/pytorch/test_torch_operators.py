"""A sample of PyTorch's operator samples. `operator_samples.py` runs them all."""

from collections import Counter

import operator_samples
import pytest
import torch

from jax_tenon.torch_bridge.lowerings import LOWERINGS

pytestmark = pytest.mark.filterwarnings("ignore")


def test_every_lowering_names_a_real_op():
    for name in LOWERINGS:
        space, op, overload = name.split(".")
        assert str(getattr(getattr(getattr(torch.ops, space), op), overload)) == name


@pytest.mark.parametrize(("dtype", "first"), [(torch.float32, 0), (torch.int64, 3)])
def test_operator_samples(dtype, first):
    results = [operator_samples.check(op, dtype, 2) for op in operator_samples.operators(7, first)]
    assert not [failure for _, failure in results if failure]
    outcomes = sum((counts for counts, _ in results), Counter())
    assert outcomes["on Tenon"] > outcomes.total() / 2
