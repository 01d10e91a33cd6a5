"""Sizes on a log scale."""

from __future__ import annotations

import math
import random


def between(low: float, high: float, fraction: float) -> int:
    return max(round(low * math.pow(max(high / low, 1), fraction)), 1)


def model_length(low: int, high: int, fraction: float, rng: random.Random) -> int:
    """Models often use a power of two, and as often do not."""
    length = between(low, high, fraction)
    return length if rng.random() < 0.6 else 1 << round(math.log2(length))
