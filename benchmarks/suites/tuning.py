"""Each core program after a minute of tuning, beside itself untuned, and beside the machine's ceilings."""

import statistics
import tempfile

import answers
import sides
from suites import common
from suites.common import Options, Result, Row, milliseconds

BUDGET = 60
TURNS = 15
STREAMS = 4


def _compare(options: Options, name: str) -> Row:
    with (
        tempfile.TemporaryDirectory() as records,
        sides.tenon(TENON_TUNING="off") as untuned,
        sides.tenon(TENON_TUNING="on", TENON_TUNING_DIR=records) as tuned,
        sides.Side("multiply-adds") as arithmetic,
        sides.Side("reading") as memory,
    ):
        facts = tuned.call("tuner.tuned", options.workloads, name, BUDGET)
        print(facts.pop("text"), flush=True)
        tuned.close()  # a later process is what uses the records
        task = "jax_programs.program", options.workloads, name, 1
        before, after = untuned.prepare(*task), tuned.prepare(*task)
        answers.check(tuned.name, after["outputs"], before["outputs"], answers.tolerance_of(name))
        racing = [untuned, tuned]
        if name.startswith("dense/"):
            most = arithmetic.prepare("multiply_add.multiplier", common.threads())["operations"]
            memory.prepare("read_memory.reader", facts["bytes"], 1, common.threads(), STREAMS)
            racing += [arithmetic, memory]
        turns = [[side.turn(min) for side in racing] for _ in range(TURNS)]
    best = list(map(min, zip(*turns, strict=True)))
    row = facts | {"untuned": best[0], "tenon": best[0] * statistics.median(x[1] / x[0] for x in turns)}
    if len(racing) > 2:
        row |= {"peak": most / best[2], "ceiling": max(facts["operations"] / most * best[2], best[3])}
    return dict(row)


def measure(options: Options) -> Result:
    with sides.tenon() as tenon:
        names = options.select(tenon.call("jax_programs.names", options.workloads)[: common.CORE_PROGRAMS])
    return {
        "budget": BUDGET,
        "rows": [common.attempt(name, lambda x: _compare(options, x)) for name in names],
    }


def _cells(row: Row) -> list[str]:
    ceiling = f"{row['ceiling'] / row['tenon']:.0%}" if "ceiling" in row else ""
    times = [
        milliseconds(row["untuned"]),
        milliseconds(row["tenon"]),
        common.times(row["untuned"] / row["tenon"]),
    ]
    return [str(row["trials"]), str(row["winners"]), *times, ceiling]


def report(result: Result) -> str:
    rows = result["rows"]
    groups = dict.fromkeys(row["name"].partition("/")[0] for row in rows)
    means = ", ".join(
        f"{group} {common.mean([row for row in rows if row['name'].startswith(group)], 'untuned')}"
        for group in groups
    )
    peak = max((row.get("peak", 0) for row in rows), default=0)
    header = ["Program", "Trials", "Winners", "Untuned, ms", "Tuned, ms", "Speed-up", "Of the ceiling"]
    return (
        f"After {result['budget']:g} s for each program: {means}; worst {common.worst(rows, 'untuned')}."
        + f" The peak is {peak / 1e9:.0f} GFLOP/s." * bool(peak)
        + f"\n\n{common.table_of(rows, header, _cells)}"
    )
