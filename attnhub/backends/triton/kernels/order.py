"""Which tile a block takes."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block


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
