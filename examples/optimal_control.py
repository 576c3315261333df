"""Optimal control by CasADi and IPOPT, through a trained network whose value and adjoint run on Tenon.

With no --model, trains a network on a row of pendulums, saves it as ONNX, and brings them to rest.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
import tempfile
import time
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

import casadi
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

import beside_stock
from learned_dynamics import pendulums
from learned_dynamics.callback import Compiled, WithAdjoint
from learned_dynamics.network import Network, UnsuitableModel

jax.config.update("jax_enable_x64", True)

EFFORT = 0.1  # the weight of the controls in the cost
IPOPT = {"print_level": 0, "sb": "yes", "tol": 1e-6, "max_iter": 500}
QUASI_NEWTON = {
    "hessian_approximation": "limited-memory",
    "limited_memory_max_history": 20,
    "limited_memory_aug_solver": "extended",  # one linear solve a step, not one for each remembered vector
}
# At a kink the gradient never vanishes, so the only sign of an optimum is that the cost has settled.
UNTIL_SETTLED = {"acceptable_tol": 1e20, "acceptable_obj_change_tol": 1e-6, "acceptable_compl_inf_tol": 1e-4}
ADJOINT, FORWARD, CENTRAL = "adjoint", "forward", "central"


@dataclasses.dataclass
class Task:
    model: Path
    start: NDArray[Any]
    target: NDArray[Any]
    horizon: int
    limit: float

    def cost(self, states: Any, controls: Any) -> Any:
        """Each column is one step."""
        return casadi.sumsqr(states - self.target) + EFFORT * casadi.sumsqr(controls)


@dataclasses.dataclass
class Solution:
    status: str
    iterations: int
    cost: float
    controls: NDArray[Any]  # a row for each step, as are the states
    states: NDArray[Any]
    first_gradient: NDArray[Any]  # where all controls are zero
    gradient_seconds: float
    timing: beside_stock.Timing


def fastest(call: Callable[[], Any], seconds: float) -> tuple[Any, float]:
    """Repeats `call` for about that long. Gives its result and its shortest time."""
    times: list[float] = []
    while True:
        started = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - started)
        if sum(times) > seconds:
            return result, min(times)


def solve(task: Task, method: str) -> Solution:
    """Single shooting: the controls are the unknowns, and one compiled program gives every state."""
    network = Network(task.model)

    def rollout(controls: Array) -> Array:
        return jax.lax.scan(lambda x, u: (network.step(x, u),) * 2, jnp.asarray(task.start), controls)[1]

    started, shape = time.perf_counter(), (task.horizon, network.controls)
    if method == ADJOINT:
        dynamics: Compiled = WithAdjoint("rollout", rollout, shape)
    else:
        dynamics = Compiled("rollout", rollout, [shape], {"enable_fd": True, "fd_method": method})
    compiling = time.perf_counter() - started
    if not np.isfinite(dynamics(0).full()).all():
        raise UnsuitableModel("from this start and with no control, its states do not stay finite")

    controls = casadi.MX.sym("controls", network.controls, task.horizon)
    problem = {"x": casadi.vec(controls), "f": task.cost(dynamics(controls), controls)}
    settings = IPOPT | QUASI_NEWTON | ({} if network.is_smooth else UNTIL_SETTLED)
    solver = casadi.nlpsol("solver", "ipopt", problem, {"ipopt": settings, "print_time": False})
    found, solving = fastest(lambda: solver(x0=0, lbx=-task.limit, ubx=task.limit), seconds=1)
    (_, gradient), differentiating = fastest(lambda: solver.get_function("nlp_grad_f")(0, []), seconds=0.2)
    best = found["x"].full().reshape(shape)
    return Solution(
        status=solver.stats()["return_status"],
        iterations=solver.stats()["iter_count"],
        cost=float(found["f"]),
        controls=best,
        states=dynamics(best.T).full().T,
        first_gradient=gradient.full().ravel(),
        gradient_seconds=differentiating,
        timing=beside_stock.Timing(compiling, solving),
    )


def solve_in_casadi_alone(task: Task, layers: pendulums.Layers) -> tuple[NDArray[Any], NDArray[Any]]:
    """The best controls and the first gradient, by multiple shooting, with no JAX or ONNX."""
    matrices = [(casadi.DM(w.astype(float)), casadi.DM(b.astype(float))) for w, b in layers]
    x = casadi.MX.sym("x", len(task.start))
    u = casadi.MX.sym("u", len(layers[0][0]) - len(task.start))
    change = pendulums.predicted_change(matrices, casadi.vertcat(x, u).T, casadi).T
    step = casadi.Function("step", [x, u], [x + change])

    problem = casadi.Opti()
    states, controls = problem.variable(x.numel(), task.horizon), problem.variable(u.numel(), task.horizon)
    problem.minimize(task.cost(states, controls))
    problem.subject_to(states == step.map(task.horizon)(casadi.horzcat(task.start, states[:, :-1]), controls))
    problem.subject_to(problem.bounded(-task.limit, casadi.vec(controls), task.limit))
    problem.solver("ipopt", {"print_time": False}, IPOPT)
    best = problem.solve().value(controls).reshape(controls.shape).T

    cost = task.cost(step.mapaccum(task.horizon)(task.start, controls), controls)
    gradient = casadi.Function("gradient", [controls], [casadi.gradient(cost, controls)])
    return best, gradient(0).full().T.ravel()


def difference(found: Any, wanted: Any) -> float:
    """The largest difference, as a share of the largest number wanted."""
    return float(np.max(np.abs(found - wanted)) / (np.max(np.abs(wanted)) or 1))


def check(what: str, error: float, bound: float) -> None:
    print(f"  {what}: {error:.1e} (at most {bound:.0e})", flush=True)
    if not error <= bound:
        sys.exit("That check failed.")


def report(solutions: dict[str, Solution], exact_gradient: NDArray[Any]) -> None:
    print("\nDerivatives  One gradient  Its error  Solving  Iterations  Cost          IPOPT's status")
    for method, s in solutions.items():
        error = (
            "-"
            if s.first_gradient is exact_gradient
            else f"{difference(s.first_gradient, exact_gradient):.1e}"
        )
        print(
            f"{method:<11} {s.gradient_seconds * 1e3:10.2f} ms {error:>10} {s.timing.running:6.2f} s "
            f"{s.iterations:11}  {s.cost:<13.10g} {s.status}"
        )


def check_pendulums(task: Task, ours: Solution, best_controls: NDArray[Any], gradient: NDArray[Any]) -> None:
    check(
        "the gradient, from that of the network written in CasADi",
        difference(ours.first_gradient, gradient),
        1e-11,
    )
    check(
        "the controls, from multiple shooting in CasADi alone", difference(ours.controls, best_controls), 1e-3
    )
    true_states = pendulums.simulate(task.start, ours.controls)
    check(
        "the states, from the true pendulums' under these controls", difference(ours.states, true_states), 0.1
    )
    left_alone = pendulums.simulate(task.start, np.zeros_like(ours.controls))
    ends = [np.linalg.norm(states[-1] - task.target) for states in (true_states, left_alone)]
    print(
        f"The true pendulums end {ends[0]:.3f} from the target; left alone, they end {ends[1]:.3f} from it."
    )


def compare(task: Task, first: Solution) -> None:
    """The two take turns, since a machine's speed drifts by more than they differ."""
    ours, stock = [first], []
    for _ in range(3):
        stock.append(beside_stock.on_stock(solve, task, ADJOINT))
        ours.append(solve(task, ADJOINT))
    print(f"\nStock JAX takes {stock[0].iterations} iterations.")
    check("the cost, from stock's", difference(first.cost, stock[0].cost), 1e-6)
    for what, seconds in (("One gradient", "gradient_seconds"), ("Solving", "timing.running")):
        timings = (x[0].timing._replace(running=min(map(attrgetter(seconds), x[-3:]))) for x in (ours, stock))
        beside_stock.print_ratio(what, *timings)


