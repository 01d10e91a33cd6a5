"""When a forward pass is cut into jobs, and how many there can be."""

from __future__ import annotations

from typing import NamedTuple

from attnhub.plugin import Problem

_SHORTEST_SPLIT = 256  # keys. Starting and ending a job takes about as long as so many.


class Jobs(NamedTuple):
    """For a forward pass that the device cuts into jobs by the sequences' actual lengths.

    A job is one split of the walk of one tile of queries, for every head. No tile spans sequences. Walks are cut to the
    mean length of `wanted` jobs, or else to `shortest` steps. One that is split leaves a part for each of its jobs.
    """

    wanted: int
    shortest: int
    most: int  # jobs, whatever the lengths
    parts: int  # likewise


def jobs_of(p: Problem, tile: int, fold: int, step: int, blocks: int) -> Jobs:
    """Tiles have so many rows, `fold` for each token. `blocks` is the number wanted over all heads."""
    rows = p.sq * fold
    tiles = (rows + p.b * (tile - 1)) // tile if p.layout == "packed" else p.b * -(-rows // tile)
    wanted, shortest = max(blocks // (p.hq // fold), 1), max(_SHORTEST_SPLIT // step, 1)
    finest = tiles * -(-p.sk // (shortest * step))
    # The cuts add at most `wanted` jobs, and a walk that is cut has at most twice as many jobs as cuts.
    return Jobs(wanted, shortest, min(tiles + wanted, finest), min(2 * wanted, finest))


def is_decoding(p: Problem) -> bool:
    """From a dense cache, with a tile or so of queries for each key head."""
    return p.which == "forward" and p.layout != "packed" and not p.pages and p.sq * p.group <= 64


def is_ragged(p: Problem) -> bool:
    """The keys have lengths of their own, which may well leave some blocks far more work than others."""
    return p.slots.kv_lengths not in (None, p.slots.lengths) and p.b > 1
