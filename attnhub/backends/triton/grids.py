"""Tiles that are blocks of a grid of tokens, for masks that keep only what is near on one.

A neighbourhood says that it has a grid. A dilated mask, i % n == j % n, has that of the rows of n tokens, on which it
keeps one column. The kernels count a side's tokens block by block, and the expressions here say which token that is.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import NamedTuple

from attnhub.backends.common.graphs import dilations
from attnhub.plugin import Expr, Problem, expr

_FIELDS = ("size", "blocks", "shift", "stride")  # the run-time numbers of each axis


class Blocking(NamedTuple):
    """One side's tokens, as blocks in row order. Blocks start `shift` ahead of the grid on each axis."""

    side: str  # "q" or "kv", whose variables `{side}_base` and `{side}_lane` these expressions read
    nodes: tuple[Expr, ...]  # of the mask, that give a token's coordinates
    shape: tuple[int, ...]
    first_number: int

    def _number(self, field: str, axis: int) -> Expr:
        return expr.node("number", "int", self.first_number + len(_FIELDS) * axis + _FIELDS.index(field))

    def blocks(self, axis: int) -> Expr:
        return expr.maximum(self._number("blocks", axis), 1)

    def _parts(self) -> list[tuple[Expr, Expr]]:
        """Each coordinate, as that of the block's corner and that within the block."""
        block, lane = expr.var(f"{self.side}_base") // math.prod(self.shape), expr.var(f"{self.side}_lane")
        parts = []
        for axis in reversed(range(len(self.shape))):
            blocks, size = self.blocks(axis), self.shape[axis]
            parts.append(((block % blocks if axis else block) * size - self._number("shift", axis), lane % size))
            block, lane = block // blocks, lane // size
        return parts[::-1]

    def tokens(self) -> list[Expr]:
        """The token at the block's corner, and each lane's distance from it."""
        return [
            functools.reduce(operator.add, (x * self._number("stride", axis) for axis, x in enumerate(part)))
            for part in zip(*self._parts(), strict=True)
        ]

    def substitutions(self, index: Expr) -> dict[Expr, Expr]:
        corner, distance = self.tokens()
        return {index: corner + distance} | {x: a + b for x, (a, b) in zip(self.nodes, self._parts(), strict=True)}

    def inside(self) -> list[Expr]:
        """For each axis, whether a lane is on the grid. That means something only once `nodes` are replaced."""
        return [(x >= 0) & (x < self._number("size", axis)) for axis, x in enumerate(self.nodes)]

    def hull(self, start: Expr, stop: Expr) -> tuple[Expr, Expr]:
        """A range, counted block by block, that takes in this range of tokens."""
        counts = (self._number("blocks", axis) for axis in range(1, len(self.shape)))
        slab = functools.reduce(operator.mul, counts, expr.lift(math.prod(self.shape)))
        first, last = (
            (token // expr.maximum(self._number("stride", 0), 1) + self._number("shift", 0)) // self.shape[0]
            for token in (start, stop - 1)
        )
        return first * slab, expr.where(start < stop, (last + 1) * slab, 0)


class GridTiling(NamedTuple):
    queries: Blocking
    keys: Blocking
    implied: Expr  # conditions of the mask that its others, on the grid, make true
    exact: bool  # every place on the grid is a valid token
    pitch: Expr  # See `Hooks`. Under a dilated mask, a block sees only those of its own column.

    def by_axis(self, mask: Expr) -> list[Expr]:
        """The mask's conditions, joined where they read the same axes."""
        groups: dict[tuple[bool, ...], Expr] = {}
        for part in expr.conjuncts(mask):
            below = set(expr.walk([part]))
            axes = tuple(not below.isdisjoint(nodes) for nodes in zip(self.queries.nodes, self.keys.nodes, strict=True))
            groups[axes] = groups.get(axes, expr.TRUE) & part
        return list(groups.values())


class Tiled(NamedTuple):
    tiling: GridTiling
    numbers: tuple[int, ...]  # to follow the problem's
    tiles: tuple[int, int]  # of queries and of keys


def grid_tiles(p: Problem, tile_q: int, tile_k: int, *, own_keys: bool) -> Tiled | None:
    """None where tiles in row order serve."""
    tokens = (tile_q // p.group, tile_k)
    if p.layout == "packed" or p.mask is None or tile_q % p.group:
        return None
    sizes: list[tuple[int, ...]]
    if p.grid is not None:
        nodes, sizes, implied = [p.grid.queries, p.grid.keys], [p.grid.sizes] * 2, p.grid.implied
        order = -1 if own_keys else 1
        shapes = _best_shapes(p.grid.sizes, p.grid.radius, *tokens[::order])[::order]
        walked = tuple(map(operator.mod, p.grid.radius, shapes[0 if own_keys else 1]))
        shifts = [(0,) * len(walked), walked][::order]
    elif (dilation := next(dilations(p), None)) is not None:
        _, columns, n = dilation
        nodes = [(column.args[0] // column.args[1], column) for column in columns]
        sizes, implied = [(-(-count // n), n) for count in (p.sq, p.sk)], expr.TRUE
        shapes, shifts = [(count, 1) for count in tokens], [(0, 0)] * 2
    else:
        return None
    blockings, numbers, tiles = [], list[int](), []
    for side, side_nodes, size, shape, shift in zip(("q", "kv"), nodes, sizes, shapes, shifts, strict=True):
        blockings.append(Blocking(side, side_nodes, shape, len(p.numbers) + len(numbers)))
        blocks = [-(-(extent + ahead) // step) for extent, ahead, step in zip(size, shift, shape, strict=True)]
        strides = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
        numbers += itertools.chain(*zip(size, blocks, shift, strides, strict=True))
        tiles.append(math.prod(blocks))
    if max(tiles[0] * tile_q, tiles[1] * tile_k) > 2**30:
        return None
    exact = p.grid is not None and "lengths" not in p.features
    pitch = blockings[1].blocks(1) if p.grid is None else expr.lift(1)
    return Tiled(GridTiling(blockings[0], blockings[1], implied, exact, pitch), tuple(numbers), (tiles[0], tiles[1]))


@functools.lru_cache(maxsize=256)
def _best_shapes(sizes: tuple[int, ...], radius: tuple[int, ...], own: int, other: int) -> list[tuple[int, ...]]:
    """The shapes, of so many tokens each, with which the owned blocks take the fewest steps in all."""

    @functools.cache
    def steps(size: int, reach: int, owned: int, walked: int) -> float:
        corners = range(0, size, owned)
        sampled = corners[:: max(len(corners) // 32, 1) | 1]
        ends = ((max(x - reach, 0), min(x + owned - 1 + reach, size - 1)) for x in sampled)
        shift = reach % walked
        return sum((b + shift) // walked - (a + shift) // walked + 1 for a, b in ends) * len(corners) / len(sampled)

    pairs = itertools.product(_shapes(own, len(sizes)), _shapes(other, len(sizes)))
    return list(min(pairs, key=lambda pair: math.prod(map(steps, sizes, radius, *pair))))


def _shapes(tokens: int, axes: int) -> list[tuple[int, ...]]:
    """Widest last axis first."""
    powers = [1 << n for n in range(tokens.bit_length())]
    return [shape for shape in itertools.product(powers, repeat=axes) if math.prod(shape) == tokens]
