"""Recognises the masks that are a plain window, which other libraries' kernels take."""

from __future__ import annotations

from typing import TypeAlias

from attnhub.spec.arguments import MAX_POSITION
from attnhub.spec.mask import Mask, Term

Window: TypeAlias = tuple[int | None, int | None]


def as_window(mask: Mask) -> Window | None:
    """The mask as (left, right), if it is causal and windows of plain integers joined by `&`."""

    def term(term: Term) -> Window | None:
        match term.values():
            case ["causal"]:
                return None, 0
            case ["sliding_window", int(size)]:
                return min(size - 1, MAX_POSITION), 0
            case ["window", int() | None as left, int() | None as right]:
                return left and min(left, MAX_POSITION), right and min(right, MAX_POSITION)
        return None

    def both(a: Window | None, b: Window | None) -> Window | None:
        if a is None or b is None:
            return None
        left, right = (
            min((side for side in pair if side is not None), default=None) for pair in zip(a, b, strict=True)
        )
        return left, right

    return mask.fold(term, {"&": both, "|": lambda *_: None, "~": lambda _: None})
