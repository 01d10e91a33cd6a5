"""The gradients of q, k and v, from two kernels without atomics, so that they are deterministic.

`query_gradients` gives a block a tile of query rows, and walks over keys. It also writes each row's stats: its lse, as
a level, and its delta = dout . out - dlse. `key_gradients` reads those. It gives a block a tile of keys, and walks over
the query rows of all of the group's heads, with the scores transposed so that keys are the rows.
"""

import triton
import triton.language as tl

from attnhub.backends.common.factors import Factors
from attnhub.backends.triton.kernels import Block, softmax, tiles
from attnhub.backends.triton.kernels.rows import FAULTY, PADDING
from attnhub.backends.triton.kernels.scores import LOG2_E, Pairs, drop, scatter, scores_of
from attnhub.backends.triton.kernels.tiles import Spot, Tokens
from attnhub.backends.triton.kernels.walk import Work, own_tile, step_to, to_read


@triton.jit
def load_stats(stats: Tokens, spot: Spot, c: tl.constexpr) -> tuple[Block, Block]:
    """They are stored twice over. That makes a tile's worth wide enough for Triton to copy it to shared memory once;
    anything narrower, every thread copies for itself, in 32 loads a step.
    """
    twice = tiles.load(stats, spot, c.stats)[0]
    return tl.split(tl.split(tl.permute(tl.reshape(twice, (twice.shape[0], 2, 2)), (0, 2, 1)))[0])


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
    stats: Tokens,
    cast_dout: Tokens,
    sink_parts: Tokens,
    array_parts: Block,
    factors: Factors,
    work: Work,
    c: tl.constexpr,
) -> None:
    """Each of the last three may be None.

    `cast_dout` gets dout in q's dtype. `sink_parts`, shaped as lse, gets each row's share of its sink's gradient.
    The gradients of a score's arrays are added to `array_parts`, with atomics.
    """
    own = own_tile(work, True, c)
    spot = to_read(own, c.walk) if sinks is None else own.spot
    q_tile, dout_tile, out_tile = tiles.load(q, spot, c.d), tiles.load(dout, spot, c.d_v), tiles.load(out, spot, c.d_v)
    row_lse = tl.load(tiles.addresses(lse, own.spot), own.spot.keep, other=0.0)
    if c.walk.packed:  # The forward pass may have been that of a backend which spoils fewer rows.
        row_lse = tl.where(own.rows.state == FAULTY, float("nan"), row_lse)
    if cast_dout is not None:
        dout_tile = tiles.cast(dout_tile, q.base.dtype.element_ty)
        tiles.store(cast_dout, own.spot, dout_tile, c.d_v)

    delta = tiles.row_products(dout_tile, out_tile)
    if dlse is not None:
        delta -= tl.load(tiles.addresses(dlse, own.spot), own.spot.keep, other=0.0)
    # A row with no key and no sink gets weights of 0, whatever its dout and dlse hold.
    weighted = (row_lse != float("-inf")) & (own.rows.state != PADDING)
    level = tl.where(weighted, softmax.level(row_lse, LOG2_E, c.natural), float("inf"))
    delta = tl.where(weighted, delta, 0.0)
    twice = tl.where(tl.arange(0, c.stats.size)[None, :] % 2 == 0, level[:, None], delta[:, None])
    tiles.store(stats, own.spot, (twice,), c.stats)
    if sinks is not None:
        sink = tl.load(tiles.addresses(sinks, own.spot)).to(tl.float32)
        part = tl.where(weighted, -tl.exp(sink - row_lse) * delta, 0.0)
        tl.store(tiles.addresses(sink_parts, own.spot), part, own.spot.keep)

    counted = weighted & (own.rows.start < own.rows.stop)
    total = tiles.zeros(c.walk.own.tile, c.d)
    if own.first_step < own.stop_step:
        for n in range(own.first_step, own.stop_step):
            step = step_to(n, work.data, work.tables, own, c.walk)
            k_tile, v_tile = tiles.load(k, step.spot, c.d), tiles.load(v, step.spot, c.d_v)
            pairs = Pairs(work.data, own.rows, own.index, step.index, step.first)
            scores = scores_of(tiles.pair_products(q_tile, k_tile, c.precision), factors, pairs, step.partial, c)
            p = softmax.weights(scores.s, factors.to_log2, level[:, None], c.natural)
            dp = drop(tiles.pair_products(dout_tile, v_tile, c.precision) * factors.kept, pairs, c)
            ds = p * (dp - delta[:, None])
            if array_parts is not None:
                scatter(array_parts, ds, counted, scores, pairs, c)
            total = tiles.accumulate(total, ds * scores.slope, k_tile, c.precision)

    tiles.store(dq, own.spot, tiles.settle(total, tl.where(counted, factors.scale, 0.0), c.walk.scrubs), c.d)


@triton.jit
def key_gradients(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    dout: Tokens,
    stats: Tokens,
    dk: Tokens,
    dv: Tokens,
    factors: Factors,
    work: Work,
    c: tl.constexpr,
) -> None:
    """Either of dk and dv may be None, where both would not fit the registers.

    Where queries are split, they have a set of slots for each split, and `add_splits` follows.
    """
    own = own_tile(work, False, c)
    k_tile, v_tile = tiles.load(k, to_read(own, c.walk), c.d), tiles.load(v, to_read(own, c.walk), c.d_v)

    dk_total, dv_total = tiles.zeros(c.walk.own.tile, c.d), tiles.zeros(c.walk.own.tile, c.d_v)
    if own.first_step < own.stop_step:
        for n in range(own.first_step, own.stop_step):
            step = step_to(n, work.data, work.tables, own, c.walk)
            q_tile, dout_tile = tiles.load(q, step.spot, c.d), tiles.load(dout, step.spot, c.d_v)
            level, delta = load_stats(stats, step.spot, c)
            pairs = Pairs(work.data, own.rows, own.index, step.index, step.first)
            scores = scores_of(tiles.pair_products(k_tile, q_tile, c.precision), factors, pairs, step.partial, c)
            p = softmax.weights(scores.s, factors.to_log2, level[None, :], c.natural)
            # Triton waits for dp, and so for all before it. Issued after it, dv's matmul runs under the sums of ds.
            dp = drop(tiles.pair_products(v_tile, dout_tile, c.precision) * factors.kept, pairs, c)
            if dv is not None:
                dv_total = tiles.accumulate(dv_total, drop(p, pairs, c), dout_tile, c.precision)
            if dk is not None:
                dk_total = tiles.accumulate(dk_total, p * (dp - delta[None, :]) * scores.slope, q_tile, c.precision)

    alive, target = own.rows.start < own.rows.stop, tiles.moved(own.spot, own.at.split * work.order.slots)
    if dk is not None:
        tiles.store(dk, target, tiles.settle(dk_total, tl.where(alive, factors.scale, 0.0), c.walk.scrubs), c.d)
    if dv is not None:
        tiles.store(dv, target, tiles.settle(dv_total, tl.where(alive, factors.kept, 0.0), c.walk.scrubs), c.d_v)
