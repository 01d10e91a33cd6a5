"""A tile's rows: their tokens and heads, where they are stored, and the range that each sees."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block
from attnhub.backends.triton.kernels.tiles import Offset, Spot

PADDING, VALID, FAULTY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Data(NamedTuple):
    """What the hooks read: the problem's numbers, each of its arrays as (pointer, *strides), and (sq, sk)."""

    numbers: Block
    arrays: Block
    tokens: Block


class Index(NamedTuple):
    """Rows as the hooks know them: token `base + lane`, counted in storage or else along a grid's blocks, of `head`."""

    base: Block
    lane: Block
    head: Block


class Rows(NamedTuple):
    """Each owned row's sequence, the range of the other side's tokens that it sees, and PADDING, VALID or FAULTY."""

    b: Block
    start: Block
    stop: Block
    state: Block


@triton.jit
def index_of(head: Block, first: Block, side: tl.constexpr) -> Index:
    """The tile that starts at row `first` of a key head."""
    lane = tl.arange(0, side.tile)
    if side.fold == 1:
        return Index(first, lane, head)
    elif side.tile % side.fold == 0:  # Tiles start on whole tokens, so only the base changes from one to the next.
        return Index(first // side.fold, lane // side.fold, head * side.fold + lane % side.fold)
    else:
        return Index(0, (first + lane) // side.fold, head * side.fold + (first + lane) % side.fold)


@triton.jit
def along(index: Index, axis: tl.constexpr) -> Index:
    """As the rows (0) or the columns (1) of a tile of scores."""
    return Index(index.base, spread(index.lane, axis), spread(index.head, axis))


@triton.jit
def spread(x: Block, axis: tl.constexpr) -> Block:
    if len(x.shape) == 1:
        x = tl.expand_dims(x, 1 - axis)
    return x


@triton.jit
def lanes(side: tl.constexpr) -> tuple[Block, Block]:
    """A tile's row numbers, as the near and the far part of a `Spot`."""
    lane = tl.arange(0, side.tile)
    return lane % side.sweep, lane // side.sweep * side.sweep


@triton.jit
def spot_of(
    data: Data, slot: Block, head: Block, first: Block, keep: Block, side: tl.constexpr, tokens: tl.constexpr
) -> Spot:
    """`tokens` is the hook that gives a base's token, and a lane's distance from it."""
    index = index_of(head, first, side)
    if side.tile % side.fold == 0:
        near, far = lanes(side)
        origin, near_tokens = tokens(data, Index(index.base, near // side.fold, 0))
        far_tokens = tokens(data, Index(index.base, far // side.fold, 0))[1]
        return Spot(
            Offset(slot, origin, head * side.fold),
            Offset(0, near_tokens, near % side.fold),
            Offset(0, far_tokens, far % side.fold),
            keep,
        )
    else:
        return Spot(Offset(slot, 0, 0), Offset(0, index.lane, index.head), Offset(0, index.lane * 0, 0), keep)


@triton.jit
def solve(data: Data, b: Block, index: Index, hooks: tl.constexpr) -> Rows:
    start, stop, valid, faulty = hooks.row(data, b, index)
    state = tl.where(faulty, FAULTY, tl.where(valid, VALID, PADDING))
    each = tl.zeros_like(index.lane)
    return Rows(b, start + each, stop + each, state + each)


@triton.jit
def spoil(rows: Rows, faulty: Block) -> Rows:
    return Rows(rows.b, rows.start, rows.stop, tl.where(faulty, FAULTY, rows.state))
