"""The tile configurations worth trying, and how work is split and ordered."""

from __future__ import annotations

import dataclasses

from attnhub.backends.triton.static import Width
from attnhub.plugin import ITEM_SIZES, Candidate, Problem, estimate


@dataclasses.dataclass(frozen=True)
class Config:
    tile_q: int
    tile_k: int
    warps: int
    stages: int
    registers: int | None = None

    def __str__(self) -> str:
        return f"{self.tile_q}x{self.tile_k}w{self.warps}s{self.stages}" + (
            f"r{self.registers}" if self.registers else ""
        )


@dataclasses.dataclass(frozen=True)
class BackwardConfig:
    dq: Config
    dkv: Config

    def __str__(self) -> str:
        return f"dq:{self.dq},dkv:{self.dkv}"


def candidates(p: Problem) -> list[Candidate]:
    width = max(Width.of(p.d).padded, Width.of(p.d_v).padded) * ITEM_SIZES[p.dtype] // 2
    f = Config(64, 64, 4, 2) if width <= 256 and p.dtype != "float32" else Config(32, 32, 4, 1)
    return [Candidate(f if p.which == "forward" else BackwardConfig(f, f), estimate(p, 0.55))]


def splits(p: Problem, config: Config, *, own_keys: bool) -> int:
    """How many blocks share each owned tile's walk, so that a few long walks still fill the GPU."""
    slots = 1 if p.layout == "packed" else p.b
    q_len, kv_len = p.typical_lengths
    if own_keys:
        tiles, steps = -(-p.sk // config.tile_k), p.keys_per_query * q_len / kv_len * p.group / config.tile_q
    else:
        tiles, steps = -(-p.sq * p.group // config.tile_q), p.keys_per_query / config.tile_k
    cores = 8 if p.device.platform == "cpu" else p.device.cores
    return max(1, min(WAVES[0] * cores // (slots * p.hk * tiles), int(steps) // 4))


WAVES = [2]
L2 = [16 << 20]


def heads_together(p: Problem, *, own_keys: bool) -> int:
    """How many (slot, head) pairs are in flight at once: as many as keep what they walk over in the L2 cache."""
    pairs = p.hk * (1 if p.layout == "packed" else p.b)
    q_len, kv_len = p.typical_lengths
    reach = min(kv_len, 2 * p.keys_per_query + 256)
    walked = (reach * q_len / kv_len * p.group if own_keys else reach) * (p.d + p.d_v) * ITEM_SIZES[p.dtype]
    most = max(1, min(int(L2[0] / walked), 32))
    return next(count for count in range(most, 0, -1) if pairs % count == 0)
