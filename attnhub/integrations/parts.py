"""Pieces of a Spec, as other libraries' arguments give them. Nothing here knows a framework."""

from __future__ import annotations

from attnhub import masks
from attnhub.masks import Mask
from attnhub.spec.record import Array


def both(first: Mask | None, second: Mask | None) -> Mask | None:
    """None keeps every key."""
    return second if first is None else first if second is None else first & second


def window(left: int | None, right: int | None) -> Mask | None:
    """The simplest mask with these sides."""
    if left is None and (right is None or right == 0):
        return None if right is None else masks.causal()
    if isinstance(left, int) and left >= 0 and right == 0:
        return masks.sliding_window(left + 1)
    return masks.window(left, right)


def with_rank(pairs: Array, rank: int) -> Array:
    """A mask or bias that broadcasts to `[..., hq, sq, sk]`, in a rank that a Spec takes: 2, or that of q."""
    found = pairs.ndim
    return pairs if found == 2 or found >= rank else pairs[(None,) * (rank - found)]
