"""The demo's model beside llama.cpp: prefill and decoding, by type of weights and size of cache."""

import sides
from sides import Failure, Side
from suites import common
from suites.common import Options, Result, Row, times

# Repeating it makes each next token so certain that rounded activations do not change it.
SENTENCE = " The sky is blue because air scatters short waves of light."
TOKENS = 16  # in one timed run of decoding
TURNS = 3
TITLES = {"none": "bf16", "q8": "8-bit blocks", "q4": "4-bit blocks"}
ROUNDED = " with rounded activations"
CASES = {
    f"{TITLES[quantize]}{ROUNDED * rounds}, {length:,}, {slots:,}": (
        quantize,
        length,
        slots,
        rounds,
    )
    for quantize, length, slots, rounds in (
        ("none", 128, 160, False),
        ("q8", 128, 160, False),
        ("q4", 128, 160, False),
        ("q4", 128, 160, True),
        ("none", 128, 8192, False),
        ("q4", 1024, 8192, False),
    )
}


def measure(options: Options) -> Result:
    with sides.tenon() as tenon, Side("llama.cpp", options.torch_python) as peer:
        version = common.describe_peer(peer, "llama_cpp_model")
        demo = tenon.call("jax_decode.describe", options.model, SENTENCE)

        def compare(name: str) -> Row:
            quantize, length, slots, rounds = CASES[name]
            prompt, row = (demo["prompt"] * length)[:length], {}
            peer.call("llama_cpp_model.load", demo["folder"], quantize, slots, common.threads())
            tenon.call("jax_language_model.load", demo["folder"], quantize, slots, rounds)
            for phase, count, job in (("prefill", length, [prompt]), ("decode", TOKENS, [prompt, TOKENS])):
                theirs = peer.prepare(f"llama_cpp_model.{phase}", *job)
                if (ours := tenon.prepare(f"jax_language_model.{phase}", *job)) != theirs:
                    raise Failure(f"Tenon or llama.cpp: wrong answer: tokens {ours} and {theirs}")
                seconds = sides.race([peer, tenon], TURNS)
                row |= {f"{side}_{phase}": s / count for side, s in zip(("peer", "tenon"), seconds)}
            return row

        rows = [common.attempt(name, compare) for name in options.select(CASES)]
        return {"model": demo["model"], "peer": version, "rows": rows}


def _cells(row: Row) -> list[str]:
    pairs = ((row[f"peer_{phase}"], row[f"tenon_{phase}"]) for phase in ("prefill", "decode"))
    return [f"{1 / ours:.0f} / {1 / theirs:.0f} = {times(theirs / ours)}" for theirs, ours in pairs]


def report(result: Result) -> str:
    header = ["Weights, prompt, cache slots", "Prefill", "Decoding"]
    return (
        f"{result['model']}, in tokens a second on Tenon and on {result['peer']}.\n\n"
        f"{common.table_of(result['rows'], header, _cells)}"
    )
