"""The custom masks and scores that cases name. `ops` is `attnhub.ops` for a backend, and the oracle's own for it.

What they compare or round is exact in float32, so that no result hangs on a last bit.
"""

import math
from collections.abc import Callable
from typing import Any

X = Any
FUNCTIONS: dict[str, Callable[..., X]] = {}


def _named(function: Callable[..., X]) -> Callable[..., X]:
    FUNCTIONS[function.__name__] = function
    return function


@_named
def dilated(ops: X, b: X, h: X, i: X, j: X, reach: int, step: int, *, q_pos: X, kv_pos: X) -> X:
    return (kv_pos <= q_pos) & (q_pos - kv_pos <= reach) & ((q_pos - kv_pos) % step == 0)


@_named
def dilated_both_ways(ops: X, b: X, h: X, i: X, j: X, reach: int, step: int) -> X:
    return (abs(i - j) <= reach) & ((i - j) % step == 0)


@_named
def rounds_down(ops: X, b: X, h: X, i: X, j: X) -> X:
    return ((i - j) // 3 == -1) | ((i - j) % -4 == -3)


@_named
def integer_operators(ops: X, b: X, h: X, i: X, j: X) -> X:
    """A parity of many terms, so that an error in any one shows."""
    far, divisor = i - j, ops.where(h + b == 1, -3, 5)
    divided = far // 7 + far % 7 * 2 + far // 4 + far % 8 + far // -3 + far % -5 + far // divisor * 3 + far % divisor
    reflected = 90 // (j + 1) + -77 % (i + 2) + (5 - j) + (6 & i) + (1 | j) + (3 ^ far)
    bits = (far & j) + (far | 5) + (i ^ j) + (far >> 2) + (i << 3) + ~far // 2 + (-far) ** 2 // 5 + +j
    chosen = ops.minimum(far, 9) + ops.maximum(far, -j) // 2 + ops.clip(far, -4, 11) + ops.abs(far) // 3
    compared = (i > j) * 1 + (i >= 2 * j) * 2 + (far != 3) * 1 + ops.floor(far) + ops.ceil(j) // 2
    return ops.where(j < 3, i <= 20, ((divided + reflected + bits + chosen + compared) % 3 == 0) ^ (j == i))


@_named
def lookups(ops: X, b: X, h: X, i: X, j: X, table: X, ids: X, flags: X, heights: X, level: X) -> X:
    """Indices below 0 and past both ends, indices from an array, int64 past 32 bits, and comparisons of floats."""
    same = ids[b, i] // 3 == ids[b][j] // 3
    near = table[table[i - j] + h] > table[-1] - len(table) // 2
    quarter = ops.to_float(i - j) / 4
    rounded = ops.to_int(quarter) + ops.to_int(ops.floor(quarter) * 2 + ops.ceil(quarter)) + ops.to_int(quarter // 1.5)
    floats = (heights[i] < heights[j]) ^ (heights[j] >= level) ^ (quarter % 2 == 0.75) ^ (heights[i] != heights[j + 1])
    return (same & near) ^ (flags[h, rounded % 7 - 3] & floats) ^ (ids[b, j] > 2**31 - 1)


@_named
def keywords(
    ops: X, b: X, h: X, i: X, j: X, marks: X, *, q_pos: X, kv_pos: X, q_len: X, kv_len: X, q_start: X, kv_start: X
) -> X:
    ends = (j == kv_len - 1) | ((i == q_len // 2) & (j < 9 + b))
    return ((kv_pos <= q_pos) & (marks[q_start + i] != marks[kv_start + j])) | ends


@_named
def window_per_head(ops: X, b: X, h: X, i: X, j: X, widths: X) -> X:
    """With bounds that are always met, and that overflow 32 bits if they are solved for j."""
    return (i - j < 2**31 - 1) & (j - i >= -(2**31)) & (i - j > 1 - 2**31) & (j <= i) & (i - j < widths[b, h])


@_named
def keys_per_head(ops: X, b: X, h: X, i: X, j: X, starts: X) -> X:
    return j >= starts[b, h]


@_named
def tree(ops: X, b: X, h: X, i: X, j: X, ancestors: X, *, q_len: X, kv_len: X) -> X:
    """Speculative decoding: the last keys are the draft's, and a query sees its ancestors among those."""
    draft = j - (kv_len - q_len)
    return (draft < 0) | ancestors[i, draft]


@_named
def every_op(ops: X, s: X, b: X, h: X, i: X, j: X, gain: X) -> X:
    far = ops.to_float(i - j)
    smooth = ops.tanh(s) + ops.sigmoid(s * gain) + ops.sin(s + h) * ops.cos(far / 64 - s) + ops.exp(-(s**2))
    positive = 1 + s * s
    roots = ops.log(positive) - ops.log2(positive + b) + ops.sqrt(positive) / 2 + ops.exp2(-positive) + 3 / positive
    powers = positive**-2 + positive**0.5 - positive**0.3 + 0.5**positive + s / positive
    kinked = ops.minimum(s, 0.5) - ops.maximum(s, far / 8) / 64 + ops.clip(s, -1, 2) + abs(s - 1) - ops.abs(s) / 2
    stepped = (ops.floor(far / 4) - ops.ceil(far / 4)) * s / 4 + ops.to_int(far / 8) % 2 + ops.where(i > j, s, 1 - s)
    return smooth + roots + powers + kinked + stepped


@_named
def undefined_ahead(ops: X, s: X, b: X, h: X, i: X, j: X) -> X:
    """NaN or infinite, and so is its derivative, where a causal mask hides it and in the branch that is not taken."""
    return s * (1 + ops.log(i - j + 1) / 8) + ops.where(j > 2, ops.sqrt((j - 2) * (1 + s * s)) / 64, 0.0)


@_named
def hides(ops: X, s: X, b: X, h: X, i: X, j: X, sees_from: X) -> X:
    """Hides leading keys, and all of every fifth row."""
    return ops.where((j < sees_from) | (i % 5 == 4), -math.inf, s)


@_named
def ignores_the_logit(ops: X, s: X, b: X, h: X, i: X, j: X) -> X:
    return (i + j) % 3


@_named
def t5(ops: X, s: X, b: X, h: X, i: X, j: X, table: X, *, q_pos: X, kv_pos: X) -> X:
    """A learned `[buckets, hq]` table: half for each side, with a bucket for each near distance, then coarser ones."""
    half, far = len(table) // 2, abs(q_pos - kv_pos)
    bucket = ops.minimum(ops.where(far < 4, far, 4 + far // 16), half - 1)
    return s + table[bucket + ops.where(kv_pos > q_pos, half, 0), h]


@_named
def swin(ops: X, s: X, b: X, h: X, i: X, j: X, table: X, side: int) -> X:
    """A learned `[hq, 2 side - 1, 2 side - 1]` table of offsets in a square window. Negative ones wrap."""
    return s + table[h, i // side - j // side, i % side - j % side]


@_named
def reads_twice(ops: X, s: X, b: X, h: X, i: X, j: X, levels: X, temperature: X, order: X, unused: X) -> X:
    return s * temperature + levels[order[i]] * ops.tanh(levels[j - 3]) + ops.floor(unused[h])
