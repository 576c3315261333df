"""`torch.compile(backend="tenon")` gives PyTorch's results, with PyTorch's own semantics."""

import copy
import gc
import os
import subprocess
import sys
import weakref

import jax
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from jax_tenon.torch_bridge import tensors


def compiled(function, **options):
    return torch.compile(function, backend="tenon", **options)


def run_python(script, **settings):
    return subprocess.run(
        [sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True
    )


def test_it_needs_no_import_and_changes_no_global_state():
    done = run_python(
        "import torch; f = torch.compile(lambda x: x * 2, backend='tenon')\n"
        "assert f(torch.tensor([2**40])).item() == 2**41\n"
        "import jax; assert not jax.config.jax_enable_x64\n"
        "assert torch._C._get_privateuse1_backend_name() == 'privateuseone'"
    )
    assert done.returncode == 0, done.stderr


def test_it_refuses_to_pass_work_to_stock_jax():
    done = run_python(
        "import torch; torch.compile(torch.sin, backend='tenon')(torch.ones(2))", JAX_PLATFORMS="cpu"
    )
    assert done.returncode and "is not Tenon's" in done.stderr


def test_64_bits_survive(on_tenon):
    x, n = torch.tensor([1 + 2**-40], dtype=torch.float64), torch.tensor([2**60 + 1])
    assert_close(compiled(lambda x, n: (x - 1, n // 3))(x, n), (x - 1, n // 3), rtol=0, atol=0)


def test_mutation_of_inputs_views_and_buffers(on_tenon):
    def step(module, x, total):
        x[:, 1].mul_(2)
        total += module(x).sum()
        return x[1:], x.clone()

    ours, theirs = (
        copy.deepcopy((nn.BatchNorm1d(3), torch.arange(12.0).view(4, 3), torch.ones(()))) for _ in "ab"
    )
    with torch.no_grad():
        (view, clone), expected = compiled(step)(*ours), step(*theirs)
    assert_close(
        (view, clone, ours[1:], ours[0].state_dict()), (*expected, theirs[1:], theirs[0].state_dict())
    )
    ours[1].zero_()
    assert not view.any() and clone.any()


def test_results_are_distinct_and_may_be_changed(on_tenon):
    x = torch.randn(3, 4, requires_grad=True)
    first, second = compiled(lambda x: (x.t().sin(), x.t().sin()))(x)
    first.mul_(0)
    (first + second).sum().backward()
    assert_close((second, x.grad), (x.t().sin(), x.cos()))


LAYOUTS = {
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x[:, 1:, ::2],
    "expanded": lambda x: x[:1].expand(5, -1, -1, -1),
    "empty": lambda x: x[:0],
    "unaligned": lambda x: torch.frombuffer(bytearray(3) + x.numpy().tobytes(), dtype=x.dtype, offset=3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_are_those_of_eager_mode(on_tenon, layout):
    def function(x):
        y = x.tanh() + 1
        return y, y.flatten()[::2], y.sum(-1)

    x = LAYOUTS[layout](torch.randn(2, 3, 4, 5))
    assert_close(compiled(function)(x), function(x), check_stride=layout != "empty")


def test_weights_are_shared_and_never_stale_or_kept_alive(on_tenon):
    layer, x = nn.Linear(512, 512), torch.randn(100, 512)
    function = compiled(layer)
    shared = tensors.share(layer.weight.t(), jax.devices()[0])
    assert shared.array.unsafe_buffer_pointer() == layer.weight.data_ptr()
    with torch.no_grad():
        for change in [lambda w: None] * 4 + [
            lambda w: w.data.neg_(),
            lambda w: setattr(w, "data", w.data * 2),
        ]:
            change(layer.weight)
            assert_close(function(x), layer(x), atol=1e-4, rtol=1e-4)
        storage = weakref.ref(x.untyped_storage())
        del x
        gc.collect()
    assert storage() is None


def test_changing_shapes_and_scalars(on_tenon):
    def function(x, shift, factor):
        return x[1:].reshape(-1, 2).cumsum(0) * factor + shift + x.shape[0]

    ours = compiled(function, dynamic=True)
    for rows, shift, factor in (5, 2, 0.5), (9, 3, 1.5), (9, 2**40, -0.0), (2, 4, 2.5), (1, 7, 3.0):
        x = torch.randn(rows, 6, requires_grad=True)
        results = [f(x, shift, factor) for f in (ours, function)]
        assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in results))


def test_graph_breaks(on_tenon):
    def function(x):
        y = x.exp()
        return y.sqrt() if y.sum().item() > 4 else -y

    for x in torch.ones(3), -torch.ones(3):
        assert_close(compiled(function)(x), function(x))


def test_one_notice_names_an_op_that_pytorch_runs(caplog):
    def function(x):
        return torch.special.airy_ai(torch.special.airy_ai(x * 2) + x).t().exp()

    for x in torch.randn(3, 2), torch.randn(4, 5):
        assert_close(compiled(function)(x), function(x))
    (notice,) = (x.getMessage() for x in caplog.records if x.name == "jax_tenon")
    assert "special_airy_ai" in notice and "exp" not in notice


def test_a_seed_gives_the_dropout_of_eager_mode():
    model, x = (
        nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.3), nn.Linear(64, 8), nn.Dropout(0.5)),
        torch.randn(16, 8),
    )
    results = []
    for function in compiled(model), model:
        torch.manual_seed(1)
        y = function(x)
        results.append((y, torch.autograd.grad(y.square().sum(), list(model.parameters()))))
    assert_close(*results)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x, i: nn.functional.embedding(i, x), IndexError),
        (lambda x, i: x[i], IndexError),
        (lambda x, i: x.gather(0, i[:, None]), RuntimeError),
        (lambda x, i: 10 // (i - 4), RuntimeError),
    ],
)
def test_bad_values_raise_as_in_eager_mode(function, error):
    x, ours = torch.randn(4, 2), compiled(function)
    assert_close(ours(x, torch.tensor([0, 3])), function(x, torch.tensor([0, 3])))
    for each in ours, function:
        with pytest.raises(error):
            each(x, torch.tensor([0, 4]))


@pytest.mark.parametrize(
    ("keys", "is_causal", "is_masked"), [(20, True, False), (400, False, True), (400, True, False)]
)
def test_attention_with_shared_heads_and_hidden_rows(on_tenon, keys, is_causal, is_masked):
    operands = [torch.randn(2, heads, keys, 16, requires_grad=True) for heads in (4, 2, 2)]
    mask = (
        torch.arange(keys) < torch.arange(keys)[:, None] if is_masked else None
    )  # the first row sees nothing

    def function(*operands):
        return nn.functional.scaled_dot_product_attention(
            *operands, mask, is_causal=is_causal, enable_gqa=True
        )

    results = (f(*operands) for f in (compiled(function), function))
    assert_close(
        *((y, torch.autograd.grad(y.square().sum(), operands)) for y in results), atol=1e-4, rtol=1e-4
    )
