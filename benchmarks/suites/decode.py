"""The demo model's tokens per second beside stock XLA:CPU, PyTorch and a plain read of memory.

A peer can run the model in several ways. Short heats choose each peer's best, and those then take
turns with Tenon. Only they stay in memory.
"""

import contextlib
import dataclasses
import itertools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import sides
from sides import Failure, Side
from suites import common
from suites.common import Options, Result, Row

PROMPT = "The sky is blue because"
TOKENS = 16  # in one timed run
POSITIONS = 192  # in the cache, as in the demo
STREAMS = (1, 2, 4, 8)
HEAT_TURNS = 2
PREPARED_AT_ONCE = 2  # loading and compiling are not timed
TENON, MEMORY = "Tenon", "Reading memory"


@dataclasses.dataclass
class Entrant:
    peer: str
    way: str
    side: Side
    task: tuple[Any, ...]
    equal_tokens: int = TOKENS  # that it must share with Tenon
    seconds: float = float("inf")  # for a token

    @property
    def name(self) -> str:
        return f"{self.peer}: {self.way}"


def _torch_entrants(options: Options, job: tuple[Any, ...]) -> list[Entrant]:
    return [
        # Activations in bfloat16 may change a close choice, and every token after it.
        Entrant(peer, dtype, Side(peer, options.torch_python), task, TOKENS if dtype == "float32" else 1)
        for peer, compiled in (("PyTorch eager", False), ("torch.compile", True))
        for dtype in ("float32", "bfloat16")
        for task in [("torch_decode.decoder", *job, dtype, compiled)]
    ]


def _memory_entrants(size: int) -> list[Entrant]:
    task = "read_memory.reader", size, TOKENS, common.threads()
    return [
        Entrant(MEMORY, f"{n} at a time on each thread", sides.numpy(MEMORY), (*task, n), 0) for n in STREAMS
    ]


def _heat(entrant: Entrant, prepared: Future[Any], tokens: list[int]) -> Row:
    theirs, count = prepared.result().get("tokens", []), entrant.equal_tokens
    if theirs[:count] != tokens[:count]:
        raise Failure(f"Tenon or {entrant.peer}: wrong answer: tokens {tokens} and {theirs}")
    entrant.seconds = sides.race([entrant.side], HEAT_TURNS)[0] / TOKENS
    return {"peer": entrant.peer, "seconds": entrant.seconds}


def _heats(entrants: list[Entrant], tokens: list[int]) -> tuple[list[Entrant], list[Row]]:
    """Each peer's best entrant, and a row for every entrant."""
    best: dict[str, Entrant] = {}
    rows = []
    waiting = iter(entrants)
    while batch := list(itertools.islice(waiting, PREPARED_AT_ONCE)):
        with ThreadPoolExecutor(len(batch)) as pool:
            futures = [pool.submit(entrant.side.prepare, *entrant.task) for entrant in batch]
        for entrant, future in zip(batch, futures):
            rows.append(common.attempt(entrant.name, lambda _: _heat(entrant, future, tokens)))  # noqa: B023
            rival = best.get(entrant.peer)
            if "failed" in rows[-1] or (rival and rival.seconds <= entrant.seconds):
                entrant.side.close()
                continue
            if rival:
                rival.side.close()
            best[entrant.peer] = entrant
    return list(best.values()), rows


def measure(options: Options) -> Result:
    with contextlib.ExitStack() as stack:
        tenon = stack.enter_context(sides.tenon())
        demo = tenon.call("jax_decode.describe", options.model, PROMPT)
        job = demo["folder"], demo["prompt"], TOKENS, POSITIONS
        ours = tenon.prepare("jax_decode.decoder", *job)
        entrants = [
            Entrant("Stock", ", ".join(style), sides.stock(), ("jax_decode.decoder", *job, *style))
            for style in demo["stock_styles"]
        ]
        try:
            torch, missing = common.describe_torch(options), []
            entrants += _torch_entrants(options, job)
        except Failure as failure:
            torch, missing = "no PyTorch", [{"name": "PyTorch", "failed": str(failure)}]
        entrants += _memory_entrants(ours["bytes"])
        entrants = [entrant for entrant in entrants if options.select([entrant.name])]
        for entrant in entrants:
            stack.enter_context(entrant.side)
        finalists, heats = _heats(entrants, ours["tokens"])
        finalists.insert(0, Entrant(TENON, "the demo's default style", tenon, ()))
        seconds = sides.race([entrant.side for entrant in finalists])
    rows = [{"name": e.name, "peer": e.peer, "seconds": s / TOKENS} for e, s in zip(finalists, seconds)]
    rows += missing + [row for row in heats if "failed" in row]
    return {"model": demo["model"], "bytes": ours["bytes"], "peer": torch, "rows": rows, "heats": heats}


def report(result: Result) -> str:
    seconds = {row["peer"]: row["seconds"] for row in common.passed(result["rows"])}

    def cells(row: Row) -> list[str]:
        ratio = "" if row["peer"] == TENON else common.times(row["seconds"] / seconds[TENON])
        return [f"{1 / row['seconds']:.1f}", ratio]

    text = f"{result['model']} reads {result['bytes'] / 1e6:.0f} MB of weights for each token. "
    if MEMORY in seconds:
        ours, ceiling = (result["bytes"] / seconds[peer] / 1e9 for peer in (TENON, MEMORY))
        text += f"Tenon streams {ours:.1f} GB/s, {ours / ceiling:.0%} of a plain read's {ceiling:.1f} GB/s. "
    rows = [row for row in result["rows"] if row.get("peer") != MEMORY]
    header = ["Each at its best", "Tokens/s", "Tenon's speed-up"]
    return f"{text}Measured with {result['peer']}.\n\n{common.table_of(rows, header, cells)}"
