"""The numbers that turn a product into a score."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple, TypeAlias

from attnhub.plugin import Problem

Shape: TypeAlias = Literal["plain", "scaled", "softcap"]


class Factors(NamedTuple):
    """A product x is shaped to y, by `inner`. `y * unit` is then the contract's score, ahead of any score function.

    Without such a function the kernels work on y itself, and `to_log2`, which is positive, takes it to base 2.
    """

    inner: Any
    unit: Any
    to_log2: Any
    scale: Any
    kept: Any  # 1 / (1 - the dropout rate), or None


def factors_of(p: Problem) -> tuple[Shape, Factors]:
    shape: Shape
    if p.softcap is not None:
        unit = min(max(p.softcap, 1e-30), 1e30)  # so that it and its reciprocal are ordinary float32 numbers
        shape, inner = "softcap", p.scale / unit
    elif p.scale < 1e-30 and p.score is None:
        shape, inner, unit = "scaled", p.scale, 1.0
    else:
        shape, inner, unit = "plain", None, p.scale
    kept = None if p.dropout is None else 1 / (1 - p.dropout.rate)
    return shape, Factors(inner, unit, unit * math.log2(math.e), p.scale, kept)
