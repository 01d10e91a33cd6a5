"""How a kernel spreads a problem over the device, from shapes alone."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

from attnhub.backends.common import factors_of, heads_in_l2, slots_of
from attnhub.backends.cute.static import Config, Graphs, Static, Stored
from attnhub.plugin import Problem, typical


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
    items: float  # about, before any split
    mean_steps: float
    longest_steps: float
    splits: int  # items that share each tile's walk
    together: int


def static_for(p: Problem, makes: tuple[str, ...], config: Config, *, split: bool = False) -> Static:
    arrays = tuple(Stored(info.dtype, info.strides[-1:] == (1,)) for info in p.arrays)
    kept = None if p.dropout is None else p.dropout.keep
    flags = ("dk" in makes, p.layout == "packed", "lengths" in p.features)
    graphs = Graphs.of(*flags, arrays, p.sequences, p.mask, p.score, kept, p.slots.sinks)
    direct = "float32" if split else None
    if makes == ("out",) and (config.own_stages == 1 or p.out_dtype != p.dtype):
        direct = p.out_dtype
    # A warp's 16 rows then hold whole tokens. The rest of a group's heads take tiles of their own.
    return _static(makes, config, graphs, p.dtype, p.d, p.d_v, math.gcd(p.group, 16), factors_of(p)[0], direct)


_static = functools.lru_cache(maxsize=1024)(Static)


def schedule(p: Problem, c: Static) -> Schedule:
    (q_len, kv_len), config, own_keys = p.typical_lengths, c.config, c.graphs.own_keys
    own, other, stored = (kv_len, q_len * p.group, p.sk) if own_keys else (q_len, kv_len, p.sq)
    tile = c.own[0].tokens
    items = typical(slots_of(p)) * (p.hk if own_keys else p.hq // c.fold) * -(-typical(stored) // tile)
    sequences = min(max(tile / own, 1), typical(p.b)) if p.layout == "packed" else 1  # in one tile
    seen = p.keys_per_query / kv_len * other
    longest = sequences * min(2 * seen, other)  # as under a causal mask
    mean = sequences * min(seen + tile * other / own, other)
    mean_steps, longest_steps = (max(rows / config.step, 1) for rows in (mean, longest))
    splits = 1
    if own_keys:  # Blocks end together if no item is over a third of a block's work. Each split costs some 8 steps.
        each = max(items * mean_steps / (p.device.cores * config.resident), 1)
        splits = max(min(math.ceil(3 * longest_steps / each), int(longest_steps / 16), 32), 1)
    together = min(heads_in_l2(p, longest / splits * (1 + c.adds_dq)), 64) * (1 if own_keys else p.group // c.fold)
    return Schedule(items, mean_steps, longest_steps, splits, together)
