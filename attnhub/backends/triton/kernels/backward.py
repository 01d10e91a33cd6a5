"""The backward pass, as two kernels without atomics, so that it is deterministic.

`query_gradients` gives a block a tile of query rows and walks over keys. It also writes each row's lse in base 2 and
its delta = dout . out - dlse, which `key_gradients` reads: that gives a block a tile of
keys, and walks over the query rows of all of the group's heads, with scores transposed so that keys are the rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block, softmax, tiles, walk
from attnhub.backends.triton.kernels.softmax import LOG2_E, Score
from attnhub.backends.triton.kernels.tiles import Tokens
from attnhub.backends.triton.kernels.walk import Data, Extent, Place, Tables, TileOrder

# A row's lse and delta are stored twice over. That makes a tile's worth wide enough for Triton to copy it to shared
# memory once; anything narrower, every thread copies for itself, in 32 loads a step.
STATS = tl.constexpr(4)


class RowStats(NamedTuple):
    """`[slots, hk, rows, STATS]`"""

    base: Block
    rows: Block


@triton.jit
def _stats_at(stats: RowStats, order: TileOrder, at: Place, first: Block, tile: tl.constexpr) -> Block:
    origin = stats.base + ((at.slot.to(tl.int64) * order.heads.value + at.head) * stats.rows + first) * STATS
    return origin + (tl.arange(0, tile)[:, None] * STATS + tl.arange(0, STATS)[None, :])


@triton.jit
def query_gradients(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    sinks: Tokens,
    out: Tokens,
    lse: Tokens,
    dout: Tokens,
    dlse: Tokens,
    dq: Tokens,
    cast_dout: Tokens,
    sink_parts: Tokens,
    stats: RowStats,
    score: Score,
    data: Data,
    tables: Tables,
    own: Extent,
    order: TileOrder,
    c: tl.constexpr,
) -> None:
    """`cast_dout` gets dout in q's dtype, where it has another. `sink_parts`, shaped as lse, gets each row's share of
    its sink's gradient.
    """
    at = walk.place(order, True, False)
    first_row = at.tile * c.walk.own.tile
    token, _ = tiles.unfold(first_row, c.walk.own)
    stored = token < own.tokens
    run = walk.tile_range(data, tables, own, at, c.walk)
    rows = walk.own_rows(data, tables, own, at.slot, token, c.walk)
    q_tile = tiles.load(tiles.locate(q, at.slot, at.head, first_row, c.walk.own), stored, c.d)
    dout_tile = tiles.load(tiles.locate(dout, at.slot, at.head, first_row, c.walk.own), stored, c.d_v)
    if cast_dout is not None:
        dout_tile = tiles.cast(dout_tile, q.base.dtype.element_ty)
        tiles.store(tiles.locate(cast_dout, at.slot, at.head, first_row, c.walk.own), stored, dout_tile, c.d_v)
    out_tile = tiles.load(tiles.locate(out, at.slot, at.head, first_row, c.walk.own), stored, c.d_v)
    row_lse = tl.load(tiles.addresses(lse, at.slot, at.head, first_row, c.walk.own), stored, other=0.0)

    delta = tiles.row_products(dout_tile, out_tile)
    if dlse is not None:
        delta -= tl.load(tiles.addresses(dlse, at.slot, at.head, first_row, c.walk.own), stored, other=0.0)
    # A row with no key and no sink gets weights of 0, whatever its dout and dlse hold.
    weighted = (row_lse != float("-inf")) & (rows.state != walk.PADDING)
    lse_log2, delta = tl.where(weighted, row_lse * LOG2_E, float("inf")), tl.where(weighted, delta, 0.0)
    pair = tl.where(tl.arange(0, STATS)[None, :] % 2 == 0, lse_log2[:, None], delta[:, None])
    tl.store(_stats_at(stats, order, at, first_row, c.walk.own.tile), pair)
    if sinks is not None:
        sink = tl.load(tiles.addresses(sinks, at.slot, at.head, first_row, c.walk.own)).to(tl.float32)
        part = tl.where(weighted, -tl.exp(sink - row_lse) * delta, 0.0)
        tl.store(tiles.addresses(sink_parts, at.slot, at.head, first_row, c.walk.own), part, stored)

    total = tiles.zeros(c.walk.own.tile, c.d)
    if run.steps > 0:  # See `own_steps`.
        for step in range(run.steps):
            first, keep, partial = walk.step_to(step, run, tables, own, at, c.walk)
            k_tile = tiles.load(tiles.locate(k, at.slot, at.head, first, c.walk.other), keep, c.d)
            v_tile = tiles.load(tiles.locate(v, at.slot, at.head, first, c.walk.other), keep, c.d_v)
            shaped = softmax.shape(tiles.pair_products(q_tile, k_tile, c.precision), score, c.score)
            s = shaped
            if partial:
                s = walk.hide(s, data, rows, token, first, c.walk)
            p = tl.exp2(s * score.to_log2 - lse_log2[:, None])
            dp = tiles.pair_products(dout_tile, v_tile, c.precision)
            ds = softmax.score_gradient(p, dp, delta[:, None], shaped, c.score)
            total = tiles.accumulate(total, ds, k_tile, c.precision)

    total = tiles.settle(total, tl.where(weighted & (rows.start < rows.stop), score.scale, 0.0), c.walk.scrubs)
    tiles.store(tiles.locate(dq, at.slot, at.head, first_row, c.walk.own), stored, total, c.d)


@triton.jit
def key_gradients(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    dout: Tokens,
    stats: RowStats,
    dk: Tokens,
    dv: Tokens,
    score: Score,
    data: Data,
    tables: Tables,
    own: Extent,
    order: TileOrder,
    c: tl.constexpr,
) -> None:
    """Either of dk and dv may be None, where both would not fit the registers.

    Where queries are split, they have a set of slots for each split, and `add_splits` follows.
    """
    at = walk.place(order, False, c.split)
    first_row = at.tile * c.walk.own.tile
    token, _ = tiles.unfold(first_row, c.walk.own)
    stored = token < own.tokens
    run = walk.tile_range(data, tables, own, at, c.walk)
    rows = walk.own_rows(data, tables, own, at.slot, token, c.walk)
    k_tile = tiles.load(tiles.locate(k, at.slot, at.head, first_row, c.walk.own), stored, c.d)
    v_tile = tiles.load(tiles.locate(v, at.slot, at.head, first_row, c.walk.own), stored, c.d_v)

    dk_total, dv_total = tiles.zeros(c.walk.own.tile, c.d), tiles.zeros(c.walk.own.tile, c.d_v)
    first_step, stop_step = walk.own_steps(run, order, at, c.split)
    if first_step < stop_step:  # See `own_steps`.
        for step in range(first_step, stop_step):
            first, keep, partial = walk.step_to(step, run, tables, own, at, c.walk)
            q_tile = tiles.load(tiles.locate(q, at.slot, at.head, first, c.walk.other), keep, c.d)
            dout_tile = tiles.load(tiles.locate(dout, at.slot, at.head, first, c.walk.other), keep, c.d_v)
            twice = tl.load(_stats_at(stats, order, at, first, c.walk.other.tile), keep[:, None], other=0.0)
            lse_log2, delta = tl.split(tl.split(tl.permute(tl.reshape(twice, (c.walk.other.tile, 2, 2)), (0, 2, 1)))[0])
            shaped = softmax.shape(tiles.pair_products(k_tile, q_tile, c.precision), score, c.score)
            s = shaped
            if partial:
                s = walk.hide(s, data, rows, token, first, c.walk)
            p = tl.exp2(s * score.to_log2 - lse_log2[None, :])
            # Triton waits for dp, and so for all before it. Issued after it, dv's matmul runs under the sums of ds.
            dp = tiles.pair_products(v_tile, dout_tile, c.precision)
            if dv is not None:
                dv_total = tiles.accumulate(dv_total, p, dout_tile, c.precision)
            if dk is not None:
                ds = softmax.score_gradient(p, dp, delta[None, :], shaped, c.score)
                dk_total = tiles.accumulate(dk_total, ds, q_tile, c.precision)

    alive, slot = (rows.start < rows.stop).to(tl.float32), at.split * order.slots + at.slot
    if dk is not None:
        dk_total = tiles.settle(dk_total, alive * score.scale, c.walk.scrubs)
        tiles.store(tiles.locate(dk, slot, at.head, first_row, c.walk.own), stored, dk_total, c.d)
    if dv is not None:
        dv_total = tiles.settle(dv_total, alive, c.walk.scrubs)
        tiles.store(tiles.locate(dv, slot, at.head, first_row, c.walk.own), stored, dv_total, c.d_v)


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
