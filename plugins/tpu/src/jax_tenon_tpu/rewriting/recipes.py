"""A match apart from its module: a JAX function of the match's operands."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_tenon_tpu.chips import Chip
from jax_tenon_tpu.kernels.dense import dense_mlp, dense_traffic
from jax_tenon_tpu.kernels.grouped import grouped_mlp, grouped_tiles, grouped_traffic
from jax_tenon_tpu.kernels.grouped_visits import GroupedTiles
from jax_tenon_tpu.kernels.mlp import Mlp, Order, Weight
from jax_tenon_tpu.kernels.tiles import Tiles, candidates
from jax_tenon_tpu.rewriting import values as v
from jax_tenon_tpu.rewriting.activations import Activation
from jax_tenon_tpu.rewriting.matching import Match
from jax_tenon_tpu.rewriting.products import Channels, Projection

AnyTiles: TypeAlias = Tiles | GroupedTiles
_Vectors = tuple[tuple[int, tuple[int, ...]], ...]  # the number of an operand, and the shape to give it


def operand_type(dtype: np.dtype) -> np.dtype:
    """The kernel takes its sizes and indices as int32."""
    return np.dtype(np.int32) if dtype.kind in "iu" else dtype


class _Layer(NamedTuple):
    weights: int
    scales: _Vectors
    biases: _Vectors
    columns: tuple[int, int, int] | None
    is_out_in: bool

    def weight(self, operands: Sequence[jax.Array]) -> Weight:
        values = operands[self.weights].mT if self.is_out_in else operands[self.weights]

        def joined(vectors: _Vectors, join: Callable[[Any, Any], Any]) -> jax.Array | None:
            target = (*values.shape[:-2], values.shape[-1])
            arrays = [jnp.broadcast_to(operands[i].reshape(shape), target) for i, shape in vectors]
            return functools.reduce(join, (x.astype(jnp.float32) for x in arrays)) if arrays else None

        whole = Weight(values, joined(self.scales, operator.mul), joined(self.biases, operator.add))
        if self.columns is None:
            return whole
        start, stop, step = self.columns
        part: Weight = jax.tree.map(lambda x: jax.lax.slice_in_dim(x, start, stop, step, x.ndim - 1), whole)
        return part


@dataclass(frozen=True)
class Recipe:
    """Equal recipes share one kernel. The input comes first, and then any group sizes or layer."""

    operands: tuple[jax.ShapeDtypeStruct, ...]
    layers: tuple[_Layer, ...]  # up, down and perhaps gate
    activation: Activation
    is_grouped: bool
    is_stacked: bool
    is_precise: bool
    shape: tuple[int, ...]
    dtype: np.dtype

    @staticmethod
    def of(match: Match) -> Recipe:
        operands = match.operands

        def vectors(channels: tuple[Channels, ...]) -> _Vectors:
            return tuple((operands.index(each.value), each.shape) for each in channels)

        def layer(each: Projection) -> _Layer:
            scales, biases = vectors(each.scales), vectors(each.biases)
            return _Layer(operands.index(each.weights), scales, biases, each.columns, each.is_out_in)

        up, *gate = match.branches
        return Recipe(
            tuple(jax.ShapeDtypeStruct(v.shape(x), operand_type(v.dtype(x))) for x in operands),
            tuple(map(layer, (up, match.down, *gate))),
            match.activation,
            match.down.group_sizes is not None,
            match.layer is not None,
            any(each.is_precise for each in (*match.branches, match.down)),
            v.shape(match.down.result),
            v.dtype(match.down.result),
        )

    def compute(
        self, operands: Sequence[jax.Array], chip: Chip, interpret: bool, tiles: AnyTiles
    ) -> jax.Array:
        x, mlp, *sizes = self._arguments(*operands)
        kernel: Any = grouped_mlp if sizes else dense_mlp
        order = Order(*(layer.is_out_in for layer in self.layers[:2]))
        with self._precision():
            result = kernel(
                x,
                mlp,
                self.activation,
                *sizes,
                chip=chip,
                out_dtype=self.dtype,
                tiles=tiles,
                order=order,
                interpret=interpret,
            )
        return jnp.reshape(result, self.shape)

    def compute_unfused(self, operands: Sequence[jax.Array]) -> jax.Array:
        """The same in plain JAX, for the kernel to be timed against."""
        x, mlp, *sizes = self._arguments(*operands)
        if self.is_stacked:
            mlp, sizes = jax.tree.map(lambda stack: stack[operands[1].reshape(())], mlp), []

        def project(rows: jax.Array, weight: Weight) -> jax.Array:
            multiply: Any = jax.lax.ragged_dot if sizes else jnp.dot
            product: jax.Array = multiply(
                rows, weight.values.astype(x.dtype), *sizes, preferred_element_type=jnp.float32
            )
            for vector, join in (weight.scale, operator.mul), (weight.bias, operator.add):
                if vector is not None:
                    spread = (
                        jnp.repeat(vector, sizes[0], 0, total_repeat_length=len(x)) if sizes else vector[None]
                    )
                    product = join(product, spread)
            return product

        with self._precision():
            middle = self.activation(*(project(x, each) for each in (mlp.up, mlp.gate) if each is not None))
            result = project(middle.astype(x.dtype), mlp.down)
        if sizes:
            result = jnp.where(jnp.arange(len(x))[:, None] < sizes[0].sum(), result, 0)
        return result.astype(self.dtype).reshape(self.shape)

    def tiles(self, chip: Chip) -> Sequence[AnyTiles]:
        """Those that fit the chip's VMEM, the default first."""
        x, mlp, *sizes = jax.eval_shape(self._arguments, *self.operands)
        fitting: Any = grouped_tiles if sizes else candidates
        return list(fitting(x, mlp, chip=chip, out_dtype=self.dtype))

    def traffic(self, chip: Chip, rows: int) -> int | None:
        """The bytes of HBM that the kernel moves with `rows` in groups, or None if it has no tiles."""
        x, mlp, *sizes = jax.eval_shape(self._arguments, *self.operands)
        if self.is_stacked:  # only one layer is read
            mlp = jax.tree.map(lambda a: jax.ShapeDtypeStruct((1, *a.shape[1:]), a.dtype), mlp)
        if sizes:
            return grouped_traffic(x, mlp, chip=chip, out_dtype=self.dtype, grouped_rows=rows)
        return dense_traffic(x, mlp, chip=chip, out_dtype=self.dtype)

    def _precision(self) -> Any:
        return jax.default_matmul_precision("highest" if self.is_precise else "bfloat16")

    def _arguments(self, *operands: jax.Array) -> tuple[Any, ...]:
        x = operands[0].reshape(-1, operands[0].shape[-1])
        mlp = Mlp(*(layer.weight(operands) for layer in self.layers))
        if self.is_stacked:
            layers = jnp.arange(len(mlp.up.values))
            layer = jnp.clip(operands[1], 0, len(layers) - 1)  # as `dynamic_slice` does
            return x, mlp, jnp.where(layers == layer, len(x), 0)
        return (x, mlp, operands[1]) if self.is_grouped else (x, mlp)
