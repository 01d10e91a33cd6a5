"""How a configuration spreads a problem over the device, and about how long that takes, from shapes alone."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from attnhub.backends.common.graphs import has_lists
from attnhub.backends.common.jobs import is_decoding, is_ragged
from attnhub.backends.common.storage import slots_of
from attnhub.backends.common.widths import costed_width
from attnhub.plugin import Problem, estimate, key_ranges, typical


@dataclasses.dataclass(frozen=True)
class Config:
    tile_q: int
    tile_k: int
    warps: int
    stages: int
    registers: int | None = None  # A cap lets more blocks share a multiprocessor. 255 marks a tile that needs them all.
    jobs: int = 0  # for each multiprocessor, into which the device cuts the work by the actual lengths; 0 for none

    def __str__(self) -> str:
        marks = f"r{self.registers}" * bool(self.registers) + f"j{self.jobs}" * bool(self.jobs)
        return f"{self.tile_q}x{self.tile_k}w{self.warps}s{self.stages}{marks}"


@dataclasses.dataclass(frozen=True)
class BackwardConfig:
    dq: Config
    dkv: Config
    apart: bool = False  # dk and dv take a launch each: a fifth matmul, but half the accumulators

    def __str__(self) -> str:
        return f"dq:{self.dq},{'dk+dv' if self.apart else 'dkv'}:{self.dkv}"


class Schedule(NamedTuple):
    tiles: int  # owned, over all slots and key heads
    longest_walk: float  # in the other side's rows
    splits: int  # blocks that share each tile's walk


def cores_of(p: Problem) -> int:
    """The interpreter acts as a small GPU would."""
    return 8 if p.device.platform == "cpu" else p.device.cores


def stages_for(p: Problem, config: Config) -> int:
    """Triton divides a pipeline's stages between the load of a page's number and the loads that depend on it."""
    return 2 * config.stages - 1 if p.pages and p.device.platform == "cuda" else config.stages


def merging_warps(p: Problem) -> int:
    return 1 if p.d_v <= 256 else 4


def schedule(p: Problem, config: Config, *, own_keys: bool, tiles_a_head: int | None = None) -> Schedule:
    q_len, kv_len = p.typical_lengths
    queries, keys = (config.tile_q, q_len * p.group, p.sq * p.group), (config.tile_k, kv_len, p.sk)
    (own_tile, own_rows, stored), (other_tile, other_rows, _) = (keys, queries) if own_keys else (queries, keys)
    packed = p.layout == "packed" and not config.jobs
    tiles = (1 if packed else p.b) * p.hk * (tiles_a_head or -(-(own_rows if config.jobs else stored) // own_tile))
    sequences = min(max(own_tile / own_rows, 1), typical(p.b)) if packed else 1  # in one tile
    mean = p.keys_per_query / kv_len * other_rows
    mean, longest = sequences * mean, sequences * min(2 * mean, other_rows)  # as under a causal mask
    cores, splits = cores_of(p), 1
    if (own_keys or p.which == "forward") and typical(tiles) < 2 * cores:
        # Decoding is bound by memory, which one block on each core saturates. Other work needs eight warps.
        at_once = cores if own_tile < 64 else cores * max(8 // config.warps, 1)
        splits = _splits(typical(tiles), mean / other_tile, longest / other_tile, at_once)
    return Schedule(tiles, longest, splits)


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


def microseconds(p: Problem, config: Config | BackwardConfig, speed: float) -> float:
    """The throughput's time, less what tiles waste, joined with that of the longest walk. Measurements correct it."""
    if isinstance(config, Config):
        tile_q, walked, serial = config.tile_q, float(config.tile_k), _longest_walk(p, config, 2, own_keys=False)
    else:
        dq, dkv = config.dq, config.dkv
        tile_q, walked = dq.tile_q, (dq.tile_k + dkv.tile_q + dkv.tile_k / 2) / 2.5
        serial = _longest_walk(p, dq, 3, own_keys=False) + _longest_walk(p, dkv, 4 + config.apart, own_keys=True)
    rows, keys = (p.typical_lengths[0] if p.pages else typical(p.sq)) * p.group, max(p.keys_per_query, 1)
    if p.score is not None or key_ranges(p.mask).rest is not None:
        keys = min(keys, 128 if p.grid else 384)  # Large tiles would spill, or take in much that is hidden.
    empty_rows = -(-rows // tile_q) * tile_q / max(rows, 16)
    waste = empty_rows * (keys + 1.2 * walked) / (keys + 16) / speed
    narrow = p.flops * costed_width(p) / (p.d + p.d_v) / 3.3e6 / p.device.cores
    throughput = max(estimate(p, efficiency=0.1 if p.dtype == "float32" else 0.55), narrow) * math.sqrt(waste)
    if has_lists(p):
        throughput = _time_over_lists(p, tile_q) / speed
    even = math.cbrt(throughput**3 + serial**3)  # the greater, softly
    if isinstance(config, Config) and config.jobs:
        return even + 4
    return even * 1.25 if is_ragged_decoding(p) else even


def _time_over_lists(p: Problem, tile_q: int) -> float:
    """A tile visits what any of its tokens lists. Its entries cost the mask's time, or with few rows that of L2."""
    tokens, reach = max(tile_q / p.group, 1), max(p.keys_in_range, 1)
    visited = reach * (1 - math.pow(1 - p.keys_per_query / reach, tokens))
    rows = typical(p.sq * p.hq * slots_of(p))
    entry = max(3.3e-4, 3.2e-5 * (p.d + p.d_v) / tile_q) if p.which == "forward" else 1.2e-3 if tile_q < 64 else 2.1e-3
    return rows * visited * entry / p.device.cores


def is_ragged_decoding(p: Problem) -> bool:
    return is_decoding(p) and is_ragged(p) and key_ranges(p.mask).rest is None


def _longest_walk(p: Problem, config: Config, matmuls: int, *, own_keys: bool) -> float:
    """For a block alone on its multiprocessor. The constants are fitted to an H100's timings."""
    found = schedule(p, config, own_keys=own_keys)
    steps = found.longest_walk / (config.tile_q if own_keys else config.tile_k) / found.splits
    flops = matmuls * config.tile_q * config.tile_k * (p.d + p.d_v) * (6 if p.dtype == "float32" else 1)
    step = 0.15 * (1 if config.stages > 2 else 2) + flops / 5e6 / (1.5 if config.warps == 8 else 1)
    return 4 + (steps + 1) * step + 4 * (found.splits > 1)
