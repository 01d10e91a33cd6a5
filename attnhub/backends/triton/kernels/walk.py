"""What a block owns, and which tiles it walks over."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block
from attnhub.backends.triton.kernels.order import Place, TileOrder, place
from attnhub.backends.triton.kernels.rows import Data, Index, Rows, index_of, lanes, solve, spoil, spot_of
from attnhub.backends.triton.kernels.tiles import Spot


class Extent(NamedTuple):
    tokens: Block  # in one slot
    tiles: Block


class TileRange(NamedTuple):
    """In the other side's rows: all that some owned row sees, and within that, what every one does.

    A listed walk has `list_size` entries from `list_start` on. The last stands for every step that is left.
    """

    start: Block
    full_start: Block
    full_stop: Block
    stop: Block
    steps: Block
    list_start: Block
    list_size: Block


RUN_FIELDS = tl.constexpr(len(TileRange._fields))


class Tables(NamedTuple):
    """What `prepare.py` has written. Each is None where the call has no need of it."""

    runs: Block  # [slots or 1, hk or 1, tiles, RUN_FIELDS]
    steps: Block  # the lists: twice a tile's index, plus 1 if it is partial
    rows: Block  # [4, tokens], under Packed: the fields of Rows
    other_valid: Block  # [the other side's tokens]
    fallen: Block  # [1], for packed queries: some sequence starts before its predecessor, so `rows` is meaningless


class Work(NamedTuple):
    data: Data
    tables: Tables
    own: Extent
    order: TileOrder


class Owned(NamedTuple):
    at: Place
    index: Index
    spot: Spot
    rows: Rows
    run: TileRange
    # Test that there are steps before looping over them. Else the path around the loop defines the accumulators ahead
    # of the wait for the last matmul, and ptxas 12.8 answers by waiting for every matmul, one instruction at a time.
    first_step: Block
    stop_step: Block


class Step(NamedTuple):
    first: Block  # row
    index: Index
    spot: Spot
    partial: Block  # needs the mask


@triton.jit
def own_tile(work: Work, last_first: tl.constexpr, c: tl.constexpr) -> Owned:
    at = place(work.order, last_first, c.split)
    index = index_of(at.head, at.tile * c.walk.own.tile, c.walk.own)
    stored = c.walk.hooks.own_stored(work.data, index)
    spot = spot_of(work.data, at.slot, at.head, at.tile * c.walk.own.tile, stored, c.walk.own, c.walk.hooks.own_tokens)
    run = _run(work, at, c.walk)
    if c.walk.packed:
        field, size = work.tables.rows + index.base + index.lane, work.own.tokens.to(tl.int64)
        rows = Rows(
            tl.load(field, stored, other=0),
            tl.load(field + size, stored, other=0),
            tl.load(field + 2 * size, stored, other=0),
            tl.load(field + 3 * size, stored, other=0),
        )
        if work.tables.fallen is not None:
            rows = spoil(rows, tl.load(work.tables.fallen) != 0)
    else:
        rows = solve(work.data, at.slot, index, c.walk.hooks)
    first_step, stop_step = 0, run.steps
    if c.split:
        first_step, stop_step = share_of(run.steps, at.split, work.order.splits.value)
    return Owned(at, index, spot, rows, run, first_step, stop_step)


@triton.jit
def share_of(steps: Block, split: Block, splits: Block) -> tuple[Block, Block]:
    share = tl.cdiv(steps, splits)
    return split * share, tl.minimum((split + 1) * share, steps)


@triton.jit
def to_read(own: Owned, walk: tl.constexpr) -> Spot:
    """The owned rows that are worth loading. A mask such as padding leaves whole tiles with nothing to walk over."""
    spot = own.spot
    if walk.listed and not walk.hooks.on_grid:
        spot = Spot(spot.origin, spot.near, spot.far, spot.keep & (own.run.steps > 0))
    return spot


@triton.jit
def range_of(start: Block, full_start: Block, full_stop: Block, stop: Block, walk: tl.constexpr) -> TileRange:
    """From bounds in tokens."""
    fold: tl.constexpr = walk.other.fold
    start = start // walk.alignment * walk.alignment
    steps = tl.cdiv(tl.maximum(stop - start, 0) * fold, walk.other.tile)
    return TileRange(start * fold, full_start * fold, full_stop * fold, stop * fold, steps, steps * 0, steps * 0)


@triton.jit
def _run(work: Work, at: Place, walk: tl.constexpr) -> TileRange:
    if walk.prepared:
        table = at.slot * (1 if walk.hooks.per_slot else 0)
        if walk.hooks.per_head:
            table = table * work.order.heads.value + at.head
        run = work.tables.runs + (table.to(tl.int64) * work.own.tiles + at.tile) * RUN_FIELDS
        return TileRange(
            tl.multiple_of(tl.load(run), walk.alignment),
            tl.load(run + 1),
            tl.load(run + 2),
            tl.load(run + 3),
            tl.load(run + 4),
            tl.load(run + 5),
            tl.load(run + 6),
        )
    else:
        first = at.tile * walk.own.tile
        last = (first + walk.own.tile - 1) // walk.own.fold
        start, full_start, full_stop, stop = walk.hooks.span(work.data, at.slot, first // walk.own.fold, last)
        return range_of(start, full_start, full_stop, stop, walk)


@triton.jit
def step_to(step: Block, data: Data, tables: Tables, owned: Owned, walk: tl.constexpr) -> Step:
    at, run = owned.at, owned.run
    if walk.listed:
        listed = tl.minimum(step, run.list_size - 1)
        entry = tl.load(tables.steps + run.list_start + listed)
        first = ((entry >> 1) + (step - listed) * walk.hooks.pitch(data)) * walk.other.tile
        partial = (entry & 1) != 0
    else:
        first = run.start + step * walk.other.tile
        partial = first < run.full_start
    index = index_of(at.head, first, walk.other)
    if walk.listed and not (walk.hooks.own_keys or walk.hooks.on_grid):
        # This changes no value, but the pipeline hides from LLVM that `first` is a multiple of the tile. Knowing it,
        # LLVM evaluates a mask of `j // block` once for a row, and not for each of its keys.
        index = index_of(at.head, first // walk.other.tile * walk.other.tile, walk.other)
    if walk.hooks.on_grid:
        keep = walk.hooks.other_valid(data, at.slot, index)
    else:
        near, far = lanes(walk.other)
        keep = far < run.stop - first - near
        if walk.listed and walk.packed:
            keep &= far >= run.start - first - near
        if walk.gaps:
            keep &= tl.load(tables.other_valid + index.base + index.lane, keep, other=0) != 0
    spot = spot_of(data, at.slot, at.head, first, keep, walk.other, walk.hooks.other_tokens)
    return Step(first, index, spot, partial | (first + walk.other.tile > run.full_stop))
