"""Finds keys in a page pool."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block
from attnhub.backends.triton.kernels.order import Divisor, divide
from attnhub.backends.triton.kernels.tiles import Offset, Spot

_AT_ONCE = tl.constexpr(512)


class PageTable(NamedTuple):
    base: Block
    sequence_stride: Block
    entry_stride: Block
    entries: Block  # in a row
    page_size: Divisor
    pages: Block


@triton.jit
def _entries(table: PageTable, b: Block, entry: Block) -> Block:
    return tl.load(table.base + b * table.sequence_stride + tl.minimum(entry, table.entries - 1) * table.entry_stride)


@triton.jit
def locate(table: PageTable, b: Block, head: Block, keys: Block, keep: Block, shift: tl.constexpr) -> Spot:
    """A page stands in for the slot. One outside the pool reads as another, and `any_lost` finds it.

    `shift` is the page size's logarithm, if that is whole.
    """
    entry, place = divide(keys, table.page_size) if shift is None else (keys >> shift, keys & (1 << shift) - 1)
    page = tl.minimum(_entries(table, b, entry).to(tl.uint32), (table.pages - 1).to(tl.uint32)).to(tl.int32)
    return Spot(Offset(0, 0, head), Offset(page, place, 0), Offset(0, tl.zeros_like(keys), 0), keep)


@triton.jit
def any_lost(table: PageTable, b: Block, start: Block, stop: Block, split: Block, splits: Block) -> Block:
    """Whether a page of these keys lies outside the pool. Each split of a walk looks at its share of them."""
    first = divide(start, table.page_size)[0]
    count = tl.where(start < stop, divide(tl.maximum(stop - 1, 0), table.page_size)[0] + 1 - first, 0)
    share = tl.cdiv(count, splits)
    end, lost = tl.minimum((split + 1) * share, count), tl.zeros((_AT_ONCE,), tl.int32)
    for chunk in range(split * share, end, _AT_ONCE):
        entry = chunk + tl.arange(0, _AT_ONCE)
        page = _entries(table, b, first + tl.minimum(entry, end - 1))
        lost |= ((page < 0) | (page >= table.pages)).to(tl.int32)
    return tl.max(lost) > 0
