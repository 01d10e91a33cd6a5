"""Scores and the running softmax. Exponentials are in base 2, which is what the hardware has."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


class Score(NamedTuple):
    """A product x has the score `shape(x) * to_log2` in base 2; `to_log2` is positive, so it commutes with max."""

    inner: Block
    to_log2: Block
    scale: Block


class Softmax(NamedTuple):
    row_max: Block  # in base 2
    row_sum: Block


@triton.jit
def shape(x: Block, score: Score, kind: tl.constexpr) -> Block:
    if kind == "scaled":
        x *= score.inner
    elif kind == "softcap":
        x = _tanh(x * score.inner)
    elif kind == "fast_softcap":
        x = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x * score.inner], tl.float32, True, 1)
    return x


@triton.jit
def score_gradient(p: Block, dp: Block, delta: Block, shaped: Block, kind: tl.constexpr) -> Block:
    """The gradient of the product, but for the factor `scale`."""
    ds = p * (dp - delta)
    if kind == "softcap" or kind == "fast_softcap":
        ds *= 1.0 - shaped * shaped
    return ds


@triton.jit
def _tanh(x: Block) -> Block:
    """To a few ulps. The quotient of exponentials cancels near 0, where the Taylor series takes over."""
    y = x * x
    series = 1 + y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835 + y * (-1382 / 155925 + y * 0.003592)))))
    return tl.where(y < 0.16, x * series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def start(rows: tl.constexpr) -> Softmax:
    return Softmax(tl.full((rows,), float("-inf"), tl.float32), tl.zeros((rows,), tl.float32))


@triton.jit
def absorb(state: Softmax, s: Block, to_log2: Block) -> tuple[Softmax, Block, Block]:
    """The new state, the weights of `s`, and the factor that brings earlier weights to their scale."""
    row_max = tl.maximum(state.row_max, tl.max(s, 1) * to_log2)
    shift = tl.where(row_max == float("-inf"), 0.0, row_max)  # No key seen yet: -inf minus -inf is NaN.
    p = tl.exp2(s * to_log2 - shift[:, None])
    rescale = tl.exp2(state.row_max - shift)
    return Softmax(row_max, state.row_sum * rescale + tl.sum(p, 1)), p, rescale


@triton.jit
def finish(state: Softmax) -> tuple[Block, Block]:
    """The factor that normalises the weights, and lse: 0 and -inf for a row with no key."""
    return tl.where(state.row_sum == 0, 0.0, 1 / state.row_sum), (state.row_max + tl.log2(state.row_sum)) * LN_2
