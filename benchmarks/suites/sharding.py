"""Collectives and a sharded training step beside stock XLA:CPU, and two ways to spread experts."""

import statistics
from typing import Any

import answers
import sides
from suites import common
from suites.common import Options, Result, Row

DEVICES = 4
KIB, MIB = 1 << 10, 1 << 20
TASKS: dict[str, tuple[Any, ...]] = {
    "all-reduce, 4 KiB": ("sharded.collective", "all-reduce", 4 * KIB),
    "all-reduce, 256 KiB": ("sharded.collective", "all-reduce", 256 * KIB),
    **{
        f"{name}, 16 MiB": ("sharded.collective", name, 16 * MIB)
        for name in ("all-reduce", "reduce-scatter", "all-gather", "all-to-all")
    },
    **{
        f"training step, {data} x {model}": ("sharded.training_step", data, model)
        for data, model in ((4, 1), (2, 2), (1, 4))
    },
}
EXPERT_TOKENS = {f"experts, {tokens} tokens": tokens for tokens in (16, 256, 4096)}
WAYS = ("all-reduce", "all-to-all")


def measure(options: Options) -> Result:
    count = {"JAX_NUM_CPU_DEVICES": str(DEVICES)}
    with sides.stock(**count) as stock, sides.tenon(**count) as tenon, sides.tenon(**count) as second:

        def against_stock(name: str) -> Row:
            theirs, ours = (side.prepare(*TASKS[name]) for side in (stock, tenon))
            answers.check(tenon.name, ours["outputs"], theirs["outputs"])
            return dict(zip(("stock", "tenon"), sides.race([stock, tenon], statistic=statistics.median)))

        def both_ways(name: str) -> Row:
            pairs = zip((tenon, second), WAYS)
            replies = [side.prepare("sharded.expert_layer", way, EXPERT_TOKENS[name]) for side, way in pairs]
            answers.check(tenon.name, replies[0]["outputs"], replies[1]["outputs"])
            seconds = sides.race([tenon, second], statistic=statistics.median)
            return dict(zip(WAYS, seconds)) | {"moved": [reply["moved"] for reply in replies]}

        rows = [common.attempt(name, against_stock) for name in options.select(TASKS)]
        return {"rows": rows + [common.attempt(name, both_ways) for name in options.select(EXPERT_TOKENS)]}


def report(result: Result) -> str:
    def milliseconds(row: Row, *keys: str) -> list[str]:
        return [f"{row[key] * 1e3:.3g}" for key in keys]

    against_stock = common.table_of(
        (row for row in result["rows"] if row["name"] in TASKS),
        ["Program", "Stock, ms", "Tenon, ms", "Speed-up"],
        lambda row: [*milliseconds(row, "stock", "tenon"), common.times(row["stock"] / row["tenon"])],
    )
    experts = common.table_of(
        (row for row in result["rows"] if row["name"] in EXPERT_TOKENS),
        ["On Tenon", *(f"By {way}, {unit}" for unit in ("ms", "MiB moved") for way in WAYS)],
        lambda row: [*milliseconds(row, *WAYS), *(f"{moved / MIB:.3g}" for moved in row["moved"])],
    )
    return f"{against_stock}\n\n{experts}"
