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
        return None if a is None or b is None else (_nearer(a[0], b[0]), _nearer(a[1], b[1]))

    return mask.fold(term, {"&": both, "|": lambda *_: None, "~": lambda _: None})


def _nearer(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)
