"""The kernels' compile-time arguments. Lengths, batch sizes and the spec's numbers are never among them."""

from __future__ import annotations

import dataclasses
import functools

from attnhub.backends.triton.hooks import Hooks
from attnhub.plugin import FP8


@dataclasses.dataclass(frozen=True)
class Width:
    """A head size, held as one or two parts whose sizes are powers of two: 72 is 64 + 16, not 128."""

    size: int
    starts: tuple[int, ...]
    parts: tuple[int, ...]

    @staticmethod
    @functools.cache
    def of(size: int, dtype: str = "") -> Width:
        least = 32 if dtype == FP8 else 16  # that a matmul sums over
        whole = max(next_power_of_2(size), least)
        tail = max(next_power_of_2(size - whole // 2), least)
        return Width(size, (0, whole // 2), (whole // 2, tail)) if tail < whole // 2 else Width(size, (0,), (whole,))

    @property
    def padded(self) -> int:
        return sum(self.parts)


STATS = Width(4, (0,), (4,))  # See `load_stats`.


@dataclasses.dataclass(frozen=True)
class Side:
    tile: int  # rows
    fold: int  # rows for each token
    sweep: int  # rows that the block's threads cover with one 16-byte load each

    @property
    def tokens(self) -> int:
        """A power of two that covers a tile's."""
        return self.tile // self.fold if self.tile % self.fold == 0 else next_power_of_2(self.tile // self.fold + 2)


@dataclasses.dataclass(frozen=True)
class Walk:
    """How a block finds what to walk over.

    `sorting` says how listed tiles are told apart: by "intervals" over both sides, by intervals over the keys against
    each of the query "tokens", or by a "scan" of every entry.
    """

    hooks: Hooks
    own: Side
    other: Side
    packed: bool = False  # tiles span sequences
    lengths: bool = False  # either side has lengths
    gaps: bool = False  # unused storage may lie between the other side's sequences
    alignment: int = 1  # a run starts on a multiple of this, so that a bias is read in vectors
    sorting: str = "intervals"
    balanced: bool = False  # blocks take jobs: see `kernels/jobs.py`
    packed_queries: bool = False  # and the queries of those are packed

    @property
    def listed(self) -> bool:
        """The mask is more than a range for each row, so the tiles to visit come from a list."""
        return self.hooks.has_rest and not self.balanced

    @property
    def prepared(self) -> bool:
        """A kernel ahead of this one has worked out each tile's run."""
        return not self.balanced and (self.packed or self.listed or not self.hooks.has_span)

    @property
    def scrubs(self) -> bool:
        """An owned row that sees nothing may gather NaN: it is unused storage, or it is not masked on every step."""
        return self.lengths or self.prepared

    @property
    def tiles_at_once(self) -> int:
        """That `prepare` sorts. More pairs of a tile and a token than these take minutes to compile."""
        queries = self.other if self.hooks.own_keys else self.own
        return min(2048 // queries.tokens, 256) if self.sorting == "tokens" else 256


@dataclasses.dataclass(frozen=True)
class Static:
    walk: Walk
    d: Width
    d_v: Width
    shape: str  # of a product: "plain", "scaled", "softcap" or "fast_softcap"
    precision: str  # of float32 products
    split: bool
    pins: bool  # see `widen`
    page_shift: int | None = None  # see `locate`
    stats: Width = STATS

    @property
    def natural(self) -> bool:
        """See `softmax.py`."""
        return self.walk.hooks.has_score


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
