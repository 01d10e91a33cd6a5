"""Which keys each query sees: the contract's mask formulas, written out in numpy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from attnhub_conformance.call import Array, Call, Mask
from attnhub_conformance.dtypes import Values
from attnhub_conformance.inputs import contents
from attnhub_conformance.sequences import Batch


class Grid:
    """Indices (i, j) and positions (p, r) of a batch's queries and keys, broadcasting to `[n, queries, keys]`."""

    def __init__(self, call: Call, batch: Batch) -> None:
        self.batch = batch
        self.q_length, self.k_length = batch.q_rows.shape[1], batch.k_rows.shape[1]
        self.i, self.j = np.arange(self.q_length)[:, None], np.arange(self.k_length)
        self.q_offset = self.per_sequence(call.q_offset or 0)
        self.p = self.i + (self.k_length - self.q_length if call.align == "end" else self.q_offset)
        self.r = self.j + self.per_sequence(call.kv_offset or 0)

    def per_sequence(self, number: Array | int) -> Values:
        values = np.asarray(contents(number) if isinstance(number, Array) else number, np.int64)
        return values[self.batch.numbers, None, None] if values.ndim else values

    def per_query(self, array: Array) -> Values:
        return _per_token(array, self.batch.q_rows)[:, :, None]

    def per_key(self, array: Array) -> Values:
        return _per_token(array, self.batch.k_rows)[:, None, :]


def _per_token(array: Array, rows: Values) -> Values:
    # `[b, s]` and `[total]` have an entry for each row; wrapping gives every sequence the same `[s]`.
    return np.take(contents(array), rows, mode="wrap")


def _window(grid: Grid, left: int | None = None, right: int | None = None) -> Any:
    first = -np.inf if left is None else grid.p - left
    last = np.inf if right is None else grid.p + right
    return (first <= grid.r) & (grid.r <= last)


def _compressed(grid: Grid, block: int | None = None, stride: int | None = None) -> Any:
    block = grid.q_length // max(grid.k_length, 1) if block is None else block
    return grid.j * (stride or block) + block - 1 <= grid.i + grid.q_offset


FORMULAS: dict[str, Callable[..., Any]] = {
    "&": lambda grid, a, b: _keeps(grid, a) & _keeps(grid, b),
    "|": lambda grid, a, b: _keeps(grid, a) | _keeps(grid, b),
    "~": lambda grid, a: ~_keeps(grid, a),
    "causal": lambda grid: grid.r <= grid.p,
    "window": _window,
    "sliding_window": lambda grid, size: (grid.p - size < grid.r) & (grid.r <= grid.p),
    "prefix": lambda grid, n: grid.r < grid.per_sequence(n),
    "chunks": lambda grid, size: grid.p // size == grid.r // size,
    "segments": lambda grid, ids, kv_ids=None: grid.per_query(ids) == grid.per_key(kv_ids or ids),
    "key_padding": lambda grid, keep: grid.per_key(keep) != 0,
    "compressed": _compressed,
}


def _keeps(grid: Grid, mask: Mask) -> Values:
    return np.asarray(FORMULAS[mask.kind](grid, *mask.args))


def visible(call: Call, batch: Batch) -> Values:
    """Booleans that broadcast to `[n, heads, queries, keys]`."""
    grid = Grid(call, batch)
    keep = True if call.mask is None else _keeps(grid, call.mask)
    return np.broadcast_to(keep, (len(batch.numbers), grid.q_length, grid.k_length))[:, None]
