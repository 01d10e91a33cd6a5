"""The gradient of a bias that has an entry for each (i, j).

A block owns one tile of it, and loops over the sequences and heads that share that tile, recomputing their scores. The
sum stays in registers, so there are no atomics and no temporary of the scores' size.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.common.factors import Factors
from attnhub.backends.triton.kernels import Block, Tile, softmax, tiles
from attnhub.backends.triton.kernels.order import Divisor, divide
from attnhub.backends.triton.kernels.rows import Data, along, index_of, solve, spot_of
from attnhub.backends.triton.kernels.scores import Pairs, drop, scores_of
from attnhub.backends.triton.kernels.tiles import Tokens


class Sharing(NamedTuple):
    """The axes of the batch and the heads, innermost first, as (Divisor, stride in b * hq + h).

    The bias has an entry along each of `own`, and broadcasts over each of `shared`.
    """

    own: Tile
    shared: Tile
    planes: Divisor  # the product of `own`
    members: Block  # that of `shared`
    members_a_split: Block
    heads: Divisor
    group: Divisor
    q_tiles: Divisor
    k_tiles: Divisor


@triton.jit
def _position(n: Block, axes: Tile) -> Block:
    position = n * 0
    for axis in tl.static_range(len(axes)):
        n, coordinate = divide(n, axes[axis][0])
        position += coordinate * axes[axis][1]
    return position


@triton.jit
def bias_gradients(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    dout: Tokens,
    stats: Tokens,
    dbias: Block,
    factors: Factors,
    data: Data,
    sharing: Sharing,
    c: tl.constexpr,
) -> None:
    """`dbias` is `[splits, planes, sq, sk]`."""
    block, k_tile = divide(tl.program_id(0), sharing.k_tiles)
    block, q_tile = divide(block, sharing.q_tiles)
    split, plane = divide(block, sharing.planes)
    first_q, first_k = q_tile * c.walk.own.tile, k_tile * c.walk.other.tile
    i, j = first_q + tl.arange(0, c.walk.own.tile), first_k + tl.arange(0, c.walk.other.tile)
    q_stored, k_stored = i < data.tokens[0].to(tl.int32), j < data.tokens[1].to(tl.int32)
    origin = _position(plane, sharing.own)

    b, h = divide(origin, sharing.heads)
    columns = along(index_of(h, first_k, c.walk.other), 1)
    tile = c.walk.hooks.bias(data, b, along(index_of(h, first_q, c.walk.own), 0), columns)
    data = Data(data.numbers + (tile,), data.arrays, data.tokens)  # noqa: RUF005 (Triton has no * in a tuple)

    first_member = split * sharing.members_a_split
    stop_member, partial = tl.minimum(first_member + sharing.members_a_split, sharing.members), True
    if not c.walk.prepared and not c.walk.hooks.per_slot:  # Every member sees the same.
        start, full_start, full_stop, stop = c.walk.hooks.span(data, b, first_q, first_q + c.walk.own.tile - 1)
        stop_member = tl.where((start < first_k + c.walk.other.tile) & (first_k < stop), stop_member, 0)
        partial = (first_k < full_start) | (first_k + c.walk.other.tile > full_stop)
    total = tl.zeros((c.walk.own.tile, c.walk.other.tile), tl.float32)
    for member in range(first_member, stop_member):
        b, h = divide(origin + _position(tl.cast(member, tl.int32), sharing.shared), sharing.heads)
        key_head = divide(h, sharing.group)[0]
        queries = spot_of(data, b, h, first_q, q_stored, c.walk.own, c.walk.hooks.own_tokens)
        keys = spot_of(data, b, key_head, first_k, k_stored, c.walk.other, c.walk.hooks.other_tokens)
        level = tl.load(tiles.addresses(stats, queries), q_stored, other=0.0)
        delta = tl.load(tiles.addresses(stats, queries) + 1, q_stored, other=0.0)
        own = index_of(h, first_q, c.walk.own)
        pairs = Pairs(data, solve(data, b, own, c.walk.hooks), own, index_of(key_head, first_k, c.walk.other), first_k)
        products = tiles.pair_products(tiles.load(q, queries, c.d), tiles.load(k, keys, c.d), c.precision)
        s = scores_of(products, factors, pairs, partial, c).s
        p = softmax.weights(s, factors.to_log2, level[:, None], c.natural)
        dp = tiles.pair_products(tiles.load(dout, queries, c.d_v), tiles.load(v, keys, c.d_v), c.precision)
        ds = p * (drop(dp * factors.kept, pairs, c) - delta[:, None])
        if c.walk.lengths:  # Unused storage was read too, and may hold NaN.
            ds = tl.where(s == float("-inf"), 0.0, ds)
        total += ds

    rows = (block.to(tl.int64) * data.tokens[0] + i) * data.tokens[1]
    tl.store(
        dbias + rows[:, None] + j[None, :], total.to(dbias.dtype.element_ty), q_stored[:, None] & k_stored[None, :]
    )
