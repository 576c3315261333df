"""What the machine can do at best, and from that the least time for a task's counted work."""

from typing import Any

import sides
from applications.limits import Limit
from suites import common

WORKING_SETS = [mebibytes << 20 for mebibytes in (1, 4, 16, 64, 256)]
STREAMS = (1, 4)
TURNS = 3


def peak_flops() -> float:
    with sides.numpy("The ceiling") as side:
        operations = side.prepare("multiply_add.multiplier", common.threads())["operations"]
        return float(operations / sides.race([side], TURNS)[0])


def measure() -> dict[str, Any]:
    """Float32 operations a second, and for each size of buffer the bytes read a second."""
    with sides.numpy("The ceilings") as side:

        def read_rate(size: int, streams: int) -> float:
            passes = WORKING_SETS[-1] // size
            side.prepare("read_memory.reader", size, passes, common.threads(), streams)
            return size * passes / sides.race([side], TURNS)[0]

        return {
            "float32": peak_flops(),
            "reads": [[size, max(read_rate(size, n) for n in STREAMS)] for size in WORKING_SETS],
        }


def least_seconds(limit: Limit, ceilings: dict[str, Any]) -> float:
    # A vector holds half as many float64s.
    arithmetic = (limit.float32 + 2 * limit.float64) / ceilings["float32"]
    reads = ceilings["reads"]
    rate = next((rate for size, rate in reversed(reads) if size <= limit.working_set), reads[0][1])
    return float(max(arithmetic, limit.bytes / rate, limit.seconds))


def describe(ceilings: dict[str, Any]) -> str:
    reads = ", ".join(f"{rate / 1e9:.0f} GB/s from {size >> 20} MiB" for size, rate in ceilings["reads"])
    return f"The ceilings: {ceilings['float32'] / 1e9:.0f} GFLOP/s in float32; reads at {reads}."
