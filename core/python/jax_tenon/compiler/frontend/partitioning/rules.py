"""Sharding rules: the factors along which an op may be partitioned. An op not named here is replicated.

In Shardy, a factor is a loop of the op, like a letter of an einsum. It indexes at most one dimension
of each operand and result.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from jaxlib.mlir.dialects import sdy, stablehlo

from jax_tenon.compiler.frontend.attributes import optional
from jax_tenon.compiler.frontend.meshes import Axis, Sharding
from jax_tenon.compiler.frontend.partitioning.editing import kind, producer, shape
from jax_tenon.support.structs import dataclass

# For each dimension of a tensor, its factors, the major one first.
Factors: TypeAlias = tuple[tuple[int, ...], ...]

_ELEMENTWISE = """abs add and atan2 bitcast_convert cbrt ceil clamp compare complex convert cosine
    count_leading_zeros divide exponential exponential_minus_one floor imag is_finite log log_plus_one
    logistic maximum minimum multiply negate not or popcnt power real reduce_precision remainder
    round_nearest_afz round_nearest_even rsqrt select shift_left shift_right_arithmetic shift_right_logical
    sign sine sqrt subtract tan tanh xor
    @mhlo.erf @LayoutConstraint @annotate_device_placement @MoveToHost @MoveToDevice"""
_OTHERS = """broadcast_in_dim transpose reshape slice dynamic_slice dynamic_update_slice pad concatenate
    reverse dot_general convolution reduce reduce_window select_and_scatter sort gather scatter fft cholesky
    triangular_solve @mhlo.topk @tenon.ragged_dot
    all_reduce all_gather all_to_all reduce_scatter collective_permute"""
_SPLITTABLE = frozenset(f"{_ELEMENTWISE} {_OTHERS}".split())
_IDEMPOTENT = frozenset({"maximum", "minimum", "and", "or"})
_ZERO, _ONE = r"-?0(\.0+e\+00)?", r"1(\.0+e\+00)?"
_IDENTITIES = {"add": rf"{_ZERO}|false|\({_ZERO},{_ZERO}\)", "multiply": rf"{_ONE}|true|\({_ONE},{_ZERO}\)"}


@dataclass(frozen=True)
class ShardingRule:
    """Shardy's `OpShardingRuleAttr`, as plain values."""

    sizes: tuple[int, ...]
    tensors: tuple[Factors, ...]  # the operands, then the results
    operands: int
    reduced: frozenset[int] = frozenset()  # reduction factors: sharding one gives partial results
    replicated: frozenset[int] = frozenset()  # factors that must not be sharded

    def attribute(self, is_custom: bool = False) -> Any:
        """Only a custom rule outlasts propagation."""
        mappings = [
            sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get(list(factors)) for factors in tensor])
            for tensor in self.tensors
        ]
        inputs, outputs = mappings[: self.operands], mappings[self.operands :]
        return sdy.OpShardingRuleAttr.get(
            list(self.sizes),
            inputs,
            outputs,
            sorted(self.reduced),
            sorted(self.replicated),
            is_custom=is_custom,
        )

    def reduction_axes(self, shardings: Sequence[Sharding | None]) -> list[Axis]:
        """The mesh axes that shard a reduction factor, along which devices hold partial results."""
        found = {
            factors[0]: sharding.dimensions[dimension]
            for tensor, sharding in zip(self.tensors, shardings, strict=True)
            for dimension, factors in enumerate(tensor)
            if sharding is not None and factors[0] in self.reduced
        }
        return [axis for axes in found.values() for axis in axes]

    def allows(self, shardings: Sequence[Sharding | None]) -> bool:
        """Whether each device has the same range of every factor in all the tensors."""
        return _allows(self, tuple(shardings))


