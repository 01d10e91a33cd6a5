"""How a kernel spreads a problem over the device, from shapes alone."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

from attnhub.backends.common.factors import factors_of
from attnhub.backends.common.graphs import reads_each_entry, row_order_cost
from attnhub.backends.common.jobs import is_decoding, is_ragged
from attnhub.backends.common.storage import heads_in_l2, slots_of
from attnhub.backends.cute.dilation import period_of
from attnhub.backends.cute.graphs import Graphs, Stored
from attnhub.backends.cute.static import Config, Static
from attnhub.plugin import FP8, Problem, typical


@dataclasses.dataclass(frozen=True)
class BackwardConfig:
    dq: Config | None  # None has the kernel of dk and dv add dq as well, in no fixed order
    dkv: Config

    def __str__(self) -> str:
        return f"dq+dkv:{self.dkv}" if self.dq is None else f"dq:{self.dq},dkv:{self.dkv}"

    @property
    def kernels(self) -> list[tuple[tuple[str, ...], Config]]:
        """What each makes."""
        return [(("dq", "dk", "dv"), self.dkv)] if self.dq is None else [(("dq",), self.dq), (("dk", "dv"), self.dkv)]


class Schedule(NamedTuple):
    items: int  # before any split
    mean_steps: float
    longest_steps: float
    splits: int  # items that share each tile's walk
    together: int


def static_for(p: Problem, makes: tuple[str, ...], config: Config, *, split: bool = False) -> Static:
    arrays = tuple(Stored(info.dtype, info.strides[-1:] == (1,)) for info in p.arrays)
    kept = None if p.dropout is None else p.dropout.keep
    flags = ("dk" in makes, p.layout == "packed" and not config.jobs, "lengths" in p.features)
    graphs = Graphs.of(*flags, arrays, p.sequences, p.mask, p.score, kept, p.slots.sinks, p.scales, p.slots.page_table)
    direct = "float32" if split else None
    if makes == ("out",) and (config.own_stages == 1 or p.out_dtype != p.dtype or config.jobs or p.dtype == FP8):
        direct = p.out_dtype
    # A warp's 16 rows then hold whole tokens. The rest of a group's heads take tiles of their own.
    fold, run = math.gcd(p.group, 16), math.gcd(p.page_size, config.step, 32) if p.pages else 0
    return _static(makes, config, graphs, p.dtype, p.d, p.d_v, fold, factors_of(p)[0], direct, run, period_of(p))


_static = functools.lru_cache(maxsize=1024)(Static)


def schedule(p: Problem, c: Static) -> Schedule:
    (q_len, kv_len), config, own_keys = p.typical_lengths, c.config, c.graphs.own_keys
    own, other, stored = (kv_len, q_len * p.group, p.sk) if own_keys else (q_len, kv_len, p.sq)
    tile = c.own[0].tokens
    tiles = typical(p.b) * -(-own // tile) if config.jobs else typical(slots_of(p)) * -(-typical(stored) // tile)
    items = tiles * (p.hk if own_keys else p.hq // c.fold)
    sequences = min(max(tile / own, 1), typical(p.b)) if c.graphs.packed else 1  # in one tile
    seen = p.keys_per_query / kv_len * other
    longest = sequences * min(2 * seen, other)  # as under a causal mask
    mean = sequences * min(seen + 0.75 * tile * other / own, other)
    mean_steps, longest_steps = (
        min(rows / config.step + 0.5, math.ceil(sequences * other / config.step)) for rows in (mean, longest)
    )
    splits = 1
    if own_keys:  # Blocks end together if no item is over a third of a block's work. Each split costs some 8 steps.
        each = max(items * mean_steps / (p.device.cores * config.resident), 1)
        splits = max(min(math.ceil(3 * longest_steps / each), int(longest_steps / 16), 32), 1)
    elif config.jobs:  # The device decides. This is for the estimate.
        splits = max(min(math.ceil(config.jobs * config.resident * p.device.cores / items), int(mean_steps / 2)), 1)
    walk = longest / splits * (1 + c.shares_dq)
    if c.graphs.rest is not None and c.graphs.rest.reads >= {"i", "j"}:
        # As for documents. Head by head, the last head's longest would start too late to end with the rest.
        walk = min(walk, 2048)
    together = min(heads_in_l2(p, walk), 64) * (1 if own_keys else p.group // c.fold)
    return Schedule(items, mean_steps, longest_steps, splits, together)


def microseconds(p: Problem, config: Config | BackwardConfig) -> float:
    """The constants are fitted to an H100's timings, and measurements correct the result."""
    kernels = [(("out",), config)] if isinstance(config, Config) else config.kernels
    return 3 + sum(_kernel_time(p, static_for(p, *kernel)) for kernel in kernels)


def _kernel_time(p: Problem, c: Static) -> float:
    found, config, graphs = schedule(p, c), c.config, c.graphs
    width = {"out": p.d + p.d_v, "dq": 2 * p.d + p.d_v, "dk": 2 * (p.d + p.d_v)}[
        "dk" if graphs.own_keys else c.makes[0]
    ]
    entry = (
        max(
            (width + 1.3 * p.d * c.shares_dq) * 3.4e-7,
            7e-5 if c.forward else 9e-5,
        )
        * row_order_cost(p)
        * (2 if reads_each_entry(p.score) else 1)
    )
    step, item = (
        config.rows * config.step * entry + 0.1 / config.resident,
        (1.2 if c.forward else 2) + 2 * (config.own_stages == 1),
    )
    spread = found.items * (found.mean_steps * step + found.splits * item / config.resident) / p.device.cores
    alone = found.longest_steps / found.splits * step * 2 / config.groups + item
    # Of the pass's least traffic, each of two kernels has three quarters. The float32 dq costs passes of its own.
    memory = p.bytes_moved / 2.3e4 / p.device.cores * (1 if c.forward or c.shares_dq else 0.75)
    memory *= 0.85 if config.broad else 1
    around = 5 + memory * p.group / (p.group + 1) * 2 if c.shares_dq and not config.whole else 0
    uneven = 1.25 if is_decoding(p) and is_ragged(p) and not config.jobs else 1
    return 2 + math.cbrt(max(spread, alone) ** 3 + memory**3) * uneven + around + 5 * (found.splits > 1)