def make_task(model: Path, network: Network, options: argparse.Namespace) -> Task:
    start = np.linspace(1, -0.5, network.states) if options.start is None else np.array(options.start)
    target = np.zeros(network.states) if options.target is None else np.array(options.target)
    for name, state in (("--start", start), ("--target", target)):
        if len(state) != network.states or not np.isfinite(state).all():
            sys.exit(f"{name} needs {network.states} finite numbers, one for each of the model's states.")
    return Task(model, start, target, options.horizon or (80 if options.full else 40), options.limit)


def run(model: Path, layers: pendulums.Layers | None, options: argparse.Namespace) -> None:
    network = Network(model)
    task = make_task(model, network, options)
    print(
        f"{model.name}: {network.states} states, {network.controls} control(s), {task.horizon} steps",
        flush=True,
    )
    if not network.is_smooth:
        print("This network has kinks (ReLU), so IPOPT stops once the cost settles, and proves no optimum.")
    ours = solve(task, ADJOINT)
    if ours.status not in ("Solve_Succeeded", "Solved_To_Acceptable_Level"):
        sys.exit(f"IPOPT found no optimum: {ours.status} after {ours.iterations} iterations.")
    solutions = {ADJOINT: ours} | {method: solve(task, method) for method in (FORWARD, CENTRAL)}
    independent = solve_in_casadi_alone(task, layers) if layers else None
    report(solutions, independent[1] if independent else ours.first_gradient)

    print("\nRelative differences of")
    stepped = network.reference_steps(np.vstack([task.start, ours.states[:-1]]), ours.controls)
    check("each step, from ONNX's own evaluator", difference(ours.states, stepped), 1e-4)
    check(
        "the gradient, from central differences",
        difference(ours.first_gradient, solutions[CENTRAL].first_gradient),
        1e-4,
    )
    if independent:
        check_pendulums(task, ours, *independent)
    if options.output:
        names = [f"u{n}" for n in range(network.controls)] + [f"x{n}" for n in range(network.states)]
        np.savetxt(
            options.output,
            np.hstack([ours.controls, ours.states]),
            delimiter=",",
            header=",".join(names),
            comments="",
        )
    if options.compare:
        compare(task, ours)


