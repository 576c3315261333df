"""Serves a language model with SGLang, and asks it for text over the OpenAI API from several clients."""

from __future__ import annotations

import argparse
import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import checkpoint
import comparison
import numpy as np
import openai
import psutil

HEAD = 128  # SGLang's attention on a CPU takes no other size
PROMPTS = [
    "The sky is blue because",
    "A short recipe for bread:",
    "The three largest oceans are",
    "Once upon a time, in a small town,",
]


def widen_heads(config: checkpoint.Config, weights: checkpoint.Weights) -> None:
    """Spaces each head's features out with zeros, which keeps their rotary frequencies."""
    gap, rest = divmod(HEAD, config["head_dim"])
    if rest:
        sys.exit(f"SGLang needs heads whose size divides {HEAD}, and this model's is {config['head_dim']}.")
    for name, x in weights.items():
        if "self_attn" in name:
            is_output = "o_proj" in name
            narrow = x.T if is_output else x * np.float32(np.sqrt(gap) if "q_proj" in name else 1)
            wide = np.zeros((gap * len(narrow), narrow.shape[1]), x.dtype)
            wide[::gap] = narrow
            weights[name] = np.ascontiguousarray(wide.T) if is_output else wide
    config["head_dim"] = HEAD


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # The overlap scheduler mixes up concurrent requests, on stock JAX too.
    options = f"--device cpu --dtype float32 --host 127.0.0.1 --port {port} --disable-overlap-schedule"
    options += " --max-total-tokens 1024 --context-length 256 --max-running-requests 4 --disable-radix-cache"
    options += " --precompile-token-paddings 64 --precompile-bs-paddings 1 4 --chunked-prefill-size 64"
    options += " --skip-server-warmup --log-level warning"
    command = [sys.executable, "-m", "sgl_jax.launch_server", "--model-path", str(folder), *options.split()]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    log = folder / "server.log"
    with log.open("w") as output:
        server = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    try:
        while server.poll() is None:
            with contextlib.suppress(openai.APIConnectionError):
                client.models.list()
                break
            time.sleep(0.5)
        else:
            raise RuntimeError("SGLang's server ended before it listened.")
        yield client, server
    except Exception:
        print(log.read_text()[-4000:], file=sys.stderr)
        raise
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                process.kill()
        server.wait()


def run(options: argparse.Namespace) -> comparison.Outcomes:
    outcomes: comparison.Outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.write_copy(options.model, Path(folder), options.layers, widen_heads)
        with serving(Path(folder)) as (client, server), ThreadPoolExecutor(len(PROMPTS)) as pool:

            def complete(prompt: str) -> str:
                settings = {
                    "temperature": 0,
                    "max_tokens": options.tokens,
                    "extra_body": {"ignore_eos": True},
                }
                return str(client.completions.create(model=folder, prompt=prompt, **settings).choices[0].text)

            files = (x.path for process in [server, *server.children(True)] for x in process.memory_maps())
            is_tenon = any("libtenon_cpu" in path for path in files)
            for task, prompts in {"One client": PROMPTS[:1], "Four clients": PROMPTS}.items():
                list(pool.map(complete, prompts))  # which compiles what is left
                started = time.perf_counter()
                texts = list(pool.map(complete, prompts))
                seconds = (time.perf_counter() - started) / (options.tokens * len(prompts))
                outcomes[task] = {
                    "values": list("\n".join(texts).encode()),
                    "seconds": seconds,
                    "is_tenon": is_tenon,
                }
    if not options.stock:
        print(*(f"{prompt!r} -> {text!r}" for prompt, text in zip(PROMPTS, texts, strict=True)), sep="\n")
    return outcomes


if __name__ == "__main__":
    parser = comparison.parser(__doc__)
    parser.add_argument("--model", default=checkpoint.MODEL, help="a Llama-style model's name or folder")
    parser.add_argument("--layers", type=int, help="keep only this many, for a quick check")
    parser.add_argument("--tokens", type=int, default=32, help="for each request")
    options = parser.parse_args()
    comparison.report(options, lambda: run(options), "tokens", tolerance=0)
