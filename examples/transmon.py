"""Rabi oscillations of a driven, damped transmon, solved by jaxquantum and checked against QuTiP.

python examples/transmon.py [--full] [--compare]
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxquantum as jqt
import numpy as np
import qutip
from jaxquantum.devices import Transmon

import beside_stock

# Times are in ns, and frequencies in GHz.
LEVELS = 4
CHARGING_ENERGY, JOSEPHSON_ENERGY, CHARGE_STATES = 0.22, 14.0, 41
RABI_FREQUENCY, RISE_TIME, MAX_DETUNING = 0.04, 5.0, 0.08
LIFETIME, DEPHASING_TIME = 400.0, 600.0  # a poor qubit, so that the damping shows
TOLERANCE = 1e-5


class Model(NamedTuple):
    """A transmon in the frame that turns at its 0-1 frequency, as operators of jaxquantum or of QuTiP."""

    drift: Any
    lower: Any
    number: Any

    def jumps(self, lifetime: float, dephasing_time: float) -> list[Any]:
        return [self.lower * lifetime**-0.5, self.number * (2 / dephasing_time) ** 0.5]


@jax.jit
def model_in_jaxquantum() -> Model:
    parameters = {"Ec": CHARGING_ENERGY, "Ej": JOSEPHSON_ENERGY}
    device = Transmon.create(LEVELS, parameters, N_pre_diag=CHARGE_STATES)
    energies = device.eig_systems["vals"][:LEVELS] - device.eig_systems["vals"][0]
    couplings = abs(jnp.diag(device.ops["n"].data, 1))
    drift = jqt.Qarray.create(2 * jnp.pi * jnp.diag(energies - energies[1] * jnp.arange(LEVELS)))
    return Model(drift, jqt.Qarray.create(jnp.diag(couplings / couplings[0], 1)), jqt.num(LEVELS))


def model_in_qutip() -> Model:
    charge, hop = qutip.charge(CHARGE_STATES // 2), qutip.tunneling(CHARGE_STATES)
    energies, states = (4 * CHARGING_ENERGY * charge**2 - JOSEPHSON_ENERGY / 2 * hop).eigenstates()
    energies = energies[:LEVELS] - energies[0]
    couplings = np.abs([charge.matrix_element(states[n], states[n + 1]) for n in range(LEVELS - 1)])
    drift = qutip.qdiags(2 * np.pi * (energies - energies[1] * np.arange(LEVELS)), 0)
    return Model(drift, qutip.qdiags(couplings / couplings[0], 1), qutip.num(LEVELS))


def evolve(model: Model, detuning: jax.Array, times: jax.Array) -> Any:
    """The density matrix at each time, from the ground state."""
    still = model.drift - 2 * jnp.pi * detuning * model.number
    drive = jnp.pi * RABI_FREQUENCY * (model.lower + model.lower.dag())
    return jqt.mesolve(
        lambda t: still + jnp.tanh(t / RISE_TIME) * drive,
        jqt.basis(LEVELS, 0).to_dm(),
        times,
        c_ops=jqt.Qarray.from_list(model.jumps(LIFETIME, DEPHASING_TIME)),
        solver_options=jqt.SolverOptions.create(progress_meter=False),
    ).data


def evolve_in_qutip(model: Model, detuning: float, times: np.ndarray) -> np.ndarray:
    still = model.drift - 2 * np.pi * detuning * model.number
    drive = np.pi * RABI_FREQUENCY * (model.lower + model.lower.dag())
    result = qutip.mesolve(
        [still, [drive, lambda t: np.tanh(t / RISE_TIME)]],
        qutip.fock_dm(LEVELS, 0),
        times,
        c_ops=model.jumps(LIFETIME, DEPHASING_TIME),
        options={"rtol": 1e-10, "atol": 1e-12},
    )
    return np.array([state.full() for state in result.states])


def simulate(detunings: np.ndarray, times: np.ndarray) -> list[tuple[np.ndarray, beside_stock.Timing]]:
    """One run on resonance, then a sweep under `vmap`."""
    model = model_in_jaxquantum()
    return [
        beside_stock.timed(evolve, model, np.array(0.0), times, repeats=10),
        beside_stock.timed(jax.vmap(evolve, (None, 0, None)), model, detunings, times),
    ]


def main() -> None:
    options = beside_stock.parser(__doc__).parse_args()
    beside_stock.require_tenon()
    count, duration = (41, 400) if options.full else (9, 100)
    detunings, times = np.linspace(-MAX_DETUNING, MAX_DETUNING, count), np.linspace(0, duration, 201)
    reference = model_in_qutip()
    anharmonicity = reference.drift[2, 2].real / (2 * np.pi)
    print(f"A transmon of {LEVELS} levels, with an anharmonicity of {1e3 * anharmonicity:.1f} MHz")

    cases = {"On resonance": np.zeros(1), f"A sweep of {count} detunings": detunings}
    runs = simulate(detunings, times)
    for (name, swept), (states, _) in zip(cases.items(), runs, strict=True):
        expected = np.reshape([evolve_in_qutip(reference, x, times) for x in swept], states.shape)
        error, populations = abs(states - expected).max(), states.diagonal(0, -2, -1).real
        print(
            f"{name}, for {duration} ns: level 1 peaks at {populations[..., 1].max():.4f} and level 2 at "
            f"{populations[..., 2].max():.4f}. The density matrices are within {error:.1e} of QuTiP's."
        )
        if not error < TOLERANCE:
            sys.exit(f"That is more than the {TOLERANCE} allowed.")
    if options.compare:
        stock = beside_stock.on_stock(simulate, detunings, times)
        for name, (_, ours), (_, theirs) in zip(cases, runs, stock, strict=True):
            beside_stock.print_ratio(name, ours, theirs)


if __name__ == "__main__":
    main()
