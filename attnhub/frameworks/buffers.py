"""A pass's arrays and native calls as data, for any kernel language and framework."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from attnhub.spec.problem import ITEM_SIZES

STREAM = object()


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """An array: an input of the program, or else allocated, contiguous, and written by the first launch to name it."""

    shape: tuple[int, ...]
    dtype: str
    aligned: bool = True  # to 16 bytes
    zeroed: bool = False  # ahead of that launch

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


class Call(NamedTuple):
    """`function(*arguments)`, with each Buffer replaced by its address and `STREAM` by the stream's handle."""

    function: Callable[..., object]
    arguments: list[Any]
