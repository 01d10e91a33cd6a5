"""The configurations worth timing for a problem."""

from __future__ import annotations

from attnhub.backends.cute.schedule import BackwardConfig as B
from attnhub.backends.cute.static import Config as C
from attnhub.plugin import Candidate, Problem


def candidates(p: Problem) -> list[Candidate]:
    w = max(p.d, p.d_v)
    if p.which == "forward":
        return [Candidate(C(2, 128, 2, 2) if w <= 128 else C(2, 80, 2, 1), 1e9)]
    if w <= 128:
        return [Candidate(B(C(2, 64, 3, 2), C(2, 64, 2, 2)), 1e9)]
    return [Candidate(B(C(2, 48, 2, 1), C(2, 64, 2, 1, turns=False, paired=True)), 1e9)]
