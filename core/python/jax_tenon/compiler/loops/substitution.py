"""Rewrites expressions in terms of other axes. Tiling, unrolling and vectorisation all build on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.expr import Access, Expr, Form, Lookup
from jax_tenon.compiler.loops.index import Atom, Axis, Compound, Index, combine


class Substitution:
    """Replaces axes by indices, and expressions by expressions. What it does not touch stays shared.

    `rebind` gives the axes that take a replaced one's place in a reduction. `relocate` sees every access.
    """

    def __init__(
        self,
        axes: Mapping[Axis, Index] | None = None,
        *,
        rebind: Mapping[Axis, tuple[Axis, ...]] | None = None,
        relocate: Callable[[Access], Access] | None = None,
        replace: Mapping[Expr, Expr] | None = None,
    ) -> None:
        self._axes = axes or {}
        self._changed = frozenset(self._axes)
        self._rebind = rebind or {}
        self._relocate = relocate
        self._done: dict[Expr, Expr] = dict(replace or {})
        self._indices: dict[Index, Index] = {}
        self._everywhere = bool(relocate or replace or rebind)

    def __contains__(self, x: object) -> bool:
        """Whether the expression needs no more work."""
        return x in self._done or (not self._everywhere and self._changed.isdisjoint(x.axes))  # type: ignore[attr-defined]

    def __call__(self, roots: Iterable[Expr]) -> list[Expr]:
        roots, done = list(roots), self._done
        for x in e.post_order(roots, self):
            done[x] = self._rebuild(x)
        return [done.get(x, x) for x in roots]

    def _rebuild(self, x: Expr) -> Expr:
        done, op = self._done, x.op
        operands = tuple([done.get(y, y) for y in x.operands])
        if op is Form.LOAD or op is Form.STORE:
            access = self._access(x.access)
            if access == x.access and operands == x.operands:
                return x
            return e.store(access, *operands) if operands else e.load(access)
        if op is Form.POSITION:
            return e.position(self.index(x.index), x.dtype)
        if op is Form.WITHIN:
            return e.within(self.index(x.bounds.at), x.bounds.size)
        if op is Form.REDUCE:
            axes = tuple(new for axis in x.reduction.axes for new in self._rebind.get(axis, (axis,)))
            assert self._changed.isdisjoint(axes), "a substitution reached an axis that a reduction binds"
            return e.reduce(x.dtype, operands, x.reduction._replace(axes=axes))
        if operands == x.operands:
            return x
        return (
            e.apply(op, x.dtype, *operands) if isinstance(op, Op) else Expr(op, x.dtype, operands, x.detail)
        )

    def _access(self, access: Access) -> Access:
        checks = access.checks and tuple(check._replace(at=self.index(check.at)) for check in access.checks)
        access = Access(access.array, tuple(map(self.index, access.indices)), checks)
        return self._relocate(access) if self._relocate else access

    def index(self, index: Index) -> Index:
        if self._changed.isdisjoint(index.axes) and (not self._everywhere or index.is_affine):
            return index
        if index not in self._indices:
            self._indices[index] = combine([(self._atom(atom), c) for atom, c in index.terms], index.offset)
        return self._indices[index]

    def _atom(self, atom: Atom) -> Index:
        if isinstance(atom, Compound):
            return atom.of(self.index(atom.inner))
        if isinstance(atom, Lookup):
            return e.lookup(self._done.get(atom.expr, atom.expr), atom.high)
        assert isinstance(atom, Axis)
        return self._axes.get(atom) or atom.index
