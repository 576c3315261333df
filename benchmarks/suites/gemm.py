"""Square f32 products beside NumPy's BLAS."""

import answers
import sides
from suites import common
from suites.common import Options, Result, Row

SIZES = (256, 333, 450, 512, 767, 1000, 1024, 1531, 2048)
TRANSPOSED_SIZES = (333, 1024)
CASES = {f"{size} NN": (size, "NN") for size in SIZES} | {
    f"{size} {form}": (size, form) for size in TRANSPOSED_SIZES for form in ("NT", "TN", "TT")
}


def measure(options: Options) -> Result:
    with sides.numpy() as numpy, sides.tenon() as tenon:

        def compare(name: str) -> Row:
            theirs = numpy.prepare("matrices.product", *CASES[name])
            ours = tenon.prepare("jax_programs.product", *CASES[name])
            answers.check(tenon.name, ours["outputs"], theirs["outputs"])
            return {"size": CASES[name][0], **dict(zip(("numpy", "tenon"), sides.race([numpy, tenon])))}

        rows = [common.attempt(name, compare) for name in options.select(CASES)]
        return {"peer": numpy.call("matrices.describe_blas"), "rows": rows}


def _cells(row: Row) -> list[str]:
    rates = [f"{2e-9 * row['size'] ** 3 / row[side]:.0f}" for side in ("numpy", "tenon")]
    return [*rates, common.times(row["numpy"] / row["tenon"])]


def report(result: Result) -> str:
    rows, header = result["rows"], ["Size and form", "NumPy, GFLOP/s", "Tenon, GFLOP/s", "Speed-up"]
    return (
        f"Beside {result['peer']}: mean {common.mean(rows, 'numpy')}, worst {common.worst(rows, 'numpy')}."
        f"\n\n{common.table_of(rows, header, _cells)}"
    )
