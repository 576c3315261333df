"""Small copies of well-known architectures, compiled and taken out as JAX functions."""

import jax
import numpy as np
import pytest
import torch
import transformers as hub
from torch import nn
from torch.testing import assert_close

from jax_tenon import TenonError
from jax_tenon.pytorch import to_jax

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
TOKENS = {
    "input_ids": torch.arange(24).view(2, 12),
    "attention_mask": torch.arange(24).view(2, 12).lt(20).long(),
}
IMAGES = {"pixel_values": torch.linspace(-9, 9, 6144).sin().view(2, 3, 32, 32)}
WHISPER = {
    f"{part}_{name}": n
    for part in ("encoder", "decoder")
    for name, n in (("layers", 1), ("attention_heads", 2))
}
MODELS = {
    "BERT": (hub.BertConfig(vocab_size=50, **SMALL), TOKENS),
    "ViT": (hub.ViTConfig(image_size=32, patch_size=8, **SMALL), IMAGES),
    "GPT-2": (hub.GPT2Config(n_embd=32, n_layer=1, n_head=2, use_cache=False), TOKENS),
    "Llama": (hub.LlamaConfig(vocab_size=50, num_key_value_heads=1, use_cache=False, **SMALL), TOKENS),
    "Whisper": (
        hub.WhisperConfig(d_model=32, max_source_positions=10, use_cache=False, **WHISPER),
        {
            "input_features": torch.linspace(-9, 9, 3200).view(2, 80, 20),
            "decoder_input_ids": TOKENS["input_ids"],
        },
    ),
    "ResNet": (hub.ResNetConfig(embedding_size=16, hidden_sizes=[64, 64], depths=[1, 1]), IMAGES),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step(on_tenon, name):
    config, inputs = MODELS[name]
    model = hub.AutoModel.from_config(config).train(name == "ResNet")  # which has batch norms and no dropout
    weights, results = [x for x in model.parameters() if x.requires_grad], []
    for function in torch.compile(model, backend="tenon"), model:
        y = function(**inputs)[0]
        loss = (y * torch.linspace(-1, 1, y.numel()).view(y.shape)).mean()
        results.append((y, torch.autograd.grad(loss, weights, materialize_grads=True)))
    assert_close(*results, atol=1e-4, rtol=1e-3)


def test_a_model_becomes_a_jax_function_with_gradients():
    config, inputs = MODELS["BERT"]
    model = hub.AutoModel.from_config(config).eval()
    function, weights = to_jax(model, **inputs)
    other = {name: x.flip(0) for name, x in inputs.items()}
    model(**other).pooler_output.sum().backward()
    arrays = {name: x.numpy() for name, x in other.items()}
    gradients = jax.jit(
        jax.grad(lambda weights: function(weights, **arrays)["pooler_output"].sum(), allow_int=True)
    )(weights)
    for name, x in model.named_parameters():
        np.testing.assert_allclose(gradients[name], x.grad, atol=1e-4, rtol=1e-3)
    with pytest.raises(ValueError, match=r"input_ids of \(2, 12\)"):
        function(weights, **{name: x[:1] for name, x in arrays.items()})


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("module", "x", "cause"),
    [
        (nn.BatchNorm1d(2), torch.randn(3, 2), "cannot change running_mean"),
        (Applying(torch.special.airy_ai), torch.randn(3), "no form in JAX: aten.special_airy_ai"),
        (Applying(lambda n: n * n // 7), torch.tensor([1 << 20]), "jax_enable_x64"),
    ],
)
def test_what_has_no_faithful_jax_function_is_refused(module, x, cause):
    with pytest.raises(TenonError, match=cause):
        to_jax(module, x)
