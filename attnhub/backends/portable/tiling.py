"""The sizes of blocks."""

from __future__ import annotations

from typing import NamedTuple

from attnhub.backends.common.storage import slots_of
from attnhub.backends.portable.ops import Axis
from attnhub.plugin import Problem, key_ranges


class Tiling(NamedTuple):
    """Under Packed there is one batch entry, and short sequences share tiles."""

    batch: Axis
    queries: Axis
    keys: Axis


def choose_tiling(problem: Problem, fixed_shapes: bool) -> Tiling:
    # A CPU's block of scores should stay in its L2 cache. An accelerator's must outlast the launch of its operations.
    scores, tile_q = (2**19, 128) if problem.device.platform == "cpu" else (2**24, 512)
    if fixed_shapes and max(problem.sq, problem.sk) <= 2 * tile_q and problem.device.platform == "cpu":
        tile_q *= 2  # One tile needs no padding and no loop.
    queries = _even(problem.sq, tile_q)
    widest = max(tile_q // 2, min(scores // (problem.hq * queries.tile), 8 * tile_q, problem.sk))
    if fixed_shapes:
        # The two ends of a query's range waste up to a tile each, and an irregular mask has many ends.
        span = problem.keys_per_query if key_ranges(problem.mask).rest is None else 0
        keys = _even(problem.sk, min(widest, max(tile_q, int(span) // 1024 * 128)))
    else:
        keys = Axis(problem.sk, tile_q // 2, widest // (tile_q // 2))
    width = max(min(keys.tile * keys.run, problem.sk), problem.d)
    # With few queries, a block's keys outweigh its scores.
    rows = max(problem.hq * queries.tile, problem.hk * problem.d)
    together = max(scores // (rows * width), 1)
    if problem.device.platform == "cpu" and problem.slots.kv_lengths is not None and together <= 8:
        together = 1  # Entries of one block all walk as far as the longest, which here costs more than blocks do.
    batch = _even(slots_of(problem), together)
    return Tiling(batch, queries, keys)


def _even(size: int, most: int) -> Axis:
    """As few tiles as `most` allows, and no larger than they need be, up to a multiple of 16."""
    tiles = max(Axis(size, most).tiles, 1)
    tile = max(-(-size // tiles), 1)
    return Axis(size, tile if tiles == 1 else min(-(-tile // 16) * 16, most))
