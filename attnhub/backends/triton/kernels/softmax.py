"""The running softmax. Exponentials are in base 2, which is what the hardware has.

A level, such as a row's max or lse, is kept in base 2, so that a weight takes one fused multiply-add. That rounds the
level and not the score, which for a score function's -1e30 would overflow. So with `natural`, levels stay as they are.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block
from attnhub.backends.triton.kernels.scores import LOG2_E


class Softmax(NamedTuple):
    row_max: Block  # a level
    row_sum: Block


@triton.jit
def level(s: Block, to_log2: Block, natural: tl.constexpr) -> Block:
    return s if natural else s * to_log2


@triton.jit
def weights(s: Block, to_log2: Block, shift: Block, natural: tl.constexpr) -> Block:
    return tl.exp2((s - shift) * LOG2_E if natural else s * to_log2 - shift)


@triton.jit
def start(rows: tl.constexpr) -> Softmax:
    return Softmax(tl.full((rows,), float("-inf"), tl.float32), tl.zeros((rows,), tl.float32))


@triton.jit
def absorb(state: Softmax, s: Block, to_log2: Block, natural: tl.constexpr) -> tuple[Softmax, Block, Block]:
    """The new state, the weights of `s`, and the factor that brings earlier weights to their scale."""
    row_max = tl.maximum(state.row_max, level(tl.max(s, 1), to_log2, natural))
    shift = tl.where(row_max == float("-inf"), 0.0, row_max)  # No key seen yet: -inf minus -inf is NaN.
    p = weights(s, to_log2, shift[:, None], natural)
    rescale = weights(state.row_max, 1.0, shift, natural)
    return Softmax(row_max, state.row_sum * rescale + tl.sum(p, 1)), p, rescale


@triton.jit
def finish(state: Softmax, natural: tl.constexpr) -> tuple[Block, Block]:
    """The factor that normalises the weights, and lse: 0 and -inf for a row with no key."""
    log_sum = tl.log2(state.row_sum)
    lse = state.row_max + log_sum * (1 / LOG2_E) if natural else (state.row_max + log_sum) * (1 / LOG2_E)
    return tl.where(state.row_sum == 0, 0.0, 1 / state.row_sum), lse
