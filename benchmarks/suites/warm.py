"""Compiling the programs from Tenon's disk cache, in a fresh process, beside stock's cold compile."""

import tempfile
from pathlib import Path

import answers
import sides
from suites import common
from suites.common import Options, Result, Row

PROCESSES = 2


def _compile_each(options: Options, names: list[str], cache: str) -> list[Row]:
    with sides.stock() as stock, sides.tenon(cache) as tenon:

        def compare(name: str) -> Row:
            task = "jax_programs.program", options.workloads, name, options.size
            theirs, ours = stock.prepare(*task), tenon.prepare(*task)
            answers.check(tenon.name, ours["outputs"], theirs["outputs"], answers.tolerance_of(name))
            return {"stock": theirs["compile"], "tenon": ours["compile"]}

        return [common.attempt(name, compare) for name in names]


def measure(options: Options) -> Result:
    with tempfile.TemporaryDirectory() as cache:
        with sides.tenon(cache) as tenon:

            def fill(name: str) -> Row:
                reply = tenon.prepare("jax_programs.program", options.workloads, name, options.size)
                return {"cold": reply["compile"]}

            names = options.select(tenon.call("jax_programs.names", options.workloads))
            cold = [common.attempt(name, fill) for name in names]
        stored = sum(path.stat().st_size for path in Path(cache).rglob("*") if path.is_file())
        if not stored:
            raise sides.Failure("Tenon wrote nothing to TENON_CACHE_DIR")
        warm = common.best_rows([_compile_each(options, names, cache) for _ in range(PROCESSES)])
    return {"size": options.size, "bytes": stored, "rows": [a | b for a, b in zip(cold, warm)]}


def report(result: Result) -> str:
    rows = result["rows"]
    return (
        f"Speed-up over stock's cold compile, for {len(common.passed(rows))} of {len(rows)} programs at size "
        f"{result['size']:g}: mean {common.mean(rows, 'stock')}, worst {common.worst(rows, 'stock')}. "
        f"Over Tenon's own it is {common.mean(rows, 'cold')}. "
        f"The cache holds {result['bytes'] / 2**20:.1f} MiB."
    )
