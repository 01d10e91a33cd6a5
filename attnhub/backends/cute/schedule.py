"""How a kernel spreads a problem over the device, from shapes alone."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from attnhub.backends.common.factors import factors_of
from attnhub.backends.common.graphs import spread_of
from attnhub.backends.common.storage import heads_in_l2, slots_of
from attnhub.backends.cute.blocks import Config
from attnhub.backends.cute.dilation import period_of
from attnhub.backends.cute.graphs import Graphs, Stored
from attnhub.backends.cute.static import Static
from attnhub.backends.cute.strips import in_strips
from attnhub.plugin import FP8, Problem, typical


class Schedule(NamedTuple):
    items: int  # before any split
    links: int  # tiles in an item: more than one for a chain
    mean_steps: float
    longest_steps: float
    splits: int  # items that share each tile's walk
    together: int


def static_for(p: Problem, makes: tuple[str, ...], config: Config, *, split: bool = False) -> Static:
    p = in_strips(p, makes, config)
    arrays = tuple(Stored(info.dtype, info.strides[-1:] == (1,)) for info in p.arrays)
    kept = None if p.dropout is None else p.dropout.keep
    flags = ("dk" in makes, p.layout == "packed" and not config.jobs, "lengths" in p.features)
    loads = (p.slots.sinks, p.scales, p.slots.page_table, None if config.strip else tiled_bias(p))
    learned = p.slots.bias if p.differentiated else None
    graphs = Graphs.of(*flags, arrays, p.sequences, p.mask, p.score, kept, *loads, learned)
    direct = "float32" if split and not (config.chained and graphs.packed) else None
    if makes == ("out",) and (config.own_stages == 1 or p.out_dtype != p.dtype or config.jobs or p.k.dtype == FP8):
        direct = p.out_dtype
    by_queries = None
    if config.crew:
        direct = p.dtype if config.slide else direct
        by_queries = static_for(p, ("dq",), Config(config.step, config.rows, 1, 1, whole=True))
    run = math.gcd(p.page_size, config.step, 32) if p.pages else 0
    return _static(
        makes,
        config,
        graphs,
        p.dtype,
        p.k.dtype != p.dtype,
        p.d,
        p.d_v,
        1 if config.strip or p.differentiated else fold_of(p),
        factors_of(p)[0],
        direct,
        run,
        period_of(p),
        by_queries,
    )


def fold_of(p: Problem) -> int:
    """The heads that share a tile, so that a warp's 16 rows hold whole tokens. A group's others take further tiles."""
    return math.gcd(p.group, 16)


def lead_of(p: Problem) -> int:
    """The window's left side, in eights for a bias's sake."""
    assert p.window is not None and p.window[0] is not None
    return (p.window[0] + 7) // 8 * 8


def tiled_bias(p: Problem) -> int | None:
    """The bias's slot, if TMA can bring it in tiles. Otherwise each thread loads its own entries, one by one."""
    if p.slots.bias is None or period_of(p) > 1 or p.pages or p.k.dtype != p.dtype:
        return None
    info = p.arrays[p.slots.bias]
    whole = len(info.shape) in (2, 4) and info.shape[-2:] == (p.sq, p.sk)
    in_rows = info.aligned and info.strides[-1] == 1 and all(stride % 8 == 0 for stride in info.strides[:-1])
    return p.slots.bias if whole and in_rows and info.dtype in ("float16", "bfloat16") else None


_static = functools.lru_cache(maxsize=1024)(Static)


def schedule(p: Problem, c: Static) -> Schedule:
    """For a problem that `in_strips` has given."""
    (q_len, kv_len), config, own_keys = p.typical_lengths, c.config, c.graphs.own_keys
    own, other, stored = (kv_len, q_len * p.group, p.sk) if own_keys else (q_len, kv_len, p.sq)
    tile = c.own[0].tokens
    tiles = typical(p.b) * -(-own // tile) if config.jobs else typical(slots_of(p)) * -(-typical(stored) // tile)
    items = tiles * (p.hk if own_keys else p.hq // c.fold)
    sequences = min(max(tile / own, 1), typical(p.b)) if c.graphs.packed else 1  # in one tile
    seen = p.keys_per_query * spread_of(p) / kv_len * other
    longest = sequences * min(2 * seen, other)  # as under a causal mask
    mean = sequences * min(seen + 0.75 * tile * other / own, other)
    mean_steps, longest_steps = (
        min(rows / config.step + 0.5, math.ceil(sequences * other / config.step)) for rows in (mean, longest)
    )
    sparse = c.graphs.rest is not None and c.graphs.rest.reads >= {"i", "j"}  # as for documents
    splits, blocks = 1, p.device.cores * config.resident
    links = -(-typical(stored) // tile) if config.chained else 1
    items, mean_steps, longest_steps = items // links, mean_steps * links, longest_steps * links
    if config.slide:  # Each split repeats the steps that fill its first tile.
        items, links = items // -(-typical(stored) // tile), -(-typical(stored) // config.slide)
        each = config.slide * p.group // config.step
        mean_steps = longest_steps = links * each
        splits = _best_splits(typical(items) / blocks, mean_steps, mean_steps, tile // config.slide * each, blocks)
    elif config.chained and c.graphs.packed:  # Short splits repeat more tiles. Long ones spread a long sequence less.
        splits = max(min(3 * blocks // typical(items), links // 2), -(-links // 16))
    elif own_keys:  # A sparse walk may be far shorter than it seems.
        most = min(2 * blocks // typical(items), 32) if sparse else 32
        splits = _best_splits(typical(items) / blocks, mean_steps, longest_steps, 2 if config.crew else 8 * links, most)
    elif config.jobs:  # The device decides. This is for the estimate.
        splits = max(min(math.ceil(config.jobs * config.resident * p.device.cores / items), int(mean_steps / 2)), 1)
    walk = longest / splits * (1 + c.shares_dq)
    if sparse:  # Head by head, the last head's longest would start too late to end with the rest.
        walk = min(walk, 2048)
    together = min(heads_in_l2(p, walk), 64) * (1 if own_keys else p.group // c.fold)
    return Schedule(items, links, mean_steps, longest_steps, splits, together)


def _best_splits(waves: float, mean: float, longest: float, cost: int, most: int) -> int:
    """For walks of so many steps, where each split costs some more. Equal walks end together, wave by wave."""

    def steps(splits: int) -> float:
        each = mean / splits + cost * (splits > 1)
        if longest <= 1.05 * mean:
            return math.ceil(waves * splits) * each
        return max(waves * splits * each + longest / splits / 2, longest / splits + cost * (splits > 1))

    best = min(range(1, max(min(int(longest / cost), most), 1) + 1), key=steps)
    return best if steps(best) < 0.96 * steps(1) else 1  # The parts take memory too.
