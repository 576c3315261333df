"""Ordinary JAX programs that, between them, get each kernel in each of its variants."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax, nn

from jax_tenon_tpu import expert_parallel_mlp
from jax_tenon_tpu.rewriting.activations import _COMPARISONS, _REPLAYS

AXIS = "experts"
EXPERTS = 4
F32, FP8 = "float32", "float8_e4m3fn"


class Case(NamedTuple):
    kernel: str  # dense, grouped, resident or routed
    sizes: tuple[int, int, int]  # tokens, hidden, width
    every_tile: bool = False  # that the tuner is offered, and not the default alone
    dtype: str = "bfloat16"
    weights: str | None = None  # if narrower than `dtype`
    out_dtype: str | None = None
    precision: str = "bfloat16"
    gated: bool = True
    scaled: bool = False
    biased: bool = False
    out_in: bool = False
    stacked: bool = False
    activation: str = "silu"
    combine: Callable | None = None  # takes the place of the activation that the rewriter read

    @property
    def is_layer(self):
        return self.kernel in ("resident", "routed")

    def operands(self):
        tokens, hidden, width = self.sizes
        experts, array = (EXPERTS,) * (self.kernel != "dense"), jax.ShapeDtypeStruct

        def weight(*shape):
            values = array(experts + shape[:: -1 if self.out_in else 1], self.weights or self.dtype)
            vector = array(experts * self.is_layer + shape[1:], self.dtype)
            return values, vector if self.scaled else None, vector if self.biased else None

        weights = {"up": weight(hidden, width), "down": weight(width, hidden)}
        weights |= {"gate": weight(hidden, width)} if self.gated else {}
        routing = array((tokens, 2) if self.is_layer else (EXPERTS,), "int32")
        return array((tokens, hidden), self.dtype), weights, routing

    def program(self, x, weights, routing):
        if self.is_layer:
            given = {name: (w, scale) if self.scaled else w for name, (w, scale, _) in weights.items()}
            options = {"mesh": jax.sharding.get_abstract_mesh(), "activation": self.activation}
            return expert_parallel_mlp(x, routing, x[:, :2], **given, **options, axis_name=AXIS)
        if self.stacked:
            return lax.scan(lambda x, layer: (self._mlp(jnp.dot, x, layer), None), x, weights)[0]
        ragged_dot = functools.partial(lax.ragged_dot, group_sizes=routing)
        return self._mlp(jnp.dot if self.kernel == "dense" else ragged_dot, x, weights)

    def _mlp(self, multiply, x, weights):
        def project(rows, values, scale, bias, dtype=None):
            values = (values.mT if self.out_in else values).astype(x.dtype)
            result = multiply(rows, values, preferred_element_type=dtype)
            result = result if scale is None else result * scale
            return result if bias is None else result + bias

        inner = getattr(nn, self.activation)(project(x, *weights["up"]))
        inner = inner * project(x, *weights["gate"]) if self.gated else inner
        return project(inner, *weights["down"], self.out_dtype)


def every_op(up, gate):
    """Chains all that the rewriter can replay for a chip. No one version of JAX writes all of it."""
    value, mask = up, up < gate
    for name, replay in sorted(_REPLAYS.items()):
        if name in _COMPARISONS:
            mask |= replay(value, gate)
        elif name in ("and", "or", "not"):
            mask = replay(mask) if name == "not" else replay(mask, value < up)
        elif name in ("add", "subtract", "multiply", "divide", "maximum", "minimum"):
            value = replay(value, gate)
        elif name != "fma":
            operands = {"clamp": (gate, value, up), "select": (mask, value, gate), "number": (mask,)}
            value += replay(*operands.get(name, (value,)))
    return value


SMALL = 40, 128, 384
VARIANTS = {
    "ungated": {"gated": False, "activation": "relu"},
    "fp8": {"weights": FP8, "scaled": True, "activation": "gelu"},
    "float32": {"dtype": F32},
    "float32 at the highest precision": {"dtype": F32, "precision": "highest"},
    "float32 with fp8 weights": {"dtype": F32, "weights": FP8},
}
REWRITTEN_VARIANTS = {
    "scales and biases": {"scaled": True, "biased": True},
    "[out, in] weights": {"out_in": True},
    "a float32 result": {"out_dtype": F32},
    "every op": {"combine": every_op},
}
BASES = [
    Case("dense", SMALL),
    Case("grouped", SMALL),
    Case("resident", SMALL),
    Case("routed", (200, 128, 384)),
]
CASES = {
    **{
        f"{base.kernel}, {name}": base._replace(**change)
        for base in BASES
        for name, change in (VARIANTS if base.is_layer else VARIANTS | REWRITTEN_VARIANTS).items()
    },
    # These sizes leave edge tiles, and XLA keeps some of the weights by column.
    "dense, every tile": Case("dense", (20, 300, 1160), every_tile=True),
    "grouped, every tile": Case("grouped", (200, 256, 392), every_tile=True),
    "resident, every tile": Case("resident", (7, 256, 392), every_tile=True),
    "routed, every tile": Case("routed", (200, 256, 392), every_tile=True),
    "grouped, stacked layers": Case("grouped", SMALL, stacked=True),
    "dense, two input buffers": Case("dense", (2048, 1024, 4096)),
    # Here the chip's VMEM decides the tiles.
    "dense, wider than VMEM": Case("dense", (256, 16384, 53248)),
    "grouped, Qwen": Case("grouped", (2048, 6144, 2560)),
    "resident, Qwen": Case("resident", (16, 6144, 2560)),
    "routed, Qwen": Case("routed", (4096, 6144, 2560)),
}
