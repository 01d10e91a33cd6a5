"""From a tile of products, `[own rows, other rows]`, to its scores: the softcap, the score function and the mask."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.common.factors import Factors
from attnhub.backends.triton.kernels import Block
from attnhub.backends.triton.kernels.rows import Data, Index, Rows, along, spread

LOG2_E = tl.constexpr(1.4426950408889634)


class Pairs(NamedTuple):
    """The entries of a tile."""

    data: Data
    rows: Rows
    own: Index
    other: Index
    first: Block  # the other side's first row


class Scores(NamedTuple):
    s: Block  # -inf where hidden
    capped: Block  # what the score function was given
    slope: Block  # of the score by the product, but for the factor `scale`


@triton.jit
def scores_of(products: Block, factors: Factors, pairs: Pairs, partial: Block, c: tl.constexpr) -> Scores:
    s, slope = products, 1.0
    if c.shape == "scaled":
        s *= factors.inner
    elif c.shape != "plain":
        s *= factors.inner
        if c.shape == "fast_softcap":
            s = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [s], tl.float32, True, 1)
        else:
            s = tanh(s)
        slope = 1.0 - s * s
    capped = s * factors.unit
    if c.walk.hooks.has_score:
        s, derivative = c.walk.hooks.score(pairs.data, *_arguments(pairs), capped)
        s = tl.broadcast(s, products)[0]
        slope *= derivative
    if partial:
        s = hide(s, pairs, c.walk)
    if c.walk.hooks.has_slope:
        slope = tl.where(s == float("-inf"), 0.0, slope)
    return Scores(s, capped, slope)


@triton.jit
def _arguments(pairs: Pairs) -> tuple[Block, Index, Index]:
    return spread(pairs.rows.b, 0), along(pairs.own, 0), along(pairs.other, 1)


@triton.jit
def hide(s: Block, pairs: Pairs, walk: tl.constexpr) -> Block:
    """Sets the hidden entries to -inf, in every row that sees anything."""
    if walk.hooks.on_grid:
        # The rest is the whole mask, axis by axis, and a thread's entries share most of each axis's tests. Selects
        # would be merged and split again into one for every test, where each of these minimums stays one instruction.
        by_axis = walk.hooks.rest(pairs.data, *_arguments(pairs))
        for n in tl.static_range(len(by_axis)):
            s = tl.minimum(s, tl.where(by_axis[n], float("inf"), float("-inf")))
    else:
        lane = tl.arange(0, walk.other.tile)[None, :]
        # In a tensor core's result, bits 1 and 2 of the column come from the thread and the rest from the register.
        # Kept apart, each comparison is with an immediate, where it would hold a register for every column.
        fixed, origin = lane & ~6, pairs.first + (lane & 6)
        start, stop = pairs.rows.start[:, None] * walk.other.fold, pairs.rows.stop[:, None] * walk.other.fold
        if walk.hooks.starts_at_zero and not walk.packed:
            seen = fixed < stop - origin
        else:  # One unsigned comparison tests both ends.
            seen = (fixed + (origin - start)).to(tl.uint32) < tl.maximum(stop - start, 0).to(tl.uint32)
        if walk.hooks.has_rest:
            seen &= walk.hooks.rest(pairs.data, *_arguments(pairs))[0]
        s = tl.where(seen, s, float("-inf"))
    return s


@triton.jit
def drop(x: Block, pairs: Pairs, c: tl.constexpr) -> Block:
    """Zeroes the entries that dropout does."""
    if c.walk.hooks.has_dropout:
        x = tl.where(c.walk.hooks.kept(pairs.data, *_arguments(pairs)), x, 0.0)
    return x


@triton.jit
def scatter(targets: Block, gradient: Block, counted: Block, scores: Scores, pairs: Pairs, c: tl.constexpr) -> None:
    """Adds the `gradient` of the scores, in the rows that are `counted`, to those of the arrays that they read."""
    sites = c.walk.hooks.sites(pairs.data, *_arguments(pairs), scores.capped, targets)
    counted = counted[:, None] & (scores.s != float("-inf"))
    for n in tl.static_range(0, len(sites), 2):
        pointers = sites[n] + tl.zeros((1, 1), tl.int32)
        share = tl.where(counted, gradient * sites[n + 1], 0.0)
        for axis in tl.static_range(1, -1, -1):
            if pointers.shape[axis] == 1:
                share = tl.sum(share, axis, keep_dims=True)
        tl.atomic_add(pointers, share, share != 0, sem="relaxed")


@triton.jit
def tanh(x: Block) -> Block:
    """To a few ulps. The quotient of exponentials cancels near 0, where the Taylor series takes over."""
    y = x * x
    series = 1 + y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835 + y * (-1382 / 155925 + y * 0.003592)))))
    return tl.where(y < 0.16, x * series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
