"""Which keys each query sees: the contract's mask formulas, written out in numpy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from attnhub_conformance.arithmetic import Ops
from attnhub_conformance.arrays import contents
from attnhub_conformance.call import Array, Mask, Noise
from attnhub_conformance.dtypes import Values
from attnhub_conformance.grid import Grid


def _window(grid: Grid, left: int | None = None, right: int | None = None) -> Any:
    first = -np.inf if left is None else grid.p - left
    last = np.inf if right is None else grid.p + right
    return (first <= grid.r) & (grid.r <= last)


def _compressed(grid: Grid, block: int | None = None, stride: int | None = None) -> Any:
    block = grid.q_length // max(grid.k_length, 1) if block is None else block
    return grid.j * (stride or block) + block - 1 <= grid.i + grid.q_offset


def _neighborhood(grid: Grid, sizes: Any, radius: Any) -> Any:
    sizes = np.atleast_1d(sizes)
    query, key = (np.stack(np.unravel_index(at % sizes.prod(), sizes), -1) for at in (grid.p, grid.r))
    on_the_grid = (grid.p // sizes.prod() == 0) & (grid.r // sizes.prod() == 0)
    return on_the_grid & (np.abs(query - key) <= radius).all(-1)


def _blocks(grid: Grid, keep: Array | Noise, size: Any) -> Any:
    q_size, k_size = np.broadcast_to(size, 2)
    heads = [grid.h * count // grid.call.hq for count in contents(keep).shape[-3:-2]]
    return grid.read(keep, *heads, grid.i // q_size, grid.j // k_size)


def _selected(grid: Grid, indices: Array | Noise, block: int) -> Any:
    places = range(contents(indices).shape[-1])
    listed = [grid.read(indices, grid.h // grid.call.group, grid.q_start + grid.i, n) for n in places]
    return np.any([each == grid.j // block for each in listed], 0)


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
    "neighborhood": _neighborhood,
    "blocks": _blocks,
    "selected": _selected,
    "array": Grid.per_pair,
    "custom": lambda grid, name, *data: grid.custom(Ops(), name, data),
}


def _keeps(grid: Grid, mask: Mask) -> Values:
    return np.asarray(FORMULAS[mask.kind](grid, *mask.args))


def visible(grid: Grid) -> Values:
    """Booleans of the grid's shape."""
    return np.broadcast_to(True if grid.call.mask is None else _keeps(grid, grid.call.mask), grid.shape)
