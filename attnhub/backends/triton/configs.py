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
    apart: bool = False

    def __str__(self) -> str:
        return f"dq:{self.dq},dkv:{self.dkv}"


def candidates(p: Problem) -> list[Candidate]:
    width = max(Width.of(p.d).padded, Width.of(p.d_v).padded) * ITEM_SIZES[p.dtype] // 2
    f = Config(64, 64, 4, 2) if width <= 256 and p.dtype != "float32" else Config(32, 32, 4, 1)
    return [Candidate(f if p.which == "forward" else BackwardConfig(f, f), estimate(p, 0.55))]
