"""Finds the MLP that ends in a given product."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from jax_tenon_tpu.rewriting import values as v
from jax_tenon_tpu.rewriting.activations import Activation, read_activation
from jax_tenon_tpu.rewriting.products import (
    PRODUCTS,
    Projection,
    read_product,
    split,
    upstream,
    with_epilogue,
)
from jax_tenon_tpu.rewriting.values import MismatchError, Op, Value

_MOST_FIRSTS = 3  # more than that is a residual stream, and no near miss


@dataclass(frozen=True)
class Candidate:
    """Products that feed another one, with no reduction on the way."""

    firsts: tuple[Op, ...]
    slices: tuple[Op, ...]
    last: Op

    @property
    def products(self) -> tuple[Op, ...]:
        return (*self.firsts, self.last)

    def __str__(self) -> str:
        x, weights, result = self.firsts[0].operands[0], self.last.operands[1], self.last.result
        is_gated = len(self.firsts) > 1 or len(self.slices) > 1
        experts = f" of {v.shape(weights)[0]} experts" if "ragged" in v.kind(self.last) else ""
        path = " -> ".join(str(list(v.shape(each))) for each in (x, self.last.operands[0], result))
        return f"{'gated ' * is_gated}MLP{experts}, {v.element(x)}{path}"


@dataclass(frozen=True)
class Match:
    branches: tuple[Projection, ...]  # up, and perhaps gate
    activation: Activation
    down: Projection
    ops: frozenset[Op]  # all that the kernel replaces
    layer: Value | None = None  # the index into the weights, if they are stacks

    @property
    def operands(self) -> list[Value]:
        found = [x for x in (self.branches[0].x, self.down.group_sizes, self.layer) if x is not None]
        for each in (*self.branches, self.down):
            found += [each.weights, *(channels.value for channels in (*each.scales, *each.biases))]
        return found


def find_candidate(last: Op) -> Candidate | None:
    ops = upstream(last.operands[0], last.block)
    firsts = [op for op in ops if v.kind(op) in PRODUCTS]
    slices = [op for op in ops if v.kind(op) == "slice"]
    # A slice of something else, such as of stacked biases, does not split a product.
    views = ("reshape", "convert", "sdy.sharding_constraint", "add", "multiply")
    slices = [op for op in slices if v.producer(v.behind(op.operands[0], *views)) in firsts]
    return Candidate(tuple(firsts), tuple(slices), last) if 0 < len(firsts) <= _MOST_FIRSTS else None


def match(candidate: Candidate, functions: Mapping[str, Op]) -> Match:
    """Raises MismatchError if the kernel would not compute the same."""
    down = read_product(candidate.last)
    branches = [with_epilogue(read_product(op), is_last=False) for op in candidate.firsts]
    if len(branches) == 1 and candidate.slices:
        branches = split(branches[0], list(candidate.slices))
    if len(branches) > 2:
        raise MismatchError(f"{len(branches)} products feed the activation, and the kernel takes two")
    _check_agreement(branches, down)
    activation, inner = read_activation(down.x, [x.result for x in branches], functions)
    if any(v.shape(x.result)[-1] != v.shape(down.x)[-1] for x in branches):
        raise MismatchError("a product feeds the activation with another width")
    intermediates = {*inner, *(op for branch in branches for op in branch.ops)}
    # A row in no group gets the bias of no expert, so a bias after `ragged_dot` stays with XLA.
    whole = with_epilogue(down, is_last=True)
    down = down if down.group_sizes is not None and (whole.biases or whole.scales != down.scales) else whole
    found = Match(tuple(branches), activation, down, frozenset({*intermediates, *down.ops}))
    _check_private(intermediates, found)
    return found


def _check_agreement(branches: list[Projection], down: Projection) -> None:
    for branch in branches:
        if not v.same(branch.x, branches[0].x):
            raise MismatchError("gate and up have different inputs")
        if (branch.group_sizes is None) != (down.group_sizes is None):
            raise MismatchError("only some of the products are ragged")
        if down.group_sizes is not None and not v.same(branch.group_sizes, down.group_sizes):
            raise MismatchError("the products have different group sizes")
        if branch.is_precise != down.is_precise:
            raise MismatchError("the products ask for different precisions")
        if v.element(branch.x) != v.element(down.x):
            raise MismatchError(
                f"the input is {v.element(branch.x)} and the intermediate {v.element(down.x)}"
            )


def _check_private(intermediates: set[Op], found: Match) -> None:
    outside = {
        v.kind(user)
        for op in intermediates
        for result in op.results
        for user in v.users(result)
        if user not in intermediates and user != found.down.product
    }
    if any(name.endswith("return") for name in outside):
        raise MismatchError("an intermediate is returned, perhaps for a gradient")
    if outside:
        raise MismatchError(f"an intermediate is also needed by `{min(outside)}`, perhaps for a gradient")
    if any(v.producer(x) in intermediates for x in found.operands):
        raise MismatchError("an intermediate is also needed as a weight")
