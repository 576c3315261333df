"""A process's start, cold compiles of single ops, a trivial call, and calls that overlap, beside stock."""

import functools
import statistics

import answers
import sides
from suites import common
from suites.common import Options, Result, Row, milliseconds

SHAPES = ((6, 10), (300, 500))
OVERLAPS = ("a loader as slow as the step", "two devices", "two Python threads")
ONCE = ("starting the backend", "the first compile")
LENGTHS = {"128 tokens, first": 128} | {f"then {n}": n for n in (77, 200, 19, 333)}
PROCESSES = 3  # only a fresh process sees an op for the first time


def _compile_each(options: Options) -> list[Row]:
    with sides.stock() as stock, sides.tenon() as tenon:
        ops = stock.call("single_ops.names")
        cases = {f"{op}, {shape[0]} x {shape[1]}": (op, shape) for shape in SHAPES for op in ops}

        def compare(name: str) -> Row:
            theirs, ours = (side.call("single_ops.compile_op", *cases[name]) for side in (stock, tenon))
            answers.check(tenon.name, ours["outputs"], theirs["outputs"])
            return {"stock": theirs["compile"], "tenon": ours["compile"]}

        return [common.attempt(name, compare) for name in options.select(cases)]


def _new_lengths() -> list[Row]:
    with sides.stock() as stock, sides.tenon() as tenon:

        def compare(name: str) -> Row:
            theirs, ours = (
                side.call("jax_networks.compile_encoder", LENGTHS[name]) for side in (stock, tenon)
            )
            answers.check(tenon.name, ours["outputs"], theirs["outputs"])
            return {"stock": theirs["compile"], "tenon": ours["compile"]}

        return [common.attempt(name, compare) for name in LENGTHS]


def _fresh_process() -> list[Row]:
    with sides.stock() as stock, sides.tenon() as tenon:
        seconds = functools.cache(lambda side: side.call("fresh_process.start_and_compile"))

        def compare(name: str) -> Row:
            return {"stock": seconds(stock)[name], "tenon": seconds(tenon)[name]}

        return [common.attempt(name, compare) for name in ONCE]


def _trivial_call(_: str) -> Row:
    with sides.stock() as stock, sides.tenon() as tenon:
        theirs, ours = (side.prepare("jax_programs.trivial_call") for side in (stock, tenon))
        answers.check(tenon.name, ours["outputs"], theirs["outputs"])
        # The least of thousands of such short calls is luck.
        return dict(zip(("stock", "tenon"), sides.race([stock, tenon], statistic=statistics.median)))


def _overlap() -> list[Row]:
    with sides.stock(JAX_NUM_CPU_DEVICES="2") as stock, sides.tenon(JAX_NUM_CPU_DEVICES="2") as tenon:
        times = functools.cache(lambda side: side.call("overlap.relative_times"))

        def compare(name: str) -> Row:
            return {"stock": times(stock)[name], "tenon": times(tenon)[name]}

        return [common.attempt(name, compare) for name in OVERLAPS]


def measure(options: Options) -> Result:
    compiles = common.best_rows([_compile_each(options) for _ in range(PROCESSES)])
    once = common.best_rows([_fresh_process() for _ in range(PROCESSES)])
    encoder = [] if options.only else common.best_rows([_new_lengths() for _ in range(PROCESSES)])
    rows = [common.attempt("trivial call", _trivial_call), *compiles]
    return {"rows": rows, "once": once, "encoder": encoder, "overlap": _overlap()}


def _cells(row: Row) -> list[str]:
    return [milliseconds(row["stock"]), milliseconds(row["tenon"]), common.times(row["stock"] / row["tenon"])]


def _times_report(title: str, rows: list[Row]) -> str:
    table = common.table_of(rows, [title, "Stock, ms", "Tenon, ms", "Speed-up"], _cells)
    return f"{table}\n\n" if rows else ""


def _overlap_report(rows: list[Row]) -> str:
    header = ["Time of the same steps, over theirs alone, with", "Stock", "Tenon"]
    table = common.table_of(rows, header, lambda row: [f"{row[side]:.2f}" for side in ("stock", "tenon")])
    return f"{table}\n\n" if rows else ""


def report(result: Result) -> str:
    call, *rows = result["rows"]
    outcome = (
        f"**failed**: {call['failed']}"
        if "failed" in call
        else f"takes {call['tenon'] * 1e6:.1f} µs, which is {call['tenon'] / call['stock']:.2f} times "
        f"stock's {call['stock'] * 1e6:.1f} µs"
    )
    losses = [row for row in rows if "failed" in row or row["stock"] < row["tenon"]]
    return (
        f"A trivial call {outcome}.\n\n{_overlap_report(result.get('overlap', []))}"
        f"{_times_report('Once in a process', result.get('once', []))}"
        f"{_times_report('Compiling a six-layer encoder', result.get('encoder', []))}"
        f"Cold compile speed-up over {len(common.passed(rows))} of {len(rows)} "
        f"single ops: mean {common.mean(rows, 'stock')}, worst {common.worst(rows, 'stock')}.\n\n"
        f"{_times_report('Ops that compile more slowly', losses)}"
    ).rstrip()
