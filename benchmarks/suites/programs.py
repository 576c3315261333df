"""Whole programs beside stock XLA:CPU: time, cold compile time and scratch memory."""

import answers
import sides
from suites import common
from suites.common import Options, Result, Row, mean, milliseconds, times

MIB = 2**20


def measure(options: Options) -> Result:
    with sides.stock() as stock, sides.tenon() as tenon:
        names = stock.call("jax_programs.names", options.workloads)

        def compare(name: str) -> Row:
            task = "jax_programs.program", options.workloads, name, options.size
            theirs, ours = stock.prepare(*task), tenon.prepare(*task)
            answers.check(tenon.name, ours["outputs"], theirs["outputs"], answers.tolerance_of(name))
            row = dict(zip(("stock", "tenon"), sides.race([stock, tenon])))
            for figure in ("compile", "scratch"):
                row |= {f"stock_{figure}": theirs[figure], f"tenon_{figure}": ours[figure]}
            return row

        core = names[: common.CORE_PROGRAMS]
        rows = [common.attempt(name, compare) | {"core": name in core} for name in options.select(names)]
    return {"size": options.size, "threads": common.threads(), "rows": rows}


def group_of(row: Row) -> str:
    return str(row["name"].partition("/")[0])


def _summarise(rows: list[Row], groups: list[str], threads: int) -> dict[str, str]:
    ran = common.passed(rows)
    stock, ours = (sum(row[f"{side}_scratch"] for row in ran) / MIB for side in ("stock", "tenon"))
    excess, name = max(((r["tenon_scratch"] - r["stock_scratch"], r["name"]) for r in ran), default=(0, ""))
    return {
        "Programs that ran and were right": f"{len(ran)} of {len(rows)}",
        "Speed-up, all": mean(rows, "stock"),
        **{f"Speed-up, {g}": mean((row for row in rows if group_of(row) == g), "stock") for g in groups},
        "Speed-up, worst": common.worst(rows, "stock"),
        "Cold compile speed-up": mean(rows, "stock_compile", "tenon_compile"),
        "Scratch in total, Tenon / stock": f"{ours:.1f} / {stock:.1f} MiB",
        "Largest excess of scratch, a thread": f"{excess / threads / MIB:.2f} MiB ({name})"
        if excess > 0
        else "none",
    }


def _cells(row: Row) -> list[str]:
    return [
        milliseconds(row["stock"]),
        milliseconds(row["tenon"]),
        times(row["stock"] / row["tenon"]),
        f"{row['tenon_compile'] * 1e3:.0f} / {row['stock_compile'] * 1e3:.0f}",
        f"{row['tenon_scratch'] / MIB:.2f} / {row['stock_scratch'] / MIB:.2f}",
    ]


def report(result: Result) -> str:
    rows = result["rows"]
    groups = list(dict.fromkeys(map(group_of, rows)))
    columns = {
        title: _summarise(chosen, groups, result["threads"])
        for title, left_out in (("All programs", None), ("Core programs", False), ("Other programs", True))
        if (chosen := [row for row in rows if row["core"] != left_out])
    }
    labels = next(iter(columns.values()))
    lines = [[label, *(column[label] for column in columns.values())] for label in labels]
    header = ["Program", "Stock, ms", "Tenon, ms", "Speed-up"]
    header += ["Compile, Tenon / stock, ms", "Scratch, Tenon / stock, MiB"]
    summary = common.table([f"Size {result['size']:g}", *columns], lines)
    return (
        f"{summary}\n\n<details><summary>Each program</summary>\n\n"
        f"{common.table_of(rows, header, _cells)}\n\n</details>"
    )
