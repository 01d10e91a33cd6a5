"""The forward pass. A block owns a tile of query rows of one key head, and walks over the keys that they see."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.common.factors import Factors
from attnhub.backends.triton.kernels import Block, Tile, jobs, pages, softmax, tiles
from attnhub.backends.triton.kernels.jobs import Parts, Roster
from attnhub.backends.triton.kernels.pages import PageTable
from attnhub.backends.triton.kernels.rows import FAULTY, VALID, Data
from attnhub.backends.triton.kernels.scores import LOG2_E, Pairs, drop, scores_of
from attnhub.backends.triton.kernels.softmax import Softmax
from attnhub.backends.triton.kernels.tiles import Offset, Spot, Tokens
from attnhub.backends.triton.kernels.walk import Owned, Tables, Work, own_tile, step_to, to_read


class Inputs(NamedTuple):
    q: Tokens
    k: Tokens
    v: Tokens
    sinks: Tokens | None
    table: PageTable | None


@triton.jit
def forward(x: Inputs, out: Tokens, lse: Tokens, factors: Factors, work: Work, c: tl.constexpr) -> None:
    """Where keys are split, out and lse have a set of slots for each split, and `combine` follows."""
    own = own_tile(work, True, c)
    rows, row_lse = _attend(x, own, work.order.splits.value, factors, work.data, work.tables, c)
    _store(out, lse, tiles.moved(own.spot, own.at.split * work.order.slots), rows, row_lse, c)


@triton.jit
def forward_jobs(
    x: Inputs, out: Tokens, lse: Tokens, roster: Roster, parts: Parts, factors: Factors, data: Data, c: tl.constexpr
) -> None:
    """Between `distribute` and `merge`."""
    b = jobs.find(roster)
    if b < roster.sequences:
        own, job, part = jobs.take(data, roster, b, c.walk)
        rows, row_lse = _attend(x, own, job.splits, factors, data, None, c)
        if job.splits == 1:
            _store(out, lse, own.spot, rows, row_lse, c)
        else:
            row = tl.arange(0, c.walk.own.tile)
            spot = Spot(Offset(part, 0, own.at.head), Offset(0, row, 0), Offset(0, row * 0, 0), own.spot.keep)
            _store(parts.out, parts.lse, spot, rows, row_lse, c)
            if own.at.head == 0:
                jobs.note(parts, part, job)


@triton.jit
def _store(out: Tokens, lse: Tokens, spot: Spot, rows: Tile, row_lse: Block, c: tl.constexpr) -> None:
    tiles.store(out, spot, rows, c.d_v)
    if lse is not None:
        tl.store(tiles.addresses(lse, spot), row_lse, spot.keep)


@triton.jit
def _attend(
    x: Inputs, own: Owned, splits: Block, factors: Factors, data: Data, tables: Tables | None, c: tl.constexpr
) -> tuple[Tile, Block]:
    """The owned rows' out and lse, over this split's keys."""
    q_tile = tiles.load(x.q, to_read(own, c.walk), c.d)
    # An fp8 matmul needs v transposed, which takes Triton longer than all the rest.
    weighted_in: tl.constexpr = tl.float16 if q_tile[0].dtype.is_fp8() else q_tile[0].dtype
    if c.walk.hooks.has_scales:
        inner, outer = c.walk.hooks.scales(data, own.rows.b, own.index)
        inner += tl.zeros((c.walk.own.tile,), tl.float32)
    if x.table is not None:
        _, first_key, stop_key = c.walk.hooks.in_use(data, own.at.slot)

    state, total = softmax.start(c.walk.own.tile), tiles.zeros(c.walk.own.tile, c.d_v)
    if own.first_step < own.stop_step:
        for n in range(own.first_step, own.stop_step):
            step = step_to(n, data, tables, own, c.walk)
            spot = step.spot
            if x.table is not None:
                keys = step.first + step.index.lane
                keep = spot.keep if c.walk.hooks.starts_at_zero else spot.keep & (keys >= first_key)
                spot = pages.locate(x.table, own.at.slot, own.at.head, keys, keep, c.page_shift)
            k_tile, v_tile = tiles.load(x.k, spot, c.d), tiles.load(x.v, spot, c.d_v)
            products = tiles.pair_products(q_tile, tiles.widen(k_tile, q_tile[0].dtype, False), c.precision)
            if c.walk.hooks.has_scales:
                products *= inner[:, None]
            pairs = Pairs(data, own.rows, own.index, step.index, step.first)
            s = scores_of(products, factors, pairs, step.partial, c).s
            state, p, rescale = softmax.absorb(state, s, factors.to_log2, c.natural)
            v_tile = tiles.widen(v_tile, weighted_in, c.pins)
            total = tiles.accumulate(tiles.rescale(total, rescale), drop(p, pairs, c), v_tile, c.precision)

    alive = own.rows.start < own.rows.stop
    state = Softmax(tl.where(alive, state.row_max, float("-inf")), tl.where(alive, state.row_sum, 0.0))
    share = factors.kept
    if c.walk.hooks.has_scales:
        share *= outer
    share = tl.where(alive, share, 0.0)
    if x.sinks is not None:
        sink = tl.load(tiles.addresses(x.sinks, own.spot)).to(tl.float32)
        sink = tl.where((own.rows.state == VALID) & (own.at.split == 0), sink, float("-inf"))
        state, _weight, rescale = softmax.absorb(state, sink[:, None], LOG2_E, c.natural)
        share *= rescale
    factor, row_lse = softmax.finish(state, c.natural)
    faulty = own.rows.state == FAULTY
    if x.table is not None:
        lost = pages.any_lost(x.table, own.at.slot, first_key, stop_key, own.at.split, splits)
        faulty |= lost & c.walk.hooks.owns(data, own.at.slot, own.index)
    poison = tl.where(faulty, float("nan"), 0.0)
    return tiles.settle(total, factor * share + poison, c.walk.scrubs), row_lse + poison
