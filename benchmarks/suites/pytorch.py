"""The dense core programs beside PyTorch, eager and compiled."""

import answers
import sides
from sides import Side
from suites import common
from suites.common import Options, Result, Row, milliseconds, times

ROUNDS_ACTIVATIONS = {"dense/decode_bf16": 5e-2}  # with the tolerance that PyTorch then needs


def measure(options: Options) -> Result:
    peer = common.describe_torch(options)
    with (
        sides.tenon() as tenon,
        Side("PyTorch eager", options.torch_python) as eager,
        Side("torch.compile", options.torch_python) as compiled,
    ):

        def compare(name: str) -> Row:
            program = options.workloads, name, options.size
            ours = tenon.prepare("jax_programs.program", *program)
            arguments = tenon.call("jax_programs.arguments", *program)
            tolerance = ROUNDS_ACTIVATIONS.get(name, answers.tolerance_of(name))
            for side in (eager, compiled):
                theirs = side.prepare("torch_programs.program", name, arguments, side is compiled)
                answers.check(f"Tenon or {side.name}", ours["outputs"], theirs["outputs"], tolerance)
            return dict(zip(("eager", "compiled", "tenon"), sides.race([eager, compiled, tenon])))

        names = options.select(eager.call("torch_programs.names"))
        return {"size": options.size, "peer": peer, "rows": [common.attempt(name, compare) for name in names]}


def _cells(row: Row) -> list[str]:
    durations = [milliseconds(row[side]) for side in ("eager", "compiled", "tenon")]
    return [*durations, times(row["eager"] / row["tenon"]), times(row["compiled"] / row["tenon"])]


def report(result: Result) -> str:
    rows = result["rows"]
    header = ["Program", "Eager, ms", "Compiled, ms", "Tenon, ms", "Over eager", "Over compiled"]
    return (
        f"Beside {result['peer']}, at size {result['size']:g}: mean {common.mean(rows, 'eager')} over eager "
        f"and {common.mean(rows, 'compiled')} over `torch.compile`.\n\n"
        f"{common.table_of(rows, header, _cells)}"
    )
