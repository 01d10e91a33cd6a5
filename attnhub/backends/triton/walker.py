"""Lays out one kernel's work: its tiles, their order, and what prepares them."""

from __future__ import annotations

from typing import Any

from attnhub.backends.common.storage import check_rows, heads_in_l2
from attnhub.backends.triton.grids import grid_tiles
from attnhub.backends.triton.kernels.order import TileOrder
from attnhub.backends.triton.kernels.walk import Extent, Work
from attnhub.backends.triton.operands import Operands, divisor
from attnhub.backends.triton.preparation import preparation
from attnhub.backends.triton.reads import VECTOR
from attnhub.backends.triton.schedule import Config, schedule, stages_for
from attnhub.backends.triton.static import Walk
from attnhub.frameworks.triton import Launch
from attnhub.plugin import Problem, untraced


class Walker:
    """For a kernel whose blocks own tiles of queries, or of keys, and walk over the other side's.

    With `flip`, walks are split if they would not have been, and the other way round.
    """

    def __init__(
        self, x: Operands, config: Config, *, own_keys: bool, scattered: tuple[int, ...] = (), flip: bool = False
    ) -> None:
        p = x.problem
        check_rows(p, "triton")
        self._x, self._config = x, config
        grid = grid_tiles(p, config.tile_q, config.tile_k, own_keys=own_keys)
        q_tiles, k_tiles = grid.tiles if grid else (-(-p.sq * p.group // config.tile_q), -(-p.sk // config.tile_k))
        queries = (x.side(config.tile_q, p.group, config.warps), Extent(p.sq, q_tiles), p.slots.lengths)
        keys = (x.side(config.tile_k, 1, config.warps), Extent(p.sk, k_tiles), p.slots.kv_lengths)
        (own, extent, _), (other, other_extent, other_lengths) = (keys, queries) if own_keys else (queries, keys)
        self._walk = Walk(
            x.hooks(grid.tiling if grid else None, own_keys=own_keys, scattered=scattered),
            own,
            other,
            packed=x.packed,
            lengths="lengths" in p.features,
            gaps=x.packed and other_lengths is not None,
            alignment=VECTOR if x.reads.vectors and not own_keys else 1,
            sorting="intervals" if grid and x.reads.sorting == "tokens" else x.reads.sorting,
        )
        data = x.data._replace(numbers=x.data.numbers + grid.numbers) if grid else x.data
        self.preparation, tables = preparation(x, data, self._walk, extent, other_extent)

        self._tiles, longest_walk, self.splits = schedule(p, config, own_keys=own_keys, tiles_a_head=extent.tiles)
        if own_keys and self._walk.sorting == "tokens":  # Some block of keys, such as the first, is on every list.
            self.splits = min(max(other_extent.tiles // 2048, 1), 8)
        if flip:
            self.splits = 2 if self.splits == 1 else 1
        counts = (p.hk, extent.tiles, _together(p, x.slots * p.hk, longest_walk), self.splits)
        self._work = Work(data, tables, extent, TileOrder(x.slots, *map(divisor, counts)))

    def launch(self, kernel: Any, *arrays: Any) -> Launch:
        x, config = self._x, self._config
        args, static = (*arrays, x.factors, self._work), x.static(self._walk, split=self.splits > 1)
        stages = stages_for(x.problem, config)
        return Launch(kernel, self._tiles * self.splits, args, static, config.warps, stages, config.registers)


def _together(p: Problem, pairs: int, walk: float) -> int:
    """How many (slot, head) pairs are in flight at once: as many as keep the rows that they walk over in L2."""
    return _greatest_factor(pairs, min(heads_in_l2(p, walk), 32))


@untraced
def _greatest_factor(n: int, most: int) -> int:
    return next(count for count in range(most, 0, -1) if n % count == 0)