def parse_options() -> argparse.Namespace:
    parser = beside_stock.parser(__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--model", type=Path, help="an ONNX file that maps a state and a control to the next state"
    )
    source.add_argument("--save", type=Path, help="where to keep the trained network")
    parser.add_argument("--start", type=float, nargs="+", help="the first state")
    parser.add_argument("--target", type=float, nargs="+", help="the state to reach and hold (zeros)")
    parser.add_argument("--horizon", type=int, help="how many steps to plan (40, or 80 with --full)")
    parser.add_argument("--limit", type=float, default=1.0, help="the largest size of each control (1)")
    parser.add_argument(
        "--output", type=Path, help="a CSV file for each step's control and the state after it"
    )
    options = parser.parse_args()
    if not options.limit > 0 or (options.horizon is not None and options.horizon < 1):
        parser.error("--limit and --horizon must be above zero")
    for path in (options.save, options.output):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"{path} must name a file in a folder that exists")
    return options


def main() -> None:
    options = parse_options()
    beside_stock.require_tenon()
    with tempfile.TemporaryDirectory() as folder:
        model, layers = options.model or options.save or Path(folder, "pendulums.onnx"), None
        if not options.model:
            layers, error = pendulums.train(*((4, 128, 12_000) if options.full else (2, 48, 6_000)))
            print(f"Trained a network that predicts one step with an RMS error of {error:.1e}.")
            pendulums.save(layers, model)
        try:
            run(model, layers, options)
        except UnsuitableModel as error:
            sys.exit(f"Cannot use {model}: {error}.")


if __name__ == "__main__":
    main()
