"""Models from the hub under `torch.compile`, on Tenon and on Inductor, and in eager mode."""

from suites import common
from suites.common import Options, Result, Row, milliseconds, times
from suites.frameworks import run_example


def measure(options: Options) -> Result:
    only = f"--models {' '.join(options.only)}" if options.only else ""
    return {
        "rows": [{"name": name, **row} for name, row in run_example("pytorch", f"--compare {only}").items()]
    }


def _cells(row: Row) -> list[str]:
    ratios = (times(row[peer] / row["tenon"]) for peer in ("eager", "inductor"))
    return [milliseconds(row["tenon"]), *ratios, f"{row['tenon_first']:.1f} / {row['inductor_first']:.1f}"]


def report(result: Result) -> str:
    rows = result["rows"]
    header = ["Model", "Tenon, ms", "Over eager", "Over Inductor", "First call, s: Tenon / Inductor"]
    return (
        f"Mean {common.mean(rows, 'eager')} over eager, and {common.mean(rows, 'inductor')} over Inductor."
        f"\n\n{common.table_of(rows, header, _cells)}"
    )
