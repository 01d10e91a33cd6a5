"""What a block owns, which tiles it walks over, and which of their entries it sees."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block
from attnhub.backends.triton.kernels.tiles import lanes, unfold

# A tile's list of steps has this many entries at most, which keeps memory linear. The last stands for all the rest.
LIST_SIZE = tl.constexpr(128)
RUN_FIELDS = tl.constexpr(5)
PADDING, VALID, FAULTY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Data(NamedTuple):
    """What the hooks read: the problem's numbers, and each of its arrays as (pointer, *strides)."""

    numbers: Block
    arrays: Block


class Extent(NamedTuple):
    tokens: Block  # in one slot
    tiles: Block


class Tables(NamedTuple):
    """What `prepare.py` has written. Each is None where the call has no need of it."""

    runs: Block  # [slots, tiles, RUN_FIELDS]
    steps: Block  # [slots, tiles, list_size]: twice a tile's index, plus 1 if it is partial
    list_size: Block
    rows: Block  # [4, tokens], under Packed: the fields of Rows
    other_valid: Block  # [the other side's tokens]


class Divisor(NamedTuple):
    """For n below 2^31, n // value is n * multiplier >> shift. A division proper takes some 20 instructions."""

    value: Block
    multiplier: Block
    shift: Block


class TileOrder(NamedTuple):
    """Blocks go through `together` of the (slot, head) pairs at once, tile by tile, then on to the next so many."""

    slots: Block
    heads: Divisor
    tiles: Divisor
    together: Divisor
    splits: Divisor


class Place(NamedTuple):
    slot: Block
    head: Block  # a key head
    tile: Block
    split: Block


class Rows(NamedTuple):
    """Each owned row's sequence, the range of the other side's tokens that it sees, and PADDING, VALID or FAULTY."""

    b: Block
    start: Block
    stop: Block
    state: Block


class TileRange(NamedTuple):
    """In the other side's rows: all that some owned row sees, and within that, what every one does."""

    start: Block
    full_start: Block
    full_stop: Block
    stop: Block
    steps: Block


@triton.jit
def place(order: TileOrder, last_first: tl.constexpr, split: tl.constexpr) -> Place:
    block, member = divide(tl.program_id(0), order.together)
    part = 0
    if split:
        block, part = divide(block, order.splits)
    batch, tile = divide(block, order.tiles)
    slot, head = divide(batch * order.together.value + member, order.heads)
    return Place(slot, head, order.tiles.value - 1 - tile if last_first else tile, part)


@triton.jit
def divide(n: Block, by: Divisor) -> tuple[Block, Block]:
    product = n.to(tl.uint32).to(tl.uint64) * by.multiplier.to(tl.uint32).to(tl.uint64)
    quotient = (product >> by.shift.to(tl.uint64)).to(tl.int32)
    return quotient, n - quotient * by.value


@triton.jit
def solve_rows(data: Data, b: Block, token: Block, walk: tl.constexpr) -> Rows:
    start, stop, valid, faulty = walk.hooks.row(data, b, token)
    state = tl.where(faulty, FAULTY, tl.where(valid, VALID, PADDING))
    return Rows(b, start + tl.zeros_like(token), stop + tl.zeros_like(token), state + tl.zeros_like(token))


@triton.jit
def own_rows(data: Data, tables: Tables, own: Extent, slot: Block, token: Block, walk: tl.constexpr) -> Rows:
    if walk.packed:
        field, stored = tables.rows + token, token < own.tokens
        size = own.tokens.to(tl.int64)
        return Rows(
            tl.load(field, stored, other=0),
            tl.load(field + size, stored, other=0),
            tl.load(field + 2 * size, stored, other=0),
            tl.load(field + 3 * size, stored, other=0),
        )
    else:
        return solve_rows(data, slot, token, walk)


@triton.jit
def range_of(start: Block, full_start: Block, full_stop: Block, stop: Block, other: tl.constexpr) -> TileRange:
    """From bounds in tokens."""
    steps = tl.cdiv(tl.maximum(stop - start, 0) * other.fold, other.tile)
    return TileRange(start * other.fold, full_start * other.fold, full_stop * other.fold, stop * other.fold, steps)


@triton.jit
def tile_range(data: Data, tables: Tables, own: Extent, at: Place, walk: tl.constexpr) -> TileRange:
    if walk.prepared:
        run = tables.runs + (at.slot.to(tl.int64) * own.tiles + at.tile) * RUN_FIELDS
        return TileRange(tl.load(run), tl.load(run + 1), tl.load(run + 2), tl.load(run + 3), tl.load(run + 4))
    else:
        first = at.tile * walk.own.tile
        last = first + walk.own.tile - 1
        start, full_start, full_stop, stop = walk.hooks.span(
            data, at.slot, first // walk.own.fold, last // walk.own.fold
        )
        return range_of(start, full_start, full_stop, stop, walk.other)


@triton.jit
def own_steps(run: TileRange, order: TileOrder, at: Place, split: tl.constexpr) -> tuple[Block, Block]:
    """The steps of the run that are this block's.

    Test that there are some before looping over them. Else the path around the loop defines the accumulators ahead of
    the wait for the last matmul, and ptxas 12.8 answers by waiting for every matmul, one instruction at a time.
    """
    if split:
        share = tl.cdiv(run.steps, order.splits.value)
        return at.split * share, tl.minimum((at.split + 1) * share, run.steps)
    else:
        return 0, run.steps


@triton.jit
def step_to(
    step: Block, run: TileRange, tables: Tables, own: Extent, at: Place, walk: tl.constexpr
) -> tuple[Block, Block, Block]:
    """A step's first row, which of its rows may be read, and whether it needs the mask."""
    if walk.listed:
        listed = tl.minimum(step, tables.list_size - 1)
        entry = tl.load(tables.steps + (at.slot.to(tl.int64) * own.tiles + at.tile) * tables.list_size + listed)
        first = ((entry >> 1) + step - listed) * walk.other.tile
        partial = (entry & 1) != 0
    else:
        first = run.start + step * walk.other.tile
        partial = first < run.full_start
    near, far = lanes(walk.other)
    keep = far < run.stop - first - near
    if walk.listed and walk.packed:
        keep &= far >= run.start - first - near
    if walk.gaps:
        keep &= tl.load(tables.other_valid + (first + near + far) // walk.other.fold, keep, other=0) != 0
    return first, keep, partial | (first + walk.other.tile > run.full_stop)


@triton.jit
def hide(s: Block, data: Data, rows: Rows, token: Block, first: Block, walk: tl.constexpr) -> Block:
    """Sets the hidden entries of `s`, `[own rows, other rows]`, to -inf."""
    lane = tl.arange(0, walk.other.tile)[None, :]
    # In a tensor core's result, bits 1 and 2 of the column come from the thread and the rest from the register. Kept
    # apart, each comparison is with an immediate, where it would hold a register for every column.
    fixed, origin = lane & ~6, first + (lane & 6)
    start, stop = rows.start[:, None] * walk.other.fold, rows.stop[:, None] * walk.other.fold
    if walk.hooks.starts_at_zero and not walk.packed:
        seen = fixed < stop - origin
    else:  # One unsigned comparison tests both ends.
        seen = (fixed + (origin - start)).to(tl.uint32) < tl.maximum(stop - start, 0).to(tl.uint32)
    if walk.listed:
        other, _ = unfold(first, walk.other)
        seen &= walk.hooks.rest(data, rows.b[:, None] if walk.packed else rows.b, token[:, None], other[None, :])
    return tl.where(seen, s, float("-inf"))
