"""The forward pass. A block owns a tile of query rows of one key head, and walks over the keys that they see."""

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block, Tile, softmax, tiles, walk
from attnhub.backends.triton.kernels.softmax import LOG2_E, Score, Softmax
from attnhub.backends.triton.kernels.tiles import Addresses, Tokens
from attnhub.backends.triton.kernels.walk import FAULTY, VALID, Data, Extent, Tables, TileOrder

_SPLITS_AT_ONCE = tl.constexpr(16)


@triton.jit
def forward(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    sinks: Tokens,
    out: Tokens,
    lse: Tokens,
    score: Score,
    data: Data,
    tables: Tables,
    own: Extent,
    order: TileOrder,
    c: tl.constexpr,
) -> None:
    """Where keys are split, out and lse have a set of slots for each split, and `combine` follows."""
    at = walk.place(order, True, c.split)
    first_row = at.tile * c.walk.own.tile
    token, _ = tiles.unfold(first_row, c.walk.own)
    stored = token < own.tokens
    run = walk.tile_range(data, tables, own, at, c.walk)
    rows = walk.own_rows(data, tables, own, at.slot, token, c.walk)
    q_tile = tiles.load(tiles.locate(q, at.slot, at.head, first_row, c.walk.own), stored, c.d)

    state, total = softmax.start(c.walk.own.tile), tiles.zeros(c.walk.own.tile, c.d_v)
    first_step, stop_step = walk.own_steps(run, order, at, c.split)
    if first_step < stop_step:  # See `own_steps`.
        for step in range(first_step, stop_step):
            first, keep, partial = walk.step_to(step, run, tables, own, at, c.walk)
            k_tile = tiles.load(tiles.locate(k, at.slot, at.head, first, c.walk.other), keep, c.d)
            v_tile = tiles.load(tiles.locate(v, at.slot, at.head, first, c.walk.other), keep, c.d_v)
            s = softmax.shape(tiles.pair_products(q_tile, k_tile, c.precision), score, c.score)
            if partial:
                s = walk.hide(s, data, rows, token, first, c.walk)
            state, p, rescale = softmax.absorb(state, s, score.to_log2)
            total = tiles.accumulate(tiles.rescale(total, rescale), p, v_tile, c.precision)

    alive = rows.start < rows.stop
    state = Softmax(tl.where(alive, state.row_max, float("-inf")), tl.where(alive, state.row_sum, 0.0))
    share = alive.to(tl.float32)
    if sinks is not None:
        sink = tl.load(tiles.addresses(sinks, at.slot, at.head, first_row, c.walk.own)).to(tl.float32)
        sink = tl.where((rows.state == VALID) & (at.split == 0), sink, float("-inf"))
        state, _, rescale = softmax.absorb(state, sink[:, None], LOG2_E)
        share *= rescale
    factor, row_lse = softmax.finish(state)
    poison = tl.where(rows.state == FAULTY, float("nan"), 0.0)
    slot = at.split * order.slots + at.slot
    total = tiles.settle(total, factor * share + poison, c.walk.scrubs)
    tiles.store(tiles.locate(out, slot, at.head, first_row, c.walk.own), stored, total, c.d_v)
    if lse is not None:
        tl.store(tiles.addresses(lse, slot, at.head, first_row, c.walk.own), row_lse + poison, stored)


@triton.jit
def combine(
    part_out: Tokens,
    part_lse: Tokens,
    out: Tokens,
    lse: Tokens,
    sizes: Tile,
    d_v: tl.constexpr,
) -> None:
    """Merges the splits of one row, in a fixed order."""
    splits, slots, tokens, heads = sizes
    row = tl.program_id(0) + tl.arange(0, 1)
    slot, token, head = row // heads // tokens, row // heads % tokens, row % heads
    state, total = softmax.start(1), tiles.zeros(1, d_v)
    for chunk in range(0, splits, _SPLITS_AT_ONCE):
        split = chunk + tl.arange(0, _SPLITS_AT_ONCE)
        part = tiles.load(_rows(part_out, split * slots + slot, token, head), split < splits, d_v)
        s = tl.load(_rows(part_lse, split * slots + slot, token, head).near, split < splits, other=float("-inf"))
        state, p, rescale = softmax.absorb(state, s[None, :], LOG2_E)
        updated = ()
        for n in tl.static_range(len(part)):
            updated += (total[n] * rescale[:, None] + tl.sum(tl.trans(p) * part[n], 0, keep_dims=True),)
        total = updated
    factor, row_lse = softmax.finish(state)
    tiles.store(_rows(out, slot, token, head), row >= 0, tiles.rescale(total, factor), d_v)
    if lse is not None:
        tl.store(_rows(lse, slot, token, head).near, row_lse)


@triton.jit
def _rows(array: Tokens, slot: Block, token: Block, head: Block) -> Addresses:
    offset = slot * array.slot_stride + token * array.token_stride + head * array.head_stride
    return Addresses(array.base + offset, tl.zeros_like(slot))
