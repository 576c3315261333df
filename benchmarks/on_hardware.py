"""Checks a backend on its hardware, and times it beside the vendor's own JAX plugin.

    tools/on-hardware oneapi

Answers are checked against stock JAX on the CPU. Ratios above 1 favour Tenon.
"""

import argparse
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import answers
import sides
from sides import Failure, Side
from suites import common
from suites.common import Row

HERE = Path(__file__).resolve().parent
WORKLOAD_MODULES = (HERE / "programs", HERE / "half_products.py")
# Vendors' plugins may round the factors of a float32 product to TF32.
PEER_TOLERANCE = 2e-2


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    platform: str
    requirements: tuple[str, ...]
    advice: str  # for when it does not start


PEERS = {
    "oneapi": Peer(
        "Intel's plugin",
        "sycl",
        ("intel-extension-for-openxla==0.7.0", "jax==0.5.0", "jaxlib==0.5.0"),
        "It needs the SYCL and MKL libraries of Intel's oneAPI toolkit: source its setvars.sh first.",
    ),
    "rocm": Peer(
        "AMD's plugin",
        "rocm",
        ("jax-rocm7-plugin==0.12.0", "jax==0.12.0", "jaxlib==0.12.0"),
        "It needs Python 3.12 or later, and all of ROCm 7: rocBLAS, hipBLASLt, MIOpen, RCCL and ld.lld.",
    ),
}


def install(peer: Peer, venv: Path) -> str:
    """Its own venv, since a vendor's plugin pins JAX. Returns that venv's Python."""
    python = str(venv / "bin/python")
    for command in (
        [sys.executable, "-m", "venv", venv],
        [python, "-m", "pip", "install", "-q", *peer.requirements],
    ):
        if subprocess.run(command).returncode:
            raise Failure(f"{peer.name}: it did not install")
    return python


def start_peer(backend: str, python: str | None) -> Side | None:
    peer = PEERS[backend]
    try:
        side = Side(
            peer.name,
            python or install(peer, HERE.parent / f"build/peer-{backend}"),
            JAX_PLATFORMS=peer.platform,
            JAX_ENABLE_COMPILATION_CACHE="false",
            XLA_PYTHON_CLIENT_PREALLOCATE="false",  # both sides share the card
        )
    except Failure as failure:
        print(f"{failure}, so Tenon is timed alone.")
        return None
    try:
        print(f"{peer.name} runs on {side.call('jax_programs.describe_device')}.")
    except Failure as failure:
        side.close()
        print(f"{failure}\n{peer.name} does not start, so Tenon is timed alone. {peer.advice}")
        return None
    return side


def compare(
    task: tuple[str, str, str, float], stock: Side, tenon: Side, peer: Side | None, timed: bool
) -> Row:
    expected = stock.prepare(*task)["outputs"]
    answers.check(tenon.name, tenon.prepare(*task)["outputs"], expected, answers.tolerance_of(task[2]))
    if not timed:
        return {}
    if peer is None:
        return {"tenon": sides.race([tenon])[0]}
    try:
        answers.check(peer.name, peer.prepare(*task)["outputs"], expected, PEER_TOLERANCE)
    except Failure as failure:
        return {"tenon": sides.race([tenon])[0], "peer_failed": str(failure)}
    return dict(zip(("tenon", "peer"), sides.race([tenon, peer])))


def run_programs(
    tenon: Side, peer: Side | None, timed: bool, size: float, only: tuple[str, ...]
) -> list[Row]:
    with sides.stock() as stock:
        tasks = {
            name: ("jax_programs.program", str(module), name, size)
            for module in WORKLOAD_MODULES
            for name in stock.call("jax_programs.names", str(module))
            if not only or name.startswith(only)
        }
        return [
            common.attempt(name, lambda n: compare(tasks[n], stock, tenon, peer, timed)) for name in tasks
        ]


def report(rows: list[Row], peer_name: str) -> str:
    def cells(row: Row) -> list[str]:
        ours = f"{row['tenon'] * 1e3:.3f}"
        if "peer" not in row:
            return [ours, row.get("peer_failed", "not run")]
        return [ours, f"{row['peer'] * 1e3:.3f}", common.times(row["peer"] / row["tenon"])]

    both = [row for row in rows if "peer" in row]
    return (
        f"{common.table_of(rows, ['Program', 'Tenon, ms', f'{peer_name}, ms', 'Speed-up'], cells)}\n\n"
        f"Speed-up on the {len(both)} programs that both got right: mean {common.mean(both, 'peer')}, "
        f"worst {common.worst(both, 'peer')}."
    )


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("backend", choices=PEERS)
    add("--size", type=float, default=1.0, help="scales the work in each program")
    add(
        "--only", action="append", default=[], metavar="PREFIX", help="run only programs whose names start so"
    )
    add("--sample", default="1", metavar="SHARE", help="run only this share of the conformance kit")
    add("--peer-python", help="a Python that has the vendor's plugin; by default one is set up in build/")
    arguments = parser.parse_args(words)
    if not arguments.size > 0:
        parser.error("--size must be positive")
    return arguments


def main(words: list[str] | None = None) -> int:
    arguments = parse_arguments(words)
    os.environ.setdefault("TENON_TUNING", "on")
    with sides.tenon(backend=arguments.backend) as tenon:
        try:
            device = tenon.call("jax_programs.describe_device")
        except Failure as failure:
            sys.exit(f"{failure}\nRun `tenon doctor` to see what is missing.")
        print(f"Tenon runs on {device}.\n== conformance", flush=True)
        kit = ["conformance", f"tenon_{arguments.backend}", "--sample", arguments.sample]
        conforms = subprocess.run([sys.executable, "-m", "jax_tenon.tools.cli.main", *kit]).returncode == 0

        print("== programs", flush=True)
        timed = "stand-in" not in device.lower()
        peer = start_peer(arguments.backend, arguments.peer_python) if timed else None
        try:
            rows = run_programs(tenon, peer, timed, arguments.size, tuple(arguments.only))
        finally:
            if peer:
                peer.close()
    if not rows:
        sys.exit("No program matches --only.")
    print()
    print(
        report(rows, PEERS[arguments.backend].name) if timed else "This is a stand-in, so nothing was timed."
    )
    right = len(common.passed(rows))
    print(f"Conformance {'passed' if conforms else 'FAILED'}. {right} of {len(rows)} programs were right.")
    return int(not conforms or right < len(rows))


if __name__ == "__main__":
    sys.exit(main())
