"""SGLang, Tunix and MaxText beside stock JAX. Each example has its own venv, and checks its results."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from sides import Failure
from suites import ceilings, common
from suites.common import Options, Result, Row, milliseconds, times

ROOT = Path(__file__).resolve().parents[2]
FRAMEWORKS = {"SGLang": "sglang", "Tunix": "tunix", "MaxText": "maxtext"}


def run_example(target: str, arguments: str) -> Any:
    """What the example behind a make target writes with `--json`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outcomes.json")
        command = ["make", "-C", ROOT, target, f"ARGS={arguments} --json {path}"]
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
        )
        if done.returncode:
            said = [line for line in done.stdout.splitlines() if not line.startswith("make")]
            raise Failure(f"make {target}: {said[-1]}")
        return json.loads(path.read_text())


def measure(options: Options) -> Result:
    rows: list[Row] = []
    for name in options.select(FRAMEWORKS):
        try:
            sides = run_example(FRAMEWORKS[name], "--compare")
        except Failure as failure:
            rows.append({"name": name, "failed": str(failure)})
            continue
        peak = ceilings.peak_flops()
        for task, ours in sides["tenon"].items():
            row = {
                "name": f"{name}: {task}",
                "stock": sides["stock"][task]["seconds"],
                "tenon": ours["seconds"],
            }
            rows.append(row | {"share": ours.get("flops", 0) / ours["seconds"] / peak})
    return {"rows": rows}


def _cells(row: Row) -> list[str]:
    share = f"{row['share']:.0%}".replace("%", " %") if row["share"] else ""
    return [milliseconds(row["stock"]), milliseconds(row["tenon"]), times(row["stock"] / row["tenon"]), share]


def report(result: Result) -> str:
    header = ["A token, or a step", "Stock, ms", "Tenon, ms", "Speed-up", "Share of peak"]
    return common.table_of(result["rows"], header, _cells)
