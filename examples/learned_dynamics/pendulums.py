"""A known system, and a network trained to predict it.

Damped pendulums hang in a row, joined by springs, and every second one has a motor. The state is all the
angles and then all the speeds.
"""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
import scipy.integrate
from jax import Array
from numpy.typing import NDArray

GRAVITY, SPRING, DAMPING, MOTOR = 1.0, 0.8, 0.05, 0.5
STEP_SECONDS = 0.25
TRAINED_RANGE = 1.5  # of each angle, speed and control
BATCH = 128

Layers = list[tuple[Any, Any]]


def rates(state: Any, control: Any, xp: Any) -> Any:
    angles, speeds = xp.split(state, 2)
    neighbours = xp.concatenate([angles[:1], angles[:-1]]) + xp.concatenate([angles[1:], angles[-1:]])
    motors = xp.stack([control, xp.zeros_like(control)], axis=1).ravel()
    torques = (
        SPRING * (neighbours - 2 * angles) - GRAVITY * xp.sin(angles) - DAMPING * speeds + MOTOR * motors
    )
    return xp.concatenate([speeds, torques])


def simulate(state: NDArray[Any], controls: NDArray[Any]) -> NDArray[Any]:
    """The true system's state after each control, by SciPy."""
    states = []
    for control in controls:
        solution = scipy.integrate.solve_ivp(
            lambda _, x, u: rates(x, u, np), (0, STEP_SECONDS), state, args=(control,), rtol=1e-9, atol=1e-9
        )
        states.append(state := solution.y[:, -1])
    return np.stack(states)


def runge_kutta_change(state: Array, control: Array) -> Any:
    slopes = [rates(state, control, jnp)]
    for fraction in (0.5, 0.5, 1):
        slopes.append(rates(state + fraction * STEP_SECONDS * slopes[-1], control, jnp))
    return STEP_SECONDS / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])


def predicted_change(layers: Layers, x: Any, xp: Any) -> Any:
    """`xp` is jax.numpy or casadi."""
    for weights, bias in layers[:-1]:
        x = xp.tanh(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def train(count: int, width: int, steps: int) -> tuple[Layers, float]:
    """The layers for `count` pendulums, and their RMS error on the last batch, which is a fresh one."""
    sizes = [2 * count + count // 2, width, width, 2 * count]
    generator = np.random.default_rng(0)
    initial = [
        (generator.normal(0, 0.5 / m**0.5, (m, n)).astype(np.float32), np.zeros((1, n), np.float32))
        for m, n in itertools.pairwise(sizes)
    ]
    optimiser = optax.adam(optax.cosine_decay_schedule(5e-3, steps))

    def loss(layers: Layers, key: Array) -> Array:
        x = jax.random.uniform(key, (BATCH, sizes[0]), jnp.float32, -TRAINED_RANGE, TRAINED_RANGE)
        wanted = jax.vmap(runge_kutta_change)(x[:, : 2 * count], x[:, 2 * count :])
        return jnp.mean((predicted_change(layers, x, jnp) - wanted) ** 2)

    def update(carry: tuple[Layers, Any], key: Array) -> tuple[tuple[Layers, Any], Array]:
        layers, moments = carry
        error, gradients = jax.value_and_grad(loss)(layers, key)
        changes, moments = optimiser.update(gradients, moments)
        return (optax.apply_updates(layers, changes), moments), error

    @jax.jit
    def fit(layers: Layers) -> tuple[Layers, Array]:
        keys = jax.random.split(jax.random.key(0), steps)
        (layers, _), errors = jax.lax.scan(update, (layers, optimiser.init(layers)), keys)
        return layers, jnp.sqrt(errors[-1])

    with jax.enable_x64(False):
        layers, error = jax.device_get(fit(initial))
    return layers, float(error)


def save(layers: Layers, path: Path) -> None:
    node = onnx.helper.make_node
    nodes, tensors = [node("Concat", ["state", "control"], ["x0"], axis=1)], []
    for n, (weights, bias) in enumerate(layers):
        tensors += [
            onnx.numpy_helper.from_array(weights, f"w{n}"),
            onnx.numpy_helper.from_array(bias, f"b{n}"),
        ]
        nodes.append(node("Gemm", [f"x{n}", f"w{n}", f"b{n}"], [f"y{n}"]))
        if n < len(layers) - 1:
            nodes.append(node("Tanh", [f"y{n}"], [f"x{n + 1}"]))
    nodes.append(node("Add", ["state", nodes[-1].output[0]], ["next_state"]))
    states = layers[-1][0].shape[1]
    widths = {"state": states, "control": layers[0][0].shape[0] - states, "next_state": states}
    ports = [
        onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["batch", w]) for n, w in widths.items()
    ]
    graph = onnx.helper.make_graph(nodes, "pendulums", ports[:2], ports[2:], tensors)
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 18)])
    path.write_bytes(model.SerializeToString())
