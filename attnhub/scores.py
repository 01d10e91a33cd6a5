"""Functions that change each score: after the scale and the softcap, and before the bias."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attnhub.spec import arguments
from attnhub.spec.mask import Score
from attnhub.spec.record import Array
from attnhub.spec.tracing import trace

__all__ = ["Score", "alibi", "custom"]


def alibi(slopes: Array) -> Score:
    """Adds -slopes[h] * abs(p - r), for the query's position p and the key's r. `slopes` is `[hq]` or `[b, hq]`."""
    return Score("alibi", arguments.array("alibi's slopes", slopes))


def custom(fn: Callable[..., Any], *data: Array | float) -> Score:
    """Gives `fn(s, b, h, i, j, *data)`, written as for `masks.custom`. A score of -inf hides its key.

    Its derivatives are derived, and gradients flow to the float arrays of `data`.
    """
    return Score("custom", *trace(fn, data, score=True))
