"""The forward pass. A block owns a tile of query rows of one key head, and walks over the keys that they see."""

import triton
import triton.language as tl

from attnhub.backends.common import Factors
from attnhub.backends.triton.kernels import softmax, tiles
from attnhub.backends.triton.kernels.rows import FAULTY, VALID
from attnhub.backends.triton.kernels.scores import LOG2_E, Pairs, drop, scores_of
from attnhub.backends.triton.kernels.softmax import Softmax
from attnhub.backends.triton.kernels.tiles import Tokens
from attnhub.backends.triton.kernels.walk import Work, own_tile, step_to, to_read


@triton.jit
def forward(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    sinks: Tokens,
    out: Tokens,
    lse: Tokens,
    factors: Factors,
    work: Work,
    c: tl.constexpr,
) -> None:
    """Where keys are split, out and lse have a set of slots for each split, and `combine` follows."""
    own = own_tile(work, True, c)
    q_tile = tiles.load(q, to_read(own, c.walk), c.d)

    state, total = softmax.start(c.walk.own.tile), tiles.zeros(c.walk.own.tile, c.d_v)
    if own.first_step < own.stop_step:
        for n in range(own.first_step, own.stop_step):
            step = step_to(n, work, own, c.walk)
            k_tile, v_tile = tiles.load(k, step.spot, c.d), tiles.load(v, step.spot, c.d_v)
            pairs = Pairs(work.data, own.rows, own.index, step.index, step.first)
            scores = scores_of(tiles.pair_products(q_tile, k_tile, c.precision), factors, pairs, step.partial, c)
            state, p, rescale = softmax.absorb(state, scores.s, factors.to_log2, c.natural)
            total = tiles.accumulate(tiles.rescale(total, rescale), drop(p, pairs, c), v_tile, c.precision)

    alive = own.rows.start < own.rows.stop
    state = Softmax(tl.where(alive, state.row_max, float("-inf")), tl.where(alive, state.row_sum, 0.0))
    share = tl.where(alive, factors.kept, 0.0)
    if sinks is not None:
        sink = tl.load(tiles.addresses(sinks, own.spot)).to(tl.float32)
        sink = tl.where((own.rows.state == VALID) & (own.at.split == 0), sink, float("-inf"))
        state, _, rescale = softmax.absorb(state, sink[:, None], LOG2_E, c.natural)
        share *= rescale
    factor, row_lse = softmax.finish(state, c.natural)
    poison = tl.where(own.rows.state == FAULTY, float("nan"), 0.0)
    target = tiles.moved(own.spot, own.at.split * work.order.slots)
    tiles.store(out, target, tiles.settle(total, factor * share + poison, c.walk.scrubs), c.d_v)
    if lse is not None:
        tl.store(tiles.addresses(lse, target), row_lse + poison, target.keep)
