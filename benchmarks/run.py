"""Times Tenon beside its peers, checks the answers, and publishes the figures.

    python benchmarks/run.py                        every suite but the long ones
    python benchmarks/run.py applications --only keras   some applications, which are not published
    python benchmarks/run.py programs --size 0.37   one suite, at another size
    python benchmarks/run.py programs --only loops/ a look at a few rows, which is not published
    python benchmarks/run.py generated --seeds 7,20-29   some generated programs, also not published
    python benchmarks/run.py --show 7               the source of one

Each suite's figures replace its last ones in the results file. Ratios above 1 favour Tenon.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import sys
import time
from pathlib import Path

import generator
import headlines
from sides import Failure, python_path
from suites import (
    applications,
    attention,
    common,
    cores,
    decode,
    frameworks,
    gemm,
    generated,
    growth,
    language_model,
    onnx_runtime,
    overhead,
    programs,
    pytorch,
    search,
    sharding,
    torch_compile,
    tuning,
    warm,
)
from suites.common import Options, Result

HERE = Path(__file__).resolve().parent
RESULTS, README, DOCS = HERE / "results.json", HERE.parent / "README.md", HERE.parent / "docs"
SUITES = {
    "applications": applications,
    "programs": programs,
    "gemm": gemm,
    "decode": decode,
    "llama": language_model,
    "torch": pytorch,
    "attention": attention,
    "onnx": onnx_runtime,
    "compile": torch_compile,
    "frameworks": frameworks,
    "overhead": overhead,
    "growth": growth,
    "warm": warm,
    "sharding": sharding,
    "cores": cores,
    "generated": generated,
    "tuning": tuning,
    "search": search,
}
LONG = ("generated", "tuning", "search")  # most of an hour in all, so they run only when named
SIZED = ("programs", "torch", "growth", "warm", "cores")


def describe_machine() -> str:
    cpu = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", cpu, re.MULTILINE)
    vectors = next((name for name in ("avx512f", "avx2", "asimd") if name in cpu.split()), "baseline")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jax-tenon"))
    return (
        f"{model[1] if model else platform.machine()} ({vectors}), {common.threads()} threads, "
        f"Python {platform.python_version()}, {versions}"
    )


def measure(suite: str, options: Options) -> Result:
    facts = {"suite": suite, "machine": describe_machine(), "load_before": os.getloadavg()[0]}
    start = time.perf_counter()
    try:
        result: Result = SUITES[suite].measure(options)
        if not result.get("count", len(result["rows"])):
            raise Failure("nothing matches --only")
    except Failure as failure:
        result = {"failed": str(failure), "rows": []}
    return facts | {"seconds": round(time.perf_counter() - start)} | result


def report(result: Result) -> str:
    if "failed" in result:
        return f"**Not measured**: {result['failed']}."
    return str(SUITES[result["suite"]].report(result))


def sections_of(results: dict[str, Result]) -> dict[Path, dict[str, list[str]]]:
    """The paragraphs of each marked part of each page."""
    sections = {suite: [report(r) for r in results.values() if r["suite"] == suite] for suite in SUITES}
    machines: dict[str, list[str]] = {}
    for key, result in results.items():
        machines.setdefault(result["machine"], []).append(key)
    sections["machine"] = [f"{machine}: {', '.join(keys)}." for machine, keys in machines.items()]
    return {DOCS / "performance.md": sections, README: {"headlines": headlines.report(results)}}


def fill_in(page: str, sections: dict[str, list[str]]) -> str:
    """Rewrites what lies between each `<!-- NAME -->` and `<!-- /NAME -->`."""
    for name, parts in sections.items():
        before, start, rest = page.partition(f"<!-- {name} -->\n")
        _, end, after = rest.partition(f"<!-- /{name} -->")
        if not end:
            sys.exit(f"The docs lack the markers for {name}.")
        page = before + start + "".join(f"\n{part}\n" for part in parts) + "\n" * bool(parts) + end + after
    return page


def publish(results: dict[str, Result]) -> None:
    for page, sections in sections_of(results).items():
        page.write_text(fill_in(page.read_text(encoding="utf-8"), sections), encoding="utf-8")
    print("Rewrote the tables in README.md and docs/performance.md.")
    if results.get("applications", {}).get("rows"):
        import chart  # only publishing needs matplotlib

        chart.draw(results["applications"], DOCS / "speed.svg")
        print("Drew docs/speed.svg.")


def parse_seeds(text: str) -> tuple[int, ...]:
    seeds: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise argparse.ArgumentTypeError(f"{part!r} is neither a seed nor a range such as 20-29")
        seeds += span
    return tuple(seeds)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)}; by default all but the last three",
    )
    add("--size", type=float, default=1.0, help=f"scales the work in {', '.join(SIZED)}")
    add("--only", action="append", default=[], metavar="PREFIX", help="run only rows whose names start so")
    add("--workloads", type=Path, help="a module with WORKLOADS and reseed(), in place of programs/")
    add("--applications", type=Path, metavar="FILE", help="a module of tasks, in place of applications/")
    add("--applications-python", default=sys.executable, help="a Python that has Tenon and their libraries")
    add("--results", type=Path, help="merge the figures into this JSON file, and leave the docs alone")
    add("--torch-python", default=sys.executable, help="a Python that has the peers, such as torch")
    add("--model", help="the folder or hub name of the model for decode and llama")
    add("--seeds", type=parse_seeds, default=(), help="the generated programs to race, as in 7,20-29")
    add("--show", type=parse_seeds, metavar="SEED", help="measure nothing; print a generated program")
    add("--saved", type=Path, nargs="+", default=[], metavar="FILE", help="race what --show printed")
    add("--redraw", action="store_true", help="measure nothing; publish the stored figures again")
    arguments = parser.parse_args()
    if unknown := [suite for suite in arguments.suites if suite not in SUITES]:
        parser.error(f"no suite is named {unknown[0]}; choose from {', '.join(SUITES)}")
    if not arguments.size > 0:
        parser.error("--size must be positive")
    if (arguments.seeds or arguments.saved) and arguments.suites != ["generated"]:
        parser.error("--seeds and --saved are for the suite `generated` alone")
    if arguments.applications and not arguments.applications.is_file():
        parser.error(f"--applications: {arguments.applications} is not a file")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    if arguments.show:
        print(*(generator.generate(seed).source for seed in arguments.show), sep="\n", end="")
        return 0
    if arguments.workloads:
        os.environ["PYTHONPATH"] = python_path(arguments.workloads.resolve().parent)
    workloads = str((arguments.workloads or HERE / "programs").resolve())
    options = Options(
        workloads,
        arguments.size,
        tuple(arguments.only),
        arguments.torch_python,
        arguments.model,
        arguments.seeds,
        tuple(arguments.saved),
        arguments.applications,
        arguments.applications_python,
    )
    own_programs = arguments.workloads or arguments.applications or options.seeds or options.saved
    official = not (arguments.results or arguments.only or own_programs)
    path = RESULTS if official else arguments.results
    results = json.loads(path.read_text()) if path and path.exists() else {}
    failures = []
    for suite in [] if arguments.redraw else arguments.suites or [x for x in SUITES if x not in LONG]:
        key = f"{suite} at size {options.size:g}" if suite in SIZED and options.size != 1 else suite
        print(f"== {key}", flush=True)
        result = results[key] = measure(suite, options)
        if path:
            path.write_text(json.dumps(results, indent=1) + "\n")
        print(f"\n{report(result)}\n\nTook {result['seconds']} s.\n", flush=True)
        rows = [
            result | {"name": "all"},
            *result["rows"],
            *(x for key in ("overlap", "once", "encoder") for x in result.get(key, [])),
        ]
        failures += [f"FAILED {key}, {row['name']}: {row['failed']}" for row in rows if "failed" in row]
    if official:
        publish(results)
    for failure in failures:
        print(failure)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
