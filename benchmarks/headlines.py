"""The README's figures. Each covers every row of its suite, and says if any failed."""

from collections.abc import Callable

from suites import applications, common
from suites.common import Result, Row, mean, passed, times

APPLICATION_FIGURES = {
    "Steady state": "Steady state",
    "Compile": "Compiling",
    "Whole script": "The whole script, from `import jax` to the first result",
    "Peak memory": "Peak memory, stock's over Tenon's",
}


def _ratios(rows: list[Row], peer: str, ours: str = "tenon") -> list[float]:
    return sorted(row[peer] / row[ours] for row in passed(rows))


def _mean_and_worst(rows: list[Row], peer: str, ours: str = "tenon") -> str:
    return f"{mean(rows, peer, ours)}, at worst {times(_ratios(rows, peer, ours)[0])}"


def _span(rows: list[Row], peer: str, ours: str = "tenon") -> str:
    ratios = _ratios(rows, peer, ours)
    return f"{times(ratios[0])} to {times(ratios[-1])}"


# Each suite's title, in which {} is its number of rows, and its figures.
MEASURES: dict[str, tuple[str, Callable[[list[Row]], str]]] = {
    "programs": (
        "{} small programs of our own, over stock",
        lambda rows: (
            f"{_mean_and_worst(rows, 'stock')}. "
            f"Compiling {_mean_and_worst(rows, 'stock_compile', 'tenon_compile')}"
        ),
    ),
    "llama": (
        "SmolLM2-135M in {} settings, over llama.cpp",
        lambda rows: (
            f"Prefill {_span(rows, 'peer_prefill', 'tenon_prefill')}, "
            f"decoding {_span(rows, 'peer_decode', 'tenon_decode')}"
        ),
    ),
    "onnx": ("Inference in {} cases, over ONNX Runtime", lambda rows: _mean_and_worst(rows, "onnx")),
    "compile": (
        "{} PyTorch models [through `torch.compile`](docs/pytorch.md)",
        lambda rows: f"{mean(rows, 'eager')} over eager, and {mean(rows, 'inductor')} over Inductor",
    ),
    "frameworks": (
        "{} tasks of [SGLang, Tunix and MaxText](docs/frameworks.md), over stock",
        lambda rows: _span(rows, "stock"),
    ),
    "attention": (
        "Causal attention and its gradient in {} cases, over PyTorch",
        lambda rows: f"{_span(rows, 'torch')}. Memory {_span(rows, 'torch_memory', 'tenon_memory')}",
    ),
}


def _counted(title: str, rows: list[Row]) -> str:
    failed = len(rows) - len(passed(rows))
    return title.format(len(rows)) + f" (**{failed} failed**)" * bool(failed)


def report(results: dict[str, Result]) -> list[str]:
    """The tables. A suite in which nothing ran is left out."""
    ran = {key: result for key, result in results.items() if passed(result["rows"])}
    tables = []
    if "applications" in ran:
        sets = [rows for rows in applications.sets_of(ran["applications"]).values() if passed(rows)]
        titles = map(_counted, ("{} applications", "{} more, not tuned to"), sets)
        lines = (
            [title, *(_mean_and_worst(rows, *applications.FIGURES[figure]) for rows in sets)]
            for figure, title in APPLICATION_FIGURES.items()
        )
        tables.append(common.table(["", *titles], lines))
    if measured := [(*MEASURES[key], ran[key]["rows"]) for key in MEASURES if key in ran]:
        lines = ([_counted(title, rows), figures(rows)] for title, figures, rows in measured)
        tables.append(common.table(["Measure", "Result"], lines))
    return tables
