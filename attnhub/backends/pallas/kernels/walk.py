"""Which tiles of the other side a tile of tokens visits, and which of them need the mask."""

from __future__ import annotations

from typing import NamedTuple

from attnhub.backends.pallas.kernels import Ref, Value
from attnhub.backends.pallas.kernels.memory import Gaps
from attnhub.backends.pallas.kernels.tiles import entry

PADDING, FAULTY = -1, -2  # the stop of a token that is not valid


class Tables(NamedTuple):
    """Places count tokens in storage, from the start of a batch entry."""

    walks: Ref  # [b, tiles, 4]: the first place, the number of steps, and the places that every row sees, half-open
    lists: Ref | None  # [b, tiles, steps]: twice each step's tile, plus 1 if it is partial. They replace the places
    starts: Ref  # [b, tokens]: of each own token's range
    stops: Ref
    own_gaps: Gaps | None
    other_gaps: Gaps | None


class Walk:
    def __init__(self, tables: Tables, b: Value, tile: Value, stride: int) -> None:
        walk = entry(tables.walks, b, tile)
        self._first, self.steps, self._full_start, self._full_stop = (walk[n] for n in range(4))
        self._list, self._stride = None if tables.lists is None else entry(tables.lists, b, tile), stride

    def at(self, step: Value) -> tuple[Value, Value]:
        """The step's place, and whether some of its entries may be hidden."""
        if self._list is not None:
            listed = self._list[step]
            return (listed >> 1) * self._stride, listed & 1 != 0
        place = self._first + step * self._stride
        return place, (place < self._full_start) | (place + self._stride > self._full_stop)
