"""Modelled parallel efficiency on many cores, and the model's check against one and two real threads."""

import statistics

import answers
import sides
from suites import common
from suites.common import Options, Result, Row

THREADS = (8, 64, 192)
BARRIER = "a barrier"
CHAIN_LENGTH, CHAIN_TRIPS = 1 << 15, 1000
TURNS = 3
SCALE = 10  # at their own size the programs have too little work for many cores


def measure(options: Options) -> Result:
    size = SCALE * options.size
    with sides.tenon(TENON_CPU_THREADS="1") as one, sides.tenon(TENON_CPU_THREADS="2") as two:

        def race(*task: object, tolerance: float) -> list[float]:
            alone, shared = (side.prepare(*task) for side in (one, two))  # type: ignore[arg-type]
            answers.check(two.name, shared["outputs"], alone["outputs"], tolerance)
            return sides.race([one, two], TURNS)

        def barrier(name: str) -> Row:
            alone, shared = race(
                "scaling.chain", CHAIN_LENGTH, CHAIN_TRIPS, tolerance=answers.tolerance_of(name)
            )
            return {"seconds": (shared - alone / 2) / CHAIN_TRIPS}

        def compare(name: str) -> Row:
            program = options.workloads, name, size
            alone, shared = race("jax_programs.program", *program, tolerance=answers.tolerance_of(name))
            on_two, *on_many = one.call("scaling.model", *program, (2, *THREADS))
            return {"measured": alone / shared, "modelled": 2.0 * on_two["efficiency"], "many": on_many}

        names = options.select(one.call("jax_programs.names", options.workloads)[: common.CORE_PROGRAMS])
        rows = [common.attempt(name, compare) for name in names]
        return {"size": size, "count": len(rows), "rows": [common.attempt(BARRIER, barrier), *rows]}


def _cells(row: Row) -> list[str]:
    def efficiency(x: Row) -> str:
        return f"{x['efficiency']:.0%}" if x["parallelism"] >= x["threads"] else f"({x['efficiency']:.0%})"

    limit = next(x["limit"] for x in row["many"] if x["threads"] == 64)
    return [f"{row['measured']:.2f}x", f"{row['modelled']:.2f}x", *map(efficiency, row["many"]), limit]


def report(result: Result) -> str:
    barrier, *rows = result["rows"]
    header = [f"Size {result['size']:g}", "Two threads, measured", "Two, modelled"]
    header += [*(f"{count}, modelled" for count in THREADS), "Largest loss on 64"]
    errors = [abs(row["modelled"] / row["measured"] - 1) for row in common.passed(rows)] or [0]
    cost = f"**failed**: {barrier['failed']}" if "failed" in barrier else f"{barrier['seconds'] * 1e6:.2f} µs"
    return (
        f"{common.table_of(rows, header, _cells)}\n\nOn two threads the model is off by "
        f"{statistics.median(errors):.0%} in the median, and {max(errors):.0%} at worst. "
        f"A launch and a barrier on two threads: {cost}."
    )
