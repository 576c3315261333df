"""Writes an edited copy of a Llama-style checkpoint."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Config = dict[str, Any]
Weights = dict[str, np.ndarray]


def write_copy(
    model: str, folder: Path, layers: int | None, edit: Callable[[Config, Weights], None] | None = None
) -> Config:
    """In float32, and with only the first `layers` if that is given. `model` is a hub's name or a folder."""
    source = (
        Path(model) if Path(model).is_dir() else Path(snapshot_download(model, allow_patterns="config.json"))
    )
    for path in source.iterdir():
        if path.suffix in (".json", ".txt", ".jinja") and "safetensors" not in path.name:
            shutil.copyfile(path, folder / path.name)
    config: Config = json.loads((source / "config.json").read_text())
    count = min(layers or config["num_hidden_layers"], config["num_hidden_layers"])
    config |= {"num_hidden_layers": count, "torch_dtype": "float32"}
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    weights = {
        name: x.astype(np.float32)
        for path in source.glob("model*.safetensors")
        for name, x in load_file(path).items()
        if not name.startswith("model.layers.") or int(name.split(".")[2]) < count
    }
    if edit:
        edit(config, weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return config
