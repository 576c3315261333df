"""The tuner's evolution beside random search, from a poor schedule for one product."""

import statistics

import sides
from suites import common
from suites.common import Options, Result

SIZE, TRIALS, SEEDS = 512, 200, 5


def measure(options: Options) -> Result:
    seeds = [seed for seed in range(SEEDS) if options.select([f"seed {seed}"])]
    with sides.tenon() as tenon:
        found = [
            tenon.call("tuner.searched", SIZE, TRIALS, evolves, seed)
            for seed in seeds
            for evolves in (True, False)
        ]
        poor, *ratios = tenon.call("tuner.judged", SIZE, [tenon.call("tuner.poor"), *found])
    for ratio, winner in zip(ratios, found, strict=True):
        print(f"  {ratio:.3f} of the default's time: {winner}")
    best = min([1, *ratios])
    rows = [
        {"name": f"seed {seed}", "evolution": ratios[2 * n] / best, "random": ratios[2 * n + 1] / best}
        for n, seed in enumerate(seeds)
    ]
    return {"poor": poor / best, "default": 1 / best, "rows": rows}


def report(result: Result) -> str:
    rows, methods = result["rows"], ("evolution", "random")
    evolution, chance = (statistics.geometric_mean(row[method] for row in rows) for method in methods)
    header = ["Time over the best known", "Evolution", "Random search"]
    return (
        f"The poor schedule takes {result['poor']:.1f} times as long as the best known, and the default "
        f"{result['default']:.2f} times. After {TRIALS} trials evolution takes {evolution:.2f} times, "
        f"and random search {chance:.2f}.\n\n"
        f"{common.table_of(rows, header, lambda row: [f'{row[method]:.3f}' for method in methods])}"
    )
