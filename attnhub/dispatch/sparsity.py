"""The share of tiles that a mask leaves to visit, worked out on the host in bounded time."""

from __future__ import annotations

import statistics
from typing import Any

import numpy as np

from attnhub.spec import expr
from attnhub.spec.host import Host
from attnhub.spec.intervals import tile_intervals
from attnhub.spec.problem import Problem
from attnhub.spec.ranges import key_ranges

TILE = 128
_ROWS, _COLUMNS, _SEQUENCES = 256, 8192, 4  # the most that are sampled
_NODES = 16  # A larger mask gets fewer samples.


def share_visited(problem: Problem) -> float | None:
    """Of tiles of `TILE` queries by as many keys. None without a mask, and where arrays decide."""
    if problem.mask is None or problem.empty or problem.layout == "packed":
        return None
    if any(part.op == "load" for part in expr.walk([problem.mask, *problem.sequences])):
        return None
    sequences = _spread(problem.b if "b" in problem.mask.reads else 1, _SEQUENCES)
    return statistics.fmean(_share(problem, Host(problem, ().__getitem__, b)) for b in sequences)


def _share(problem: Problem, host: Host) -> float:
    start, stop, rest = key_ranges(problem.mask)
    query_tiles, key_tiles = (-(-size // TILE) for size in (problem.sq, problem.sk))
    thinning = 1 if rest is None else max(len(expr.walk([rest])) // _NODES, 1)
    heads = problem.hq if rest is not None and "h" in rest.reads else 1
    head, tile = np.divmod(_spread(heads * query_tiles, max(_ROWS // thinning, 8)), query_tiles)
    queries = {"i": _tokens(tile, problem.sq), "h": head[:, None].astype(np.int32)}
    starts, stops = np.broadcast_arrays(*host((start, stop), queries), queries["i"])[:2]
    first = np.where(starts < stops, starts, problem.sk).min(1, keepdims=True) // TILE
    last = (np.where(starts < stops, stops, 0).max(1, keepdims=True) - 1) // TILE
    in_range = float(np.maximum(last - first + 1, 0).mean()) / key_tiles
    if rest is None:
        return in_range

    columns, intervals = _spread(key_tiles, max(_COLUMNS // thinning, 64)), tile_intervals(rest)
    of_queries = host(intervals.query_terms, queries)
    of_keys = host(intervals.key_terms, {"j": _tokens(columns, problem.sk)})
    extremes = _extremes("q", of_queries) | {name: x.T for name, x in _extremes("kv", of_keys).items()}
    some, within = host([intervals.some], extremes)[0], (first <= columns) & (columns <= last)
    return in_range * float((some & within).sum() / within.sum()) if within.any() else in_range


def _spread(count: int, most: int) -> Any:
    """All of range(count), or the middles of `most` equal parts of it."""
    parts = min(count, most)
    return (2 * np.arange(parts) + 1) * count // (2 * parts)


def _tokens(tiles: Any, size: int) -> Any:
    return np.minimum(tiles[:, None] * TILE + np.arange(TILE), size - 1).astype(np.int32)


def _extremes(side: str, terms: list[Any]) -> dict[str, Any]:
    return {
        f"{side}_{end}{n}": reduce(np.atleast_2d(term), 1, keepdims=True)
        for n, term in enumerate(terms)
        for end, reduce in (("low", np.min), ("high", np.max))
    }
