"""Lays out one kernel's work: its tiles, their order, and how walks are split."""

from __future__ import annotations

from typing import Any

from attnhub.backends.triton.configs import Config
from attnhub.backends.triton.grids import grid_tiles
from attnhub.backends.triton.kernels.order import TileOrder
from attnhub.backends.triton.kernels.walk import Extent, Work
from attnhub.backends.triton.operands import Operands, divisor
from attnhub.backends.triton.preparation import preparation
from attnhub.backends.triton.reads import VECTOR
from attnhub.backends.triton.static import Side, Walk
from attnhub.frameworks.triton import Launch
from attnhub.plugin import ITEM_SIZES, Problem, UnsupportedError

_MAX_ROWS = 2**31 - 2**10  # Rows and blocks are counted in 32 bits.
_L2_SHARE = 16 << 20  # A third of an H100's; 4 MiB timed the same there.


class Walker:
    """For a kernel whose blocks own tiles of queries, or of keys, and walk over the other side's.

    With `flip`, walks are split if they would not have been, and the other way round.
    """

    def __init__(
        self, x: Operands, config: Config, *, own_keys: bool, scattered: tuple[int, ...] = (), flip: bool = False
    ) -> None:
        p = x.problem
        if x.slots * max(p.sq * p.hq, p.sk * p.hk) > _MAX_ROWS:
            raise UnsupportedError("Backend 'triton' takes at most 2^31 (token, head) pairs a call. Split the batch.")
        self._x, self._config, self._pairs = x, config, x.slots * p.hk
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

        mean_walk, longest_walk = _walks(p, own, own_keys)
        self._tiles, cores = self._pairs * extent.tiles, 8 if p.device.platform == "cpu" else p.device.cores
        self.splits = 1
        if own_keys and self._walk.sorting == "tokens":  # Some block of keys, such as the first, is on every list.
            self.splits = min(max(other_extent.tiles // 2048, 1), 8)
        elif (own_keys or p.which == "forward") and self._tiles < 2 * cores:
            # Decoding is bound by memory, which one block on each core saturates. Other work needs eight warps.
            at_once = cores if own.tile < 64 else cores * max(8 // config.warps, 1)
            self.splits = _splits(self._tiles, mean_walk / other.tile, longest_walk / other.tile, at_once)
        if flip:
            self.splits = 2 if self.splits == 1 else 1
        counts = (p.hk, extent.tiles, _together(p, self._pairs, longest_walk), self.splits)
        self._work = Work(data, tables, extent, TileOrder(x.slots, *map(divisor, counts)))

    def launch(self, kernel: Any, *arrays: Any) -> Launch:
        x, config = self._x, self._config
        args, static = (*arrays, x.factors, self._work), x.static(self._walk, split=self.splits > 1)
        return Launch(kernel, self._tiles * self.splits, args, static, config.warps, config.stages, config.registers)


def _walks(p: Problem, own: Side, own_keys: bool) -> tuple[float, float]:
    """Estimates of the mean and the greatest number of rows that a tile walks over."""
    q_len, kv_len = p.typical_lengths
    own_rows, other_rows = (kv_len, q_len * p.group) if own_keys else (q_len * p.group, kv_len)
    sequences = min(max(own.tile / own_rows, 1), p.b) if p.layout == "packed" else 1
    mean = p.keys_per_query / kv_len * other_rows
    return sequences * mean, sequences * min(2 * mean, other_rows)  # as under a causal mask


def _together(p: Problem, pairs: int, walk: float) -> int:
    """How many (slot, head) pairs are in flight at once: as many as keep the rows that they walk over in L2."""
    most = int(_L2_SHARE / ((walk + 256) * (p.d + p.d_v) * ITEM_SIZES[p.dtype]))
    return next(count for count in range(min(max(most, 1), 32), 0, -1) if pairs % count == 0)


def _splits(tiles: int, mean_steps: float, longest_steps: float, at_once: int) -> int:
    """How many blocks share each tile's walk, so that a few long walks still fill the device.

    Starting and ending a block costs about two steps, and merging the splits, with its launch, about twelve. The
    partial results are bounded by four waves of blocks, whatever the lengths.
    """

    def steps(splits: int) -> float:
        waves = -(-tiles * splits // at_once)
        return max(waves * (mean_steps / splits + 2), longest_steps / splits + 2)

    options = range(2, min(4 * at_once // tiles, int(longest_steps) // 4, 128) + 1)
    best = min(options, key=steps, default=1)
    return best if steps(best) + 12 < 0.85 * steps(1) else 1
