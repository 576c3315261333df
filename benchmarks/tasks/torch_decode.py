"""The demo's model in PyTorch, with a cache of fixed size so that one compiled step serves every token."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn import functional


class Model:
    def __init__(self, folder: Path, dtype: torch.dtype, positions: int) -> None:
        config = json.loads((folder / "config.json").read_text())
        stored = load_file(folder / "model.safetensors")
        weights = {name.removesuffix(".weight"): w.to(dtype, copy=True) for name, w in stored.items()}
        self.embedding, self.last_norm = weights["model.embed_tokens"], weights["model.norm"]
        self.head = weights.get("lm_head", self.embedding)
        self.epsilon, self.kv_heads = config["rms_norm_eps"], config["num_key_value_heads"]
        self.head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self.layers = []
        for index in range(config["num_hidden_layers"]):
            prefix = f"model.layers.{index}."
            layer = {name.rpartition(".")[2]: w for name, w in weights.items() if name.startswith(prefix)}
            for cache in ("keys", "values"):
                layer[cache] = torch.zeros(1, self.kv_heads, positions, self.head_size, dtype=dtype)
            self.layers.append(layer)
        self.positions = torch.arange(positions)
        frequencies = config["rope_theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        angles = self.positions[:, None] * frequencies
        self.cos = torch.cat([angles.cos(), angles.cos()], 1).to(dtype)
        self.sin = torch.cat([-angles.sin(), angles.sin()], 1).to(dtype)

    def norm(self, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, scale.shape, scale, self.epsilon)

    def step(self, token: torch.Tensor, position: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, cos, sin = self.embedding[token], self.cos[position], self.sin[position]
        visible = self.positions <= position[:, None]
        for layer in self.layers:
            h = self.norm(x, layer["input_layernorm"])
            queries, key, value = (
                functional.linear(h, layer[name]).view(1, self.kv_heads, -1, self.head_size)
                for name in ("q_proj", "k_proj", "v_proj")
            )
            queries, key = (y * cos + y.roll(self.head_size // 2, -1) * sin for y in (queries, key))
            layer["keys"][:, :, position] = key
            layer["values"][:, :, position] = value
            mixed = functional.scaled_dot_product_attention(queries, layer["keys"], layer["values"], visible)
            x = x + functional.linear(mixed.reshape(1, -1), layer["o_proj"])
            h = self.norm(x, layer["post_attention_layernorm"])
            gate = functional.silu(functional.linear(h, layer["gate_proj"]))
            x = x + functional.linear(gate * functional.linear(h, layer["up_proj"]), layer["down_proj"])
        return functional.linear(self.norm(x, self.last_norm), self.head).argmax(-1), position + 1


def decoder(
    folder: str, prompt: list[int], count: int, positions: int, dtype: str, compiled: bool
) -> tuple[Callable[[], object], dict[str, Any]]:
    torch.set_grad_enabled(False)
    model = Model(Path(folder), getattr(torch, dtype), positions)
    step = torch.compile(model.step, fullgraph=True, dynamic=False) if compiled else model.step
    for position, known in enumerate(prompt[:-1]):
        step(torch.tensor([known]), torch.tensor([position]))

    def run() -> list[int]:
        token, position, tokens = torch.tensor(prompt[-1:]), torch.tensor([len(prompt) - 1]), []
        for _ in range(count):
            token, position = step(token, position)
            tokens.append(token.item())
        return tokens

    return run, {"tokens": run()}
