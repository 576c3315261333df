"""Trains a dense model and a mixture of experts with MaxText, sharded over four CPU devices."""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
from importlib.resources import files
from pathlib import Path

import comparison
import jax

COMMON = """
    hardware=cpu skip_jax_distributed_system=true attention=dot_product dataset_type=synthetic
    enable_checkpointing=false enable_tensorboard=false log_config=false enable_goodput_recording=false
    monitor_goodput=false enable_gcp_goodput_metrics=false enable_gcp_step_deviation_metrics=false
    jax_cache_dir= dtype=float32 per_device_batch_size=1 learning_rate=1e-3 warmup_steps_fraction=0
    remat_policy=none
"""
SIZES = {
    "small": "base_emb_dim=512 base_mlp_dim=1408 base_num_decoder_layers=4 vocab_size=8192"
    " max_target_length=256 base_num_query_heads=8 base_num_kv_heads=4 head_dim=64",
    "tiny": "base_emb_dim=64 base_mlp_dim=128 base_num_decoder_layers=2 vocab_size=512 max_target_length=32"
    " base_num_query_heads=4 base_num_kv_heads=2 head_dim=16",
}
MODELS = {
    "Dense": "ici_fsdp_parallelism=2 ici_tensor_parallelism=2",
    "Experts": "decoder_block=mixtral num_experts=4 num_experts_per_tok=2 megablox=false sparse_matmul=false"
    " capacity_factor=1.0 ici_fsdp_parallelism=2 ici_expert_parallelism=2",
}


def train(settings: list[str]) -> comparison.Outcome:
    from maxtext.trainers.pre_train import train

    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.json")
        places = [f"base_output_directory={folder}", f"metrics_file={metrics}", "run_name=tenon"]
        train.main(["train", str(files("maxtext") / "configs/base.yml"), *places, *settings])
        steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    return {
        "values": [step["learning/loss"] for step in steps],
        "seconds": statistics.median(step["perf/step_time_seconds"] for step in steps[len(steps) // 2 :]),
        "is_tenon": comparison.is_tenon(),
        "flops": steps[-1]["perf/per_device_tflops"] * 1e12 * jax.device_count(),
    }


def run(options: argparse.Namespace) -> comparison.Outcomes:
    jax.config.update("jax_num_cpu_devices", 4)
    common = [*COMMON.split(), *SIZES[options.size].split(), f"steps={options.steps}"]
    width = next(x for x in common if x.startswith("base_mlp_dim")).replace("base_", "base_moe_")
    return {name: train([*common, width, *own.split(), *options.settings]) for name, own in MODELS.items()}


if __name__ == "__main__":
    parser = comparison.parser(__doc__)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("settings", nargs="*", help="more of MaxText's own, as NAME=VALUE")
    options = parser.parse_args()
    comparison.report(options, lambda: run(options), "steps", tolerance=1e-3)
