"""Runs models from the hub through `torch.compile(model, backend="tenon")`, checked against eager PyTorch."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

MODELS = {
    "BERT": ("google-bert/bert-base-uncased", transformers.AutoModel),
    "ViT": ("google/vit-base-patch16-224", transformers.AutoModelForImageClassification),
    "GPT-2": ("openai-community/gpt2", transformers.AutoModelForCausalLM),
    "Whisper": ("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq),
    "ResNet-50": ("microsoft/resnet-50", transformers.AutoModelForImageClassification),
}
TOLERANCE = 1e-3  # of the largest element
# Rounding flips a few ReLUs, so eager mode's own gradients of ResNet-50 are up to 2e-3 from float64's.
GRADIENT_TOLERANCE = 1e-2
TURNS = 5


def inputs_of(model: Any, batch: int) -> dict[str, Any]:
    torch.manual_seed(0)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(batch, 3, 224, 224)}
    tokens = torch.randint(model.config.vocab_size, (batch, 128))
    if model.main_input_name == "input_ids":
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
    sound = torch.randn(batch, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return {"input_features": sound, "decoder_input_ids": tokens[:, :32], "use_cache": False}


def infer(function: Any, _: Any, inputs: dict[str, Any]) -> list[torch.Tensor]:
    with torch.no_grad():
        return [function(**inputs)[0]]


def train(function: Any, model: Any, inputs: dict[str, Any]) -> list[torch.Tensor]:
    model.zero_grad()
    function(**inputs)[0].square().mean().backward()
    # Under torch.compile, a weight that feeds only an unused result gets zeros, where eager mode gives None.
    return [x.new_zeros(()) if x.grad is None else x.grad for x in model.parameters()]


def timed(action: Callable[[], Any]) -> tuple[Any, float]:
    time.sleep(0.05)  # the other side's idle threads stop spinning
    started = time.perf_counter()
    return action(), time.perf_counter() - started


def race(name: str, options: argparse.Namespace) -> dict[str, float]:
    """The seconds of each side's fastest call, and of its first."""
    torch.compiler.reset()
    place, kind = MODELS[name]
    model = kind.from_pretrained(place).eval()
    functions = {"eager": model, "tenon": torch.compile(model, backend="tenon")}
    if options.compare:
        functions["inductor"] = torch.compile(model)
    step, inputs = train if options.train else infer, inputs_of(model, options.batch)
    steps, row = {side: partial(step, f, model, inputs) for side, f in functions.items()}, {}
    expected = steps["eager"]()
    scale = max(float(x.abs().max()) for x in expected)
    for side, action in steps.items():
        found, row[f"{side}_first"] = timed(action)
        error = max(float((x - y).abs().max()) for x, y in zip(found, expected, strict=True))
        if not error <= (GRADIENT_TOLERANCE if options.train else TOLERANCE) * scale:
            sys.exit(f"{name} on {side} differs from eager mode by {error:.3g}, of {scale:.3g}.")
    turns = [{side: timed(action)[1] for side, action in steps.items()} for _ in range(TURNS)]
    return row | {side: min(turn[side] for turn in turns) for side in steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--train", action="store_true", help="compute gradients too, and check those")
    parser.add_argument("--compare", action="store_true", help="also run Inductor, and compile with no cache")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    options, rows = parser.parse_args(), {}
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        if options.compare:
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TENON_CACHE="off")
        for name in options.models:
            row = rows[name] = race(name, options)
            ratios = (f"{row[x] / row['tenon']:.2f}x {x}" for x in ("eager", "inductor") if x in row)
            print(f"{name}: {row['tenon'] * 1e3:.0f} ms on Tenon, {', '.join(ratios)}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