@lru_cache(maxsize=1024)
def _allows(rule: ShardingRule, shardings: tuple[Sharding | None, ...]) -> bool:
    seen: dict[int, bytes] = dict.fromkeys(rule.replicated, b"")
    for tensor, sharding in zip(rule.tensors, shardings, strict=True):
        for dimension, factors in enumerate(tensor):
            axes = sharding.dimensions[dimension] if sharding else ()
            parts = math.prod(axis.size for axis in axes)
            index = sharding.mesh.index(axes) if sharding and axes else np.zeros(1)
            for factor in factors:
                size = rule.sizes[factor]
                if size % parts and parts % size:
                    return False
                taken = min(size, parts)
                parts //= taken
                ranges = (index // parts % taken).tobytes() if taken > 1 else b""
                if seen.setdefault(factor, ranges) != ranges:
                    return False
            if parts > 1:
                return False
    return True


def combiner(op: Any) -> str | None:
    """The name of the op with which an all-reduce can combine this op's partial results, or None."""
    name = kind(op)
    if name in ("dot_general", "convolution", "@tenon.ragged_dot"):
        return "add"
    if name not in ("reduce", "scatter") or len(op.results) != 1:
        return None
    block = op.regions[0].blocks[0]
    if len(block.operations) != 2 or op.operands[0].type.element_type != op.results[0].type.element_type:
        return None
    step, last = (view.operation for view in block.operations)
    if set(step.operands) != set(block.arguments) or list(last.operands) != list(step.results):
        return None
    if name == "scatter":
        is_real = re.fullmatch(r"b?f(16|32|64)|u?i(8|16|32|64)", str(op.results[0].type.element_type))
        return "add" if kind(step) == "add" and is_real else None
    if kind(step) in _IDEMPOTENT:
        return kind(step)
    # Every device starts from the initial value, so it must be the identity.
    start = producer(op.operands[1])
    identity = _IDENTITIES.get(kind(step))
    if identity is None or start is None or not start.name.endswith(".constant"):
        return None
    # The bindings cannot return a complex attribute.
    text = start.get_asm(use_local_scope=True, assume_verified=True)
    return kind(step) if re.search(f"dense<({identity})>", text) else None


def _padded(op: Any) -> Collection[int]:
    amounts = (op.attributes[name] for name in ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return [d for each in amounts for d, amount in enumerate(each) if amount]


def _convolved(op: Any) -> Collection[int]:
    numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    if op.attributes["batch_group_count"].value > 1:
        return range(len(shape(op.operands[0])))
    grouped = [numbers.input_feature_dimension] * (op.attributes["feature_group_count"].value > 1)
    return [*numbers.input_spatial_dimensions, *grouped]


def _scattered(op: Any) -> Collection[int]:
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    return [*numbers.scattered_dims_to_operand_dims, *numbers.inserted_window_dims]


def _updated(op: Any) -> Collection[int]:
    return [d for d, (m, n) in enumerate(zip(*map(shape, op.operands[:2]), strict=True)) if m != n]


# Dimensions of the first operand that must be replicated, even if Shardy's rule lets them be sharded.
_REPLICATED_DIMENSIONS: dict[str, Callable[[Any], Collection[int]]] = {
    "pad": _padded,
    "convolution": _convolved,
    "scatter": _scattered,
    "dynamic_update_slice": _updated,
    "concatenate": lambda op: [op.attributes["dimension"].value],
    "all_to_all": lambda op: [op.attributes[f"{end}_dimension"].value for end in ("split", "concat")],
    "@mhlo.topk": lambda op: [len(shape(op.operands[0])) - 1],
}


def has_builtin_rule(op: Any) -> bool:
    """Whether it is a custom call that Shardy has a sound rule for, with the shapes that the rule assumes."""
    name, shapes = kind(op), [shape(x) for x in (*op.operands, *op.results)]
    if name not in _SPLITTABLE or len(op.operands) != 1:
        return False
    if name == "@mhlo.topk":
        return len(shapes) == 3 and shapes[1] == shapes[2] and len(shapes[0]) == len(shapes[1]) > 0
    return len(shapes) == 2 and shapes[0] == shapes[1]


def replicated_rule(op: Any, batch: int = 0) -> Any:
    """A rule attribute that needs every dimension replicated, but for `batch` leading ones that all share."""
    shapes, numbers = [shape(x) for x in (*op.operands, *op.results)], itertools.count(batch)
    tensors = tuple(tuple((d if d < batch else next(numbers),) for d in range(len(each))) for each in shapes)
    sizes = (*shapes[0][:batch], *(size for each in shapes for size in each[batch:]))
    replicated = frozenset(range(batch, len(sizes)))
    return ShardingRule(sizes, tensors, len(op.operands), replicated=replicated).attribute(batch > 0)


def batched_call_rule(op: Any) -> Any:
    """A rule attribute for a call that names its batch dimensions and has no rule, or else None."""
    if not is_batched_call(op) or optional(op, "sdy.sharding_rule") is not None:
        return None
    count = op.attributes["mhlo.frontend_attributes"]["num_batch_dims"].value
    batch = int(count) if str(count).isdecimal() else 0
    batches = {shape(x)[:batch] for x in (*op.operands, *op.results)}
    return replicated_rule(op, batch) if list(map(len, batches)) == [batch] else None


def is_batched_call(op: Any) -> bool:
    """JAX marks the calls, such as LAPACK's, that may be split along their leading dimensions."""
    attributes = optional(op, "mhlo.frontend_attributes")
    return op.name == "stablehlo.custom_call" and attributes is not None and "num_batch_dims" in attributes


def rule_of(op: Any) -> ShardingRule | None:
    """Shardy's rule for the op, restricted to the factors that are safe to shard. None to replicate it."""
    name, given = kind(op), optional(op, "sdy.sharding_rule")
    if given is None or not (name in _SPLITTABLE or is_batched_call(op)):
        return None
    shapes = tuple(shape(x) for x in (*op.operands, *op.results))
    if any(0 in each for each in shapes):
        return None
    rule = _read(sdy.OpShardingRuleAttr(given))
    replicated = (
        {f for d in _REPLICATED_DIMENSIONS[name](op) for f in rule.tensors[0][d]}
        if name in _REPLICATED_DIMENSIONS
        else set()
    )
    if rule.reduced and combiner(op) is None:
        replicated |= rule.reduced
    if name == "convolution" and op.attributes["feature_group_count"].value > 1:
        replicated |= {f for factors in rule.tensors[1] for f in factors}
    if name == "convolution" and op.attributes["batch_group_count"].value > 1:
        return None
    if name == "reshape" or name not in _SPLITTABLE:
        present = [{f for factors in tensor for f in factors} for tensor in rule.tensors]
        replicated |= set.union(*present) - set.intersection(*present)
    return _restricted(rule, shapes, frozenset(replicated), name == "reshape")


def _read(given: Any) -> ShardingRule:
    mappings = map(sdy.TensorMappingAttr, (*given.operand_mappings, *given.result_mappings))
    tensors = tuple(
        tuple(tuple(sdy.DimMappingAttr(x).factor_indices) for x in mapping.dim_mappings)
        for mapping in mappings
    )
    replicated = frozenset((*given.need_replication_factors, *given.permutation_factors))
    return ShardingRule(
        tuple(given.factor_sizes),
        tensors,
        len(given.operand_mappings),
        frozenset(given.reduction_factors),
        replicated,
    )


@lru_cache(maxsize=1024)
def _restricted(
    rule: ShardingRule, shapes: tuple[tuple[int, ...], ...], more: frozenset[int], is_reshape: bool
) -> ShardingRule:
    replicated = set(rule.replicated | more)
    in_results = {f for tensor in rule.tensors[rule.operands :] for factors in tensor for f in factors}
    replicated |= set(range(len(rule.sizes))) - in_results - rule.reduced
    for tensor, sizes in zip(rule.tensors, shapes, strict=True):
        for factors, size in zip(tensor, sizes, strict=True):
            if math.prod(rule.sizes[f] for f in factors) != size or (len(factors) > 1 and not is_reshape):
                replicated |= set(factors)
    if is_reshape:
        return ShardingRule(rule.sizes, rule.tensors, rule.operands, replicated=frozenset(replicated))
    # Each replicated dimension gets a factor of its own, which has its true size.
    numbers: dict[Any, int] = {}
    lengths: dict[int, int] = {}
    tensors = []
    for position, (tensor, sizes) in enumerate(zip(rule.tensors, shapes, strict=True)):
        keys = [
            factors[0] if factors[0] not in replicated else (position, d) for d, factors in enumerate(tensor)
        ]
        renumbered = [numbers.setdefault(key, len(numbers)) for key in keys]
        lengths.update(zip(renumbered, sizes, strict=True))
        tensors.append(tuple((number,) for number in renumbered))
    return ShardingRule(
        tuple(lengths[number] for number in range(len(numbers))),
        tuple(tensors),
        rule.operands,
        frozenset(numbers[f] for f in rule.reduced - replicated),
        frozenset(number for key, number in numbers.items() if isinstance(key, tuple)),
    )


def ragged_dot_rule(op: Any, numbers: Sequence[Sequence[int]]) -> Any:
    """Shards like a plain dot along N and the non-ragged K. Everything else is replicated."""
    _, rhs_batch, lhs_contracting, rhs_contracting, ragged, groups = numbers
    shapes = [shape(x) for x in (*op.operands, *op.results)]
    keys = [[(position, d) for d in range(len(sizes))] for position, sizes in enumerate(shapes)]
    contracting = [(i, j) for i, j in zip(lhs_contracting, rhs_contracting, strict=True) if i not in ragged]
    for i, j in contracting if len(shapes[2]) == 1 else ():
        keys[1][j] = keys[0][i]
    n_keys = [key for d, key in enumerate(keys[1]) if d not in (*rhs_batch, *rhs_contracting, *groups)]
    keys[3][len(keys[3]) - len(n_keys) :] = n_keys
    lengths = {key: size for each in zip(keys, shapes, strict=True) for key, size in zip(*each, strict=True)}
    order = list(lengths)
    reduced = frozenset(order.index(key) for key in keys[0] if key in keys[1])
    replicated = frozenset(range(len(order))) - reduced - set(map(order.index, n_keys))
    tensors = tuple(tuple((order.index(key),) for key in each) for each in keys)
    return ShardingRule(tuple(lengths.values()), tensors, 3, reduced, replicated).attribute(is_custom=True)
