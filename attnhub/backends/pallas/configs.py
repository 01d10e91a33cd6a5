"""Which tiles to offer, and a guess at their time."""

from __future__ import annotations

import math
from typing import NamedTuple

from attnhub.backends.common.graphs import row_order_cost
from attnhub.backends.common.storage import slots_of
from attnhub.plugin import Candidate, Expr, Problem, estimate, expr, key_ranges

ROWS = 64  # of a warpgroup's matmul
LINE = 128  # bytes of a swizzled row in shared memory
CHUNK = LINE // 2  # 16-bit columns in one
OUTBOX = 2  # chunks through which a consumer's results leave


class ForwardConfig(NamedTuple):
    tile_q: int
    tile_k: int
    q_stages: int = 2

    @property
    def consumers(self) -> int:
        return self.tile_q // ROWS


class BackwardConfig(NamedTuple):
    tile_q: int
    tile_k: int
    dout_stages: int = 2
    kv_stages: int = 1


def chunks(width: int) -> int:
    return -(-width // CHUNK)


def used(head_size: int) -> int:
    """A product's depth is a multiple of 16. Copies fill the columns past the head size with zeros."""
    return -(-head_size // 16) * 16


def per_entry(part: Expr) -> bool:
    """Whether a kernel computes the node. XLA computes the others ahead, for each token."""
    return "s" in part.reads or part.reads >= {"i", "j"}


def is_even(p: Problem) -> bool:
    """Whether every tile sees all of the other side."""
    return p.mask is None and p.sequences.faulty is expr.FALSE


def owns_dq(p: Problem, config: BackwardConfig) -> bool:
    """Whether each piece of dq is computed exactly once, and so needs no float32 total."""
    return is_even(p) and p.sk <= config.tile_k


def splits_of(p: Problem, config: BackwardConfig) -> int:
    """Into how many shares each key tile's walk is cut, where the tiles alone would leave multiprocessors idle."""
    steps = p.typical_lengths[0] // config.tile_q
    return max(min(4 * p.device.cores // _tasks(p, p.hk, p.sk, config.tile_k), steps // 4, 16), 1)


def candidates(p: Problem) -> list[Candidate]:
    if p.which == "forward":
        return [Candidate(config, _forward_time(p, config)) for config in _forward_configs(p)]
    return [Candidate(config, _backward_time(p, config)) for config in _backward_configs(p)]


def _forward_configs(p: Problem) -> list[ForwardConfig]:
    """Of 227 KB of shared memory, q, two stages of k and v, and the outboxes take up to 224."""
    d, d_v = chunks(p.d), chunks(p.d_v)
    if d == d_v == 1:
        # Three consumers have 160 registers each, which leaves none for a score's or a mask's terms.
        lean = p.score is None and p.dropout is None and key_ranges(p.mask).rest is None
        return [*[ForwardConfig(192, 128)] * lean, ForwardConfig(128, 128), ForwardConfig(64, 64)]
    if d <= 2 and d_v <= 2:
        return [ForwardConfig(128, 128), ForwardConfig(128, 64), ForwardConfig(64, 64)]
    return [ForwardConfig(128, 96 if 16 * d + 24 * (d + d_v) <= 192 else 64, q_stages=1)]


def _backward_configs(p: Problem) -> list[BackwardConfig]:
    """With 128 keys, dq must come to one piece for each consumer."""
    d, d_v = chunks(p.d), chunks(p.d_v)
    if d == d_v == 1:
        return [BackwardConfig(128, 128), *[BackwardConfig(64, 64, kv_stages=2)] * (p.sk <= ROWS)]
    if d == 2 and d_v <= 2:
        return [BackwardConfig(64, 128)]
    return [BackwardConfig(64, 64, dout_stages=1 if d == d_v == 4 else 2)]


def _forward_time(p: Problem, c: ForwardConfig) -> float:
    step = 2.55e-7 * max(c.tile_q, 110) * c.tile_k * (used(p.d) + used(p.d_v) + 90 + _entry_cost(p))
    steps = _steps(p, p.keys_per_query, c.tile_q, c.tile_k)
    return _time(p, _tasks(p, p.hq, p.sq, c.tile_q), 1.2 + steps * (step + 0.1) + step / 2)


def _backward_time(p: Problem, c: BackwardConfig) -> float:
    entry = 250 + _entry_cost(p) + 1500 * len(p.differentiated)
    step = 2.9e-7 * c.tile_q * max(c.tile_k, 110) * (3 * used(p.d) + 2 * used(p.d_v) + entry)
    splits, steps = splits_of(p, c), p.group * _steps(p, p.keys_per_query * p.sq / p.sk, c.tile_k, c.tile_q)
    around = math.prod(p.q.shape) * (4 if owns_dq(p, c) else 14) / 2.7e6  # delta, and zeroing and narrowing dq
    return around + _time(p, _tasks(p, p.hk, p.sk, c.tile_k) * splits, 3 + steps * step / splits)


def _entry_cost(p: Problem) -> float:
    """What the cap and the expressions add to a score, in columns of a matmul."""
    parts = expr.walk(root for root in (p.score, p.dropout and p.dropout.keep) if root is not None)
    return 40 * bool(p.softcap) + sum({"load": 400, "mix": 300}.get(x.op, 20) for x in parts if per_entry(x))


def _tasks(p: Problem, heads: int, tokens: int, tile: int) -> int:
    return slots_of(p) * heads * -(-tokens // tile)


def _steps(p: Problem, seen: float, own_tile: int, other_tile: int) -> float:
    seen *= row_order_cost(p)
    return math.ceil(seen / other_tile) if is_even(p) else (seen + own_tile / 2) / other_tile + 0.5


def _time(p: Problem, tasks: int, each: float) -> float:
    """Microseconds, fitted to an H100."""
    waves = math.ceil(tasks / p.device.cores) if is_even(p) else tasks / p.device.cores + 0.5
    return (8 if is_even(p) else 15) + max(max(waves, 1) * each, estimate(p, 0.8))
