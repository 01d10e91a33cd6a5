"""The small kernels that add up partial results, each in a fixed order."""

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block, Tile, softmax, tiles
from attnhub.backends.triton.kernels.tiles import Offset, Spot, Tokens

_SPLITS_AT_ONCE = tl.constexpr(16)


@triton.jit
def combine(part_out: Tokens, part_lse: Tokens, out: Tokens, lse: Tokens, sizes: Tile, d_v: tl.constexpr) -> None:
    """Merges the splits of one row's keys."""
    splits, slots, tokens, heads = sizes
    row = Offset(tl.program_id(0) // heads // tokens, tl.program_id(0) // heads % tokens, tl.program_id(0) % heads)
    merge_row(part_out, part_lse, row, slots, splits, out, lse, row, d_v)


@triton.jit
def merge_row(
    part_out: Tokens,
    part_lse: Tokens,
    source: Offset,
    spacing: Block,
    splits: Block,
    out: Tokens,
    lse: Tokens,
    target: Offset,
    d_v: tl.constexpr,
) -> None:
    """The parts lie `spacing` slots apart."""
    state, total = softmax.start(1), tiles.zeros(1, d_v)
    for chunk in range(0, splits, _SPLITS_AT_ONCE):
        split = chunk + tl.arange(0, _SPLITS_AT_ONCE)
        parts = Spot(source, Offset(split * spacing, 0, 0), Offset(split * 0, 0, 0), split < splits)
        part = tiles.load(part_out, parts, d_v)
        s = tl.load(tiles.addresses(part_lse, parts), parts.keep, other=float("-inf"))
        state, p, rescale = softmax.absorb(state, s[None, :], 1.0, True)
        updated = ()
        for n in tl.static_range(len(part)):
            updated += (total[n] * rescale[:, None] + tl.sum(tl.trans(p) * part[n], 0, keep_dims=True),)
        total = updated
    factor, row_lse = softmax.finish(state, True)
    zero = tl.zeros((1,), tl.int32)
    whole = Spot(target, Offset(zero, 0, 0), Offset(zero, 0, 0), zero == 0)
    tiles.store(out, whole, tiles.rescale(total, factor), d_v)
    if lse is not None:
        tl.store(tiles.addresses(lse, whole), row_lse)


@triton.jit
def add_splits(parts: Block, total: Block, splits: Block, size: Block, block: tl.constexpr) -> None:
    """total = parts.sum(0), for `[splits, size]`."""
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    running = tl.zeros((block,), tl.float32)
    for split in range(splits):
        running += tl.load(parts + split * size + index, index < size)
    tl.store(total + index, running.to(total.dtype.element_ty), index < size)


@triton.jit
def sink_gradients(parts: Block, dsinks: Block, heads: Block, tokens: Block, count: Block, block: tl.constexpr) -> None:
    """Sums one head's `count` entries of `parts`, `[slots, heads, tokens]`."""
    running = tl.zeros((block,), tl.float32)
    for chunk in range(0, count, block):
        index = chunk + tl.arange(0, block)
        row = (index // tokens).to(tl.int64) * heads + tl.program_id(0)
        running += tl.load(parts + row * tokens + index % tokens, index < count, other=0.0)
    tl.store(dsinks + tl.program_id(0), tl.sum(running).to(dsinks.dtype.element_ty))
