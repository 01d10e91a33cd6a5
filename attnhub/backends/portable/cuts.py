"""Finds the loads that are slices of their arrays, which are far quicker than gathering entry by entry."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from attnhub.backends.portable.ops import Block, Ops, Span
from attnhub.plugin import Array, Expr, Problem, expr

_AXES = "bhij"  # of a block's scores


class Cut(NamedTuple):
    """An array, each of whose axes is indexed by one of "bhij" and no other is, or by a constant."""

    axes: tuple[str | int, ...]
    hq: int

    def read(self, ops: Ops, x: Array, rows: Block, columns: Block) -> Array:
        tile = ops.read(x, self._spans(rows, columns))
        shape = [tile.shape[self.axes.index(name)] if name in self.axes else 1 for name in _AXES]
        return ops.permute(tile, self._order).reshape(shape)

    def add(self, ops: Ops, x: Array, rows: Block, columns: Block, values: Array) -> Array:
        """`values` has one for each of the block's scores. May overwrite x."""
        spans, order = self._spans(rows, columns), self._order
        values = ops.sum(values, *(n for n, name in enumerate(_AXES) if name not in self.axes))
        values = values.reshape([spans[axis].size for axis in order])
        return ops.add(x, spans, ops.permute(values, [order.index(axis) for axis in range(len(order))]))

    def _spans(self, rows: Block, columns: Block) -> list[Span]:
        assert rows.tokens is not None and columns.tokens is not None
        spans = {"b": rows.batch, "h": Span(0, self.hq), "i": rows.tokens, "j": columns.tokens}
        return [spans[axis] if isinstance(axis, str) else Span(axis, 1) for axis in self.axes]

    @property
    def _order(self) -> list[int]:
        return sorted(range(len(self.axes)), key=lambda n: _AXES.find(str(self.axes[n])))


def cut_of(problem: Problem, slot: int, indices: Sequence[Expr]) -> Cut | None:
    sizes = problem.arrays[slot].shape
    found = [0 if size == 1 else plain(problem, index) for index, size in zip(indices, sizes, strict=True)]
    axes, names = [axis for axis in found if axis is not None], [axis for axis in found if isinstance(axis, str)]
    return Cut(tuple(axes), problem.hq) if len(axes) == len(found) and len(set(names)) == len(names) else None


def plain(problem: Problem, index: Expr) -> str | int | None:
    """The constant that an index is, or the variable, if that counts places in storage and is never clamped."""
    if index.op == "const":
        return int(index.value)
    extents = {"h": problem.hq} | (
        {} if problem.layout == "packed" else {"b": problem.b, "i": problem.sq, "j": problem.sk}
    )
    for last in (part for part in expr.walk([index]) if part.op == "number"):
        for name in index.reads & extents.keys():
            if index is expr.clamp(expr.var(name), 0, last) and problem.numbers[last.value] >= extents[name] - 1:
                return name
    return None
