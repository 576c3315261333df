"""Optax on the adapters of a policy, whatever the loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx

from post_training.model import Policy


class Trainer:
    def __init__(
        self,
        policy: Policy,
        loss: Callable[..., jax.Array],
        rate: float,
        steps: int,
        trained: Any = nnx.LoRAParam,
    ) -> None:
        graph, self.adapters, self.frozen = nnx.split(policy, trained, ...)
        schedule = optax.warmup_cosine_decay_schedule(rate / 4, rate, steps // 10, steps, rate / 10)
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.95))

        def update(adapters: Any, state: Any, frozen: Any, *batch: Any) -> tuple[Any, Any, jax.Array]:
            value, gradient = jax.value_and_grad(lambda a: loss(nnx.merge(graph, a, frozen), *batch))(
                adapters
            )
            updates, state = optimizer.update(gradient, state)
            return optax.apply_updates(adapters, updates), state, value

        self.graph = graph
        self.state = jax.device_put(jax.jit(optimizer.init)(self.adapters), policy.embedding[...].device)
        # The adapters are not donated: a sampler may still be reading them.
        self.update = jax.jit(update, donate_argnames="state")

    @property
    def policy(self) -> Policy:
        policy: Policy = nnx.merge(self.graph, self.adapters, self.frozen)
        return policy

    def step(self, *batch: Any) -> float:
        self.adapters, self.state, value = self.update(self.adapters, self.state, self.frozen, *batch)
        return float(value)
