"""The kernels' run-time arguments. On the host an address is a Buffer, and a 64-bit integer a Wide."""

from __future__ import annotations

from typing import Any, NamedTuple


class Data(NamedTuple):
    """What expressions read: the problem's numbers, and each of its arrays as (address, *strides in bytes)."""

    numbers: tuple[Any, ...]
    arrays: tuple[Any, ...]
    sequences: Any


class Tokens(NamedTuple):
    """An array that threads address for themselves. Strides are in bytes."""

    address: Any
    slot: Any
    token: Any
    head: Any
    remainder: Any = None  # See `dilation.py`. Each sequence then has `period` slots in a row.
    period: Any = None

    def at(self, slot: Any, token: Any, head: Any) -> Any:
        start = self.address
        if self.period is not None:
            whole = slot // self.period
            start, slot = start + self.remainder * (slot - whole * self.period), whole
        return start + self.slot * slot + self.head * head + self.token * token


class Order(NamedTuple):
    """An item is a tile of a plane: a (split, slot, owned head). `together` planes go tile by tile, then the next."""

    tiles: Any
    heads: Any
    slots: Any
    splits: Any
    planes: Any
    together: Any
    share: Any  # of the other side's tokens, for each split
    alignment: Any  # a walk starts on a multiple of so many tokens
    rotates: Any  # 1 if a walk starts where neighbouring tiles' do, so that they read their common rows together
    dealt: Any  # 1 if the blocks take the items in turn, and need no tickets
    lead: Any  # tokens by which a sliding tile of keys starts before its queries, or None


class Roster(NamedTuple):
    """See `Jobs`."""

    shares: Any  # [sequences + 1, 8]: the fields of `Share`. The last row has the numbers of jobs and of parts.
    wanted: Any
    shortest: Any
    notes: Any  # [parts, 8]: the fields of each one's `Job`
    out: Tokens  # in float32. A part is a slot, whose tokens count from its tile's first.
    lse: Tokens


class PageTable(NamedTuple):
    """The table itself is one of the problem's arrays."""

    entries: Any  # in a row
    page_size: Any
    pages: Any


class Strips(NamedTuple):
    """See `strips.py`."""

    count: Any
    width: Any  # of the grid
    radius: Any  # along a row


class Work(NamedTuple):
    """The tables are `survey`'s. Each is None where the call has no need of it."""

    data: Data
    own_tokens: Any
    other_tokens: Any
    group: Any  # query heads for each key head
    order: Order
    tickets: Any  # counts the items that blocks have taken after their first
    rows: Any  # [own tokens, 4], under Packed: the fields of `Rows`
    extremes: Any  # [tables, terms, granules and then groups of them, 2], in 64 bits
    roster: Roster | None
    table: PageTable | None
    strips: Strips | None


class Maps(NamedTuple):
    """TMA descriptors, of the tiles that `Static` gives these names."""

    own: tuple[Any, ...]
    walked: tuple[Any, ...]
    stats: Any  # For a crew, the Tokens of lse and dlse.
    bias: Any
    results: tuple[Any, ...]  # Tokens, where they are stored directly


class Residuals(NamedTuple):
    """What each query row's stats, its level and delta, come from, and where they go: `[slots, folds, 2, rows]`."""

    out: Tokens
    dout: Tokens
    lse: Tokens
    dlse: Tokens | None
    stats: Any


class BiasSums(NamedTuple):
    """A bias's gradient in float32: `[*its leading axes, down, across]` blocks of 16 x 8, as a warp holds them."""

    address: Any
    strides: tuple[Any, ...]  # of the leading axes, in planes
    down: Any
    across: Any


class Scratch(NamedTuple):
    """Where chained blocks keep the dq of unfinished steps: `[blocks, steps, the floats of a step]`."""

    address: Any
    steps: Any


class Planes(NamedTuple):
    """How the stats and the float32 dq hold query rows: for each slot, `folds` of heads with so many padded `rows`."""

    folds: Any
    rows: Any
    tokens: Any
    strips: Strips | None
