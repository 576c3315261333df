"""Writes a fine-tuned model as Hugging Face stores one, which is what generate.py reads."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from post_training.base import Base
from post_training.model import Policy

DOCUMENTS = ("config", "tokenizer", "tokenizer_config")


def describe_tiny(model: Base) -> dict[str, Any]:
    shape, tokens = model.policy.shape, [f"<0x{byte:02X}>" for byte in range(256)]
    config = {
        "model_type": "llama",
        "num_hidden_layers": shape.layers,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "max_position_embeddings": shape.max_positions,
        "rope_theta": shape.rope_theta,
        "rms_norm_eps": shape.norm_epsilon,
    }
    vocabulary = {token: byte for byte, token in enumerate(tokens)}
    tokenizer = {
        "version": "1.0",
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []},
        "decoder": {"type": "ByteFallback"},
    }
    return {"config": config, "tokenizer": tokenizer, "tokenizer_config": {"eos_token": tokens[model.end]}}


def save(model: Base, trained: Policy, question: str, folder: Path) -> None:
    """The adapters are merged in, and the chat template puts a text as it was put in training."""
    if model.folder:
        documents = {name: json.loads((model.folder / f"{name}.json").read_bytes()) for name in DOCUMENTS}
    else:
        documents = describe_tiny(model)
    before, after = model.template.split("{}")
    before, after = (json.dumps(part, ensure_ascii=False) for part in (before, f" {question}{after}"))
    documents["tokenizer_config"]["chat_template"] = f"{{{{ {before} + messages[-1].content + {after} }}}}"
    documents["config"]["torch_dtype"] = "float32"
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document, ensure_ascii=False), encoding="utf-8")
    arrays = {f"{name}.weight": np.ascontiguousarray(array) for name, array in trained.merged().items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors", metadata={"format": "pt"})
