"""A mixture-of-experts layer over several devices, in the two ways of moving its tokens."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tenon_tpu import expert_parallel_mlp

AXIS = "experts"


def arguments(tokens: int, hidden: int, width: int, experts: int, top: int) -> tuple[np.ndarray, ...]:
    """Tokens, their experts and routing weights, and the gate, up and down weights."""
    generator = np.random.default_rng(0)
    choices = generator.random((tokens, experts)).argsort(1)[:, :top].astype(np.int32)
    shapes = [(experts, hidden, width), (experts, hidden, width), (experts, width, hidden)]
    weights = [generator.standard_normal(shape, np.float32) / shape[1] ** 0.5 for shape in shapes]
    x = generator.standard_normal((tokens, hidden), np.float32)
    return x, choices, generator.random((tokens, top), np.float32), *weights


def by_all_reduce(mesh: Any, x: Any, choices: Any, shares: Any, gate: Any, up: Any, down: Any) -> Any:
    return expert_parallel_mlp(x, choices, shares, gate=gate, up=up, down=down, mesh=mesh, axis_name=AXIS)


def by_all_to_all(mesh: Any, *operands: Any) -> Any:
    """Each device has a share of the tokens, and sends each to its experts and back. None is dropped."""
    return jax.shard_map(_exchange, mesh=mesh, in_specs=jax.P(AXIS), out_specs=jax.P(AXIS), check_vma=False)(
        *operands
    )


def _exchange(x: Any, choices: Any, shares: Any, gate: Any, up: Any, down: Any) -> Any:
    devices, me, local = lax.axis_size(AXIS), lax.axis_index(AXIS), len(up)
    order = jnp.argsort(choices.ravel())
    experts, tokens = choices.ravel()[order], order // choices.shape[1]
    counts = lax.all_gather(jnp.bincount(experts // local, length=devices), AXIS)  # by sender and receiver

    def send(rows: Any, room: int, filler: int, counts: Any) -> Any:
        starts, targets = (counts.cumsum(1) - counts)[me], (counts.cumsum(0) - counts)[me]
        empty = jnp.full((room, *rows.shape[1:]), filler, rows.dtype)
        return lax.ragged_all_to_all(rows, empty, starts, counts[me], targets, counts[:, me], axis_name=AXIS)

    room = devices * len(order)
    arrived, wanted = send(x[tokens], room, 0, counts), send(experts % local, room, local, counts)
    by_expert, sizes = jnp.argsort(wanted), jnp.bincount(wanted, length=local)
    rows = arrived[by_expert]
    middle = jax.nn.silu(lax.ragged_dot(rows, gate, sizes)) * lax.ragged_dot(rows, up, sizes)
    returned = send(lax.ragged_dot(middle, down, sizes)[jnp.argsort(by_expert)], len(order), 0, counts.T)
    return jnp.zeros_like(x).at[tokens].add(returned * shares.ravel()[order, None])


LAYERS = {"all-reduce": by_all_reduce, "all-to-all": by_all_to_all}


def placed(way: str, mesh: Any, arrays: tuple[np.ndarray, ...]) -> tuple[Any, ...]:
    """Where the layer wants them, so that it moves nothing else."""
    split = jax.NamedSharding(mesh, jax.P(AXIS))
    tokens = jax.NamedSharding(mesh, jax.P()) if way == "all-reduce" else split
    return (*jax.device_put(arrays[:3], tokens), *jax.device_put(arrays[3:], split))


def bytes_moved(x: np.ndarray, choices: np.ndarray, experts: int, devices: int) -> dict[str, int]:
    """Between devices, in all."""
    homes = np.arange(len(x))[:, None] // (len(x) // devices)
    travelling = int((choices // (experts // devices) != homes).sum())
    counts = 4 * devices * devices * (devices - 1)
    exchanged = travelling * (2 * x[0].nbytes + choices.itemsize) + counts
    return {"all-reduce": 2 * (devices - 1) * x.nbytes, "all-to-all": exchanged}
